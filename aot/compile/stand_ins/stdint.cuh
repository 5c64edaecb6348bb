// stdint.h and cstdint.
#pragma once
// cuda.h needs this one, also in a toolkit without libcu++ and in a dialect that libcu++ refuses.
#if __has_include(<cuda/std/cstdint>) && (__cplusplus >= 201703L || __CUDACC_VER_MAJOR__ < 13)
#include <cuda/std/cstdint>

using ::cuda::std::int8_t; using ::cuda::std::int16_t; using ::cuda::std::int32_t;
using ::cuda::std::int64_t; using ::cuda::std::uint8_t; using ::cuda::std::uint16_t;
using ::cuda::std::uint32_t; using ::cuda::std::uint64_t; using ::cuda::std::int_fast8_t;
using ::cuda::std::int_fast16_t; using ::cuda::std::int_fast32_t; using ::cuda::std::int_fast64_t;
using ::cuda::std::uint_fast8_t; using ::cuda::std::uint_fast16_t; using ::cuda::std::uint_fast32_t;
using ::cuda::std::uint_fast64_t; using ::cuda::std::int_least8_t; using ::cuda::std::int_least16_t;
using ::cuda::std::int_least32_t; using ::cuda::std::int_least64_t;
using ::cuda::std::uint_least8_t; using ::cuda::std::uint_least16_t;
using ::cuda::std::uint_least32_t; using ::cuda::std::uint_least64_t; using ::cuda::std::intptr_t;
using ::cuda::std::uintptr_t; using ::cuda::std::intmax_t; using ::cuda::std::uintmax_t;

namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::uint8_t;
using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::int_fast8_t; using ::int_fast16_t;
using ::int_fast32_t; using ::int_fast64_t; using ::uint_fast8_t; using ::uint_fast16_t;
using ::uint_fast32_t; using ::uint_fast64_t; using ::int_least8_t; using ::int_least16_t;
using ::int_least32_t; using ::int_least64_t; using ::uint_least8_t; using ::uint_least16_t;
using ::uint_least32_t; using ::uint_least64_t; using ::intptr_t; using ::uintptr_t;
using ::intmax_t; using ::uintmax_t; using ::size_t;
}
#else
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
#endif

#ifndef INT8_C
#define INT8_C(x) x
#endif
#ifndef INT16_C
#define INT16_C(x) x
#endif
#ifndef INT32_C
#define INT32_C(x) x
#endif
#ifndef INT64_C
#define INT64_C(x) x ## LL
#endif
#ifndef UINT8_C
#define UINT8_C(x) x
#endif
#ifndef UINT16_C
#define UINT16_C(x) x
#endif
#ifndef UINT32_C
#define UINT32_C(x) x ## U
#endif
#ifndef UINT64_C
#define UINT64_C(x) x ## ULL
#endif
#ifndef SIZE_MAX
#define SIZE_MAX UINT64_MAX
#endif
#ifndef PTRDIFF_MAX
#define PTRDIFF_MAX INT64_MAX
#endif
#ifndef UINTPTR_MAX
#define UINTPTR_MAX UINT64_MAX
#endif
