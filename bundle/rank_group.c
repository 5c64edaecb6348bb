#include "bundle/rank_group.h"

#include <string.h>

// Whether the steps along `inner` all fit within one step along `outer`.
static bool nests(MeshAxis inner, MeshAxis outer) {
    return outer.stride % ((uint64_t)inner.size * inner.stride) == 0;
}

Status group_check_axes(const RankGroup *group) {
    if (group->mesh_ranks < 1 || group->mesh_ranks > RANKS_MAX)
        return FAILURE(STATUS_INVALID, "the mesh of group '%s' must have from 1 to %d ranks",
                       group->name, RANKS_MAX);
    if (group->axis_count < 1 || group->axis_count > MESH_AXES_MAX)
        return FAILURE(STATUS_INVALID, "group '%s' must have from 1 to %d axes", group->name,
                       MESH_AXES_MAX);
    for (uint32_t i = 0; i < group->axis_count; i++) {
        const MeshAxis axis = group->axes[i];
        if (!axis.size || !axis.stride || !nests(axis, (MeshAxis){1, group->mesh_ranks}))
            return FAILURE(STATUS_INVALID,
                           "axis %u of group '%s' has %u ranks that are %u apart, which doesn't "
                           "fit a mesh of %u; its size times its stride must divide that",
                           i, group->name, axis.size, axis.stride, group->mesh_ranks);
        for (uint32_t k = 0; k < i; k++)
            if (!nests(axis, group->axes[k]) && !nests(group->axes[k], axis))
                return FAILURE(STATUS_INVALID,
                               "axes %u and %u of group '%s' overlap; take each from another "
                               "dimension of one mesh",
                               k, i, group->name);
    }
    return STATUS_OK;
}

uint32_t group_size(const RankGroup *group) {
    uint32_t size = 1;
    for (uint32_t i = 0; i < group->axis_count; i++) size *= group->axes[i].size;
    return size;
}

uint32_t group_rank(const RankGroup *group, uint32_t rank) {
    if (!group->name) return rank;
    uint32_t place = 0;
    for (const MeshAxis *axis = group->axes; axis < group->axes + group->axis_count; axis++)
        place = place * axis->size + rank / axis->stride % axis->size;
    return place;
}

uint32_t group_peer(const RankGroup *group, uint32_t rank, uint32_t place) {
    if (!group->name) return place;
    uint32_t member = rank;
    for (uint32_t i = group->axis_count; i-- > 0;) {
        const MeshAxis axis = group->axes[i];
        member += (place % axis.size - rank / axis.stride % axis.size) * axis.stride;
        place /= axis.size;
    }
    return member;
}

bool group_equal(const RankGroup *a, const RankGroup *b) {
    if (!a->name || !b->name) return a->name == b->name;
    return strcmp(a->name, b->name) == 0 && a->mesh_ranks == b->mesh_ranks &&
           a->axis_count == b->axis_count &&
           memcmp(a->axes, b->axes, a->axis_count * sizeof *a->axes) == 0;
}

void group_write(Text *text, const RankGroup *group) {
    text_format(text, "'%s' (", group->name);
    for (uint32_t i = 0; i < group->axis_count; i++)
        text_format(text, "%s%u rank%s %u apart", i ? " by " : "", group->axes[i].size,
                    group->axes[i].size == 1 ? "" : "s", group->axes[i].stride);
    text_format(text, ", of %u)", group->mesh_ranks);
}
