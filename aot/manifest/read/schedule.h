// Reads a manifest's `schedule`: the scheduler's options, and the profiles that it names.
#ifndef AOT_MANIFEST_READ_SCHEDULE_H
#define AOT_MANIFEST_READ_SCHEDULE_H

#include "aot/manifest/read/scope.h"

Status schedule_read(const Scope *scope, const Item *root);

#endif
