// Sources that aren't CUDA: a cubin or a fatbin, PTX for ptxas, and Triton for the user's Python.
// Each is hashed with its compiler's version, and is a unit like any other.
#ifndef AOT_COMPILE_FOREIGN_H
#define AOT_COMPILE_FOREIGN_H

#include "aot/compile/unit.h"

// Fills in a zeroed `sources`.
Status foreign_read(SourceReader *reader, const char *path, const char *const *include,
                    size_t include_count, Sources *sources);
// Errors in the source are a result, as for cuda_compile.
Status foreign_compile(Pool *pool, const Unit *unit, UnitResult *result);

#endif
