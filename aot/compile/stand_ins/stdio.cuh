// stdio.h and cstdio.
#pragma once

namespace std {
using ::size_t; using ::printf;
}
