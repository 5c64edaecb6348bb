// Gives a communicator a channel for each group of its ranks that a bundle uses. A channel is made
// at the first load that needs it, and lasts as long as the communicator, whose watchdog and
// confirmation cover it: if any channel fails, all are aborted.
#pragma once

#include "bundle/rank_group.h"
#include "runtime/membership.h"

// Finds or makes this rank's channel in a group of several ranks. With no name, that is the whole
// communicator's. All the communicator's ranks call this together, with no launch unfinished.
Status group_channel(Communicator *communicator, const RankGroup *group, Channel **channel);
