// limits.h and climits.
#pragma once
#include <cuda/std/climits>
