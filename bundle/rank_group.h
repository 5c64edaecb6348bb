// A group: some of a communicator's ranks, named by their place in a mesh. It lists no rank, so one
// bundle can serve every rank of the mesh.
//
// Rank r has the coordinate r / stride % size on each of the group's axes. Its group is all the
// ranks that differ from it in those coordinates alone. They count from 0 in the order of their
// coordinates, and the last axis changes fastest.
#pragma once

#include "base/text.h"

enum { RANKS_MAX = 1 << 20, MESH_AXES_MAX = 8, RANK_GROUPS_MAX = 32 };

typedef struct {
    uint32_t size, stride; // in ranks
} MeshAxis;

// One with no name stands for the whole communicator.
typedef struct {
    const char *name;
    uint32_t mesh_ranks; // the communicator's exact size
    uint32_t axis_count;
    MeshAxis axes[MESH_AXES_MAX];
} RankGroup;

// Checks that the axes divide the mesh into groups. A fault is STATUS_INVALID, in words for a user.
Status group_check_axes(const RankGroup *group);

// The rest take a group that has passed that check.
uint32_t group_size(const RankGroup *group);
// The place in its group of a rank of the communicator.
uint32_t group_rank(const RankGroup *group, uint32_t rank);
// The communicator's rank that has this place in the group of `rank`.
uint32_t group_peer(const RankGroup *group, uint32_t rank, uint32_t place);
bool group_equal(const RankGroup *a, const RankGroup *b);
// "'tensor' (2 ranks 1 apart, of 8)"
void group_write(Text *text, const RankGroup *group);
