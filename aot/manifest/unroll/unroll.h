// From a manifest and one combination of its values to flat lists of tensors and steps: parts are
// made, conditions decided, repeats and routines written out, and slices worked out. It needs no
// machine code, so its mistakes are found before anything is compiled.
#ifndef AOT_MANIFEST_UNROLL_UNROLL_H
#define AOT_MANIFEST_UNROLL_UNROLL_H

#include "aot/manifest/unroll/unrolled.h"

Status manifest_unroll(Pool *pool, const Manifest *manifest, const Field *fields,
                       Unrolled *program);

#endif
