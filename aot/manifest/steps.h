// Reads lists of steps, and the steps that stand for others.
#ifndef AOT_MANIFEST_STEPS_H
#define AOT_MANIFEST_STEPS_H

#include "aot/manifest/scope.h"

// Each adds to `graph`. `what` names the list in messages.
Status steps_read(const Scope *scope, const Item *list, const char *what, GraphSpec *graph);

// Each takes a step's mapping: one with `steps` and perhaps `repeat`, with `run`, and with `each`.
Status group_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status run_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status each_read(const Scope *scope, const Item *item, GraphSpec *graph);

#endif
