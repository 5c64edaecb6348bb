// Reads the steps that call routines: `run` for one, and `each` for that of every part.
#ifndef AOT_MANIFEST_READ_CALLS_H
#define AOT_MANIFEST_READ_CALLS_H

#include "aot/manifest/read/scope.h"

// Each adds the step to `graph`.
Status run_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status each_read(const Scope *scope, const Item *item, GraphSpec *graph);

// Reads the step's `as`, if it has one, and adds that counter to the scope.
Status counter_read(Scope *scope, const Item *item, Control *control);

#endif
