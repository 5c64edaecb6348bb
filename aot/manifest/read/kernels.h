// Reads a manifest's `kernels` and `include`.
#ifndef AOT_MANIFEST_READ_KERNELS_H
#define AOT_MANIFEST_READ_KERNELS_H

#include "aot/manifest/read/scope.h"

Status kernels_read(const Scope *scope, const Item *root);

#endif
