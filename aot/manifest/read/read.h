// Reads a manifest's file, one section after another.
#ifndef AOT_MANIFEST_READ_READ_H
#define AOT_MANIFEST_READ_READ_H

#include "aot/manifest/model/manifest.h"

Status manifest_read(Pool *pool, const char *path, Manifest *manifest);

#endif
