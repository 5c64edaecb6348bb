// Fills one combination of a manifest's values into a kernel's entry and options, for its compiler.
#ifndef AOT_MANIFEST_UNROLL_KERNELS_H
#define AOT_MANIFEST_UNROLL_KERNELS_H

#include "aot/manifest/model/manifest.h"

Status kernel_entry(Pool *pool, const KernelSpec *kernel, const Field *fields, const char **entry);
Status kernel_options(Pool *pool, const KernelSpec *kernel, const Field *fields,
                      const char ***options, size_t *count);

#endif
