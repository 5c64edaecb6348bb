// The readers of the kinds of step that have a file of their own. Each takes a step's mapping, and
// adds the step to `graph`. The table in steps.c chooses among them.
#pragma once

#include "aot/manifest/read/arguments.h"

#define LAUNCH_KEYS                                                                                \
    "launch", "grid", "block", "shared", "flops", "cluster", "cooperative", "programmatic"

Status launch_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status matmul_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status collective_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status run_read(const Scope *scope, const Item *item, GraphSpec *graph);
Status each_read(const Scope *scope, const Item *item, GraphSpec *graph);

// Reads a mapping's `communicator`, which is the world if it has none, and its `along`.
Status ranks_read(const Scope *scope, const Item *mapping, CollectiveSpec *spec);
// Reads a step's `as`, if it has one, and adds that counter to the scope.
Status counter_read(Scope *scope, const Item *item, Control *control);
