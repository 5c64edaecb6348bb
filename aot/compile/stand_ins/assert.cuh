// assert.h and cassert. NVRTC has assert built in.
#pragma once
