// Keeps a rank from running a recording that holds another rank's offsets.
#pragma once

#include "bundle/key.h"
#include "bundle/plan.h"

// Fails if the plan has a collective of a sharded step, and the key doesn't hold the rank.
Status sharing_require_rank(const Plan *plan, const Identity *identity);
