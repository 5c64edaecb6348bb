// stddef.h and cstddef.
#pragma once
#include <cuda/std/cstddef>

// The toolkit's own isn't a constant expression.
#undef offsetof
#define offsetof(type, member) ((::size_t)__INTADDR__(&((type *)0)->member))

namespace std {
using ::size_t; using ::ptrdiff_t; using ::cuda::std::nullptr_t;
#if __cplusplus >= 201703L
using ::cuda::std::byte; using ::cuda::std::to_integer;
#endif
}
