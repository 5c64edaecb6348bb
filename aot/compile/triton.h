// Triton sources, which the user's Python compiles. triton_driver/ is the other side of this.
#ifndef AOT_COMPILE_TRITON_H
#define AOT_COMPILE_TRITON_H

#include "aot/compile/unit.h"

// Fills in a `sources` that has its name. This imports the file, and so runs its top level.
Status triton_read(SourceReader *reader, const char *path, const char *const *include,
                   size_t include_count, Sources *sources);
// Errors in the source are a result, as for cuda_compile.
Status triton_compile(Pool *pool, const Unit *unit, UnitResult *result);

#endif
