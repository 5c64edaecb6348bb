// stdlib.h and cstdlib.
#pragma once

namespace std {
using ::size_t; using ::abs; using ::labs; using ::llabs; using ::malloc; using ::free;
}

// glibc's gives these too.
typedef unsigned int uint;
typedef unsigned short ushort;

#ifndef EXIT_SUCCESS
#define EXIT_SUCCESS 0
#endif
#ifndef EXIT_FAILURE
#define EXIT_FAILURE 1
#endif
#ifndef RAND_MAX
#define RAND_MAX 2147483647
#endif
