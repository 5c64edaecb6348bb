// Reads the steps of a manifest's `graphs` and routines. The table `forms` in steps.c lists every
// kind of step, with its keys and its reader.
#ifndef AOT_MANIFEST_READ_STEPS_H
#define AOT_MANIFEST_READ_STEPS_H

#include "aot/manifest/read/scope.h"

Status graphs_read(const Scope *scope, const Item *root);

#endif
