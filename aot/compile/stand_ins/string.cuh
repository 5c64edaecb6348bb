// string.h and cstring.
#pragma once

namespace std {
using ::size_t; using ::memcpy; using ::memset;
}
