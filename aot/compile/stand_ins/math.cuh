// math.h and cmath. NVRTC has the functions built in, for float and double, but not in std.
#pragma once

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#ifndef HUGE_VALF
#define HUGE_VALF INFINITY
#endif
#ifndef HUGE_VAL
#define HUGE_VAL ((double)INFINITY)
#endif
#ifndef M_E
#define M_E 2.7182818284590452354
#endif
#ifndef M_LOG2E
#define M_LOG2E 1.4426950408889634074
#endif
#ifndef M_LOG10E
#define M_LOG10E 0.43429448190325182765
#endif
#ifndef M_LN2
#define M_LN2 0.69314718055994530942
#endif
#ifndef M_LN10
#define M_LN10 2.30258509299404568402
#endif
#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif
#ifndef M_PI_2
#define M_PI_2 1.57079632679489661923
#endif
#ifndef M_PI_4
#define M_PI_4 0.78539816339744830962
#endif
#ifndef M_1_PI
#define M_1_PI 0.31830988618379067154
#endif
#ifndef M_2_PI
#define M_2_PI 0.63661977236758134308
#endif
#ifndef M_2_SQRTPI
#define M_2_SQRTPI 1.12837916709551257390
#endif
#ifndef M_SQRT2
#define M_SQRT2 1.41421356237309504880
#endif
#ifndef M_SQRT1_2
#define M_SQRT1_2 0.70710678118654752440
#endif

// As in C++, an integer argument, or a float beside a double, makes a call one of doubles. `type`
// exists only for such arguments, so that no other call is affected.
template <class _Tp> struct __megaaot_integer {};
template <class _Tp, class _Up> struct __megaaot_mixed {};
#define __MEGAAOT_GIVES_DOUBLE { typedef double type; };
template <> struct __megaaot_mixed<float, double> __MEGAAOT_GIVES_DOUBLE
template <> struct __megaaot_mixed<double, float> __MEGAAOT_GIVES_DOUBLE
#define __MEGAAOT_INTEGER(integer) \
    template <> struct __megaaot_integer<integer> __MEGAAOT_GIVES_DOUBLE \
    template <class _Up> struct __megaaot_mixed<integer, _Up> __MEGAAOT_GIVES_DOUBLE
__MEGAAOT_INTEGER(int) __MEGAAOT_INTEGER(long) __MEGAAOT_INTEGER(long long)
__MEGAAOT_INTEGER(unsigned) __MEGAAOT_INTEGER(unsigned long) __MEGAAOT_INTEGER(unsigned long long)

#define __MEGAAOT_OF_INTEGER(f) \
    template <class _Tp> __device__ typename __megaaot_integer<_Tp>::type f(_Tp __x) { \
        return f((double)__x); \
    }
__MEGAAOT_OF_INTEGER(sqrt) __MEGAAOT_OF_INTEGER(cbrt) __MEGAAOT_OF_INTEGER(exp)
__MEGAAOT_OF_INTEGER(exp2) __MEGAAOT_OF_INTEGER(log) __MEGAAOT_OF_INTEGER(log2)
__MEGAAOT_OF_INTEGER(log10) __MEGAAOT_OF_INTEGER(ceil) __MEGAAOT_OF_INTEGER(floor)
__MEGAAOT_OF_INTEGER(round) __MEGAAOT_OF_INTEGER(fabs) __MEGAAOT_OF_INTEGER(sin)
__MEGAAOT_OF_INTEGER(cos) __MEGAAOT_OF_INTEGER(tanh)

#define __MEGAAOT_OF_MIXED(f) \
    template <class _Tp, class _Up> \
    __device__ typename __megaaot_mixed<_Tp, _Up>::type f(_Tp __x, _Up __y) { \
        return f((double)__x, (double)__y); \
    }
__MEGAAOT_OF_MIXED(pow) __MEGAAOT_OF_MIXED(fmax) __MEGAAOT_OF_MIXED(fmin) __MEGAAOT_OF_MIXED(fmod)

namespace std {
using ::size_t; using ::abs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit;
using ::acos; using ::acosf; using ::acosh; using ::acoshf; using ::asin; using ::asinf;
using ::asinh; using ::asinhf; using ::atan; using ::atanf; using ::atan2; using ::atan2f;
using ::atanh; using ::atanhf; using ::cbrt; using ::cbrtf; using ::ceil; using ::ceilf;
using ::copysign; using ::copysignf; using ::cos; using ::cosf; using ::cosh; using ::coshf;
using ::erf; using ::erff; using ::erfc; using ::erfcf; using ::exp; using ::expf; using ::exp2;
using ::exp2f; using ::expm1; using ::expm1f; using ::fabs; using ::fabsf; using ::fdim;
using ::fdimf; using ::floor; using ::floorf; using ::fma; using ::fmaf; using ::fmax;
using ::fmaxf; using ::fmin; using ::fminf; using ::fmod; using ::fmodf; using ::frexp;
using ::frexpf; using ::hypot; using ::hypotf; using ::ilogb; using ::ilogbf; using ::ldexp;
using ::ldexpf; using ::lgamma; using ::lgammaf; using ::llrint; using ::llrintf; using ::llround;
using ::llroundf; using ::log; using ::logf; using ::log10; using ::log10f; using ::log1p;
using ::log1pf; using ::log2; using ::log2f; using ::logb; using ::logbf; using ::lrint;
using ::lrintf; using ::lround; using ::lroundf; using ::modf; using ::modff; using ::nan;
using ::nanf; using ::nearbyint; using ::nearbyintf; using ::nextafter; using ::nextafterf;
using ::pow; using ::powf; using ::remainder; using ::remainderf; using ::remquo; using ::remquof;
using ::rint; using ::rintf; using ::round; using ::roundf; using ::scalbln; using ::scalblnf;
using ::scalbn; using ::scalbnf; using ::sin; using ::sinf; using ::sinh; using ::sinhf;
using ::sqrt; using ::sqrtf; using ::tan; using ::tanf; using ::tanh; using ::tanhf; using ::tgamma;
using ::tgammaf; using ::trunc; using ::truncf;
}
