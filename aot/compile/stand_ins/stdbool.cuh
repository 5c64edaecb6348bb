// stdbool.h and cstdbool. C++ has bool built in.
#pragma once
