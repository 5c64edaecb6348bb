#include "runtime/groups.h"

#include <string.h>

#include "runtime/exchange.h"
#include "runtime/watchdog.h"

enum { ID_NOTES = (sizeof(NcclId) + EXCHANGE_NOTE_BYTES - 1) / EXCHANGE_NOTE_BYTES };

// The first rank of each group makes an id, and all the groups' ids travel together.
static Status share_id(Communicator *self, const RankGroup *group, NcclId *id) {
    const int first = (int)group_peer(group, (uint32_t)self->rank, 0);
    uint8_t notes[ID_NOTES][EXCHANGE_NOTE_BYTES] = {{0}};
    if (self->rank == first) {
        if (NCCL(&self->nccl, ncclGetUniqueId, id)) return communicator_break(self);
        memcpy(notes, id, sizeof *id);
    }
    for (size_t i = 0; i < ID_NOTES; i++) {
        TRY(exchange_gather(self, notes[i], 0));
        memcpy(notes[i], exchange_note(self, first), sizeof notes[i]);
    }
    memcpy(id, notes, sizeof *id);
    return STATUS_OK;
}

static Status join_group(Communicator *self, const RankGroup *group, GroupChannel *made) {
    NcclId id;
    TRY(share_id(self, group, &id));
    TRY(communicator_begin_call(self));
    memcpy(made->name, group->name, strlen(group->name) + 1);
    made->group = *group;
    made->group.name = made->name;
    const int result =
        nccl_start_joining(&self->nccl, &id, (int)group_rank(group, (uint32_t)self->rank),
                           (int)group_size(group), NCCL_DEFAULT, &made->channel.comm);
    // One that fails to join must still be aborted.
    if (made->channel.comm) self->group_count++;
    return communicator_end_call(self, &made->channel, result, "ncclCommInitRankConfig");
}

Status group_channel(Communicator *communicator, const RankGroup *group, Channel **channel) {
    *channel = &communicator->data;
    if (!group->name) return STATUS_OK;
    GroupChannel *at = communicator->groups, *end = at + communicator->group_count;
    while (at < end && !group_equal(&at->group, group)) at++;
    if (at == communicator->groups + RANK_GROUPS_MAX)
        return FAILURE(STATUS_INVALID,
                       "a communicator serves at most %d groups of ranks, and '%s' is one more; "
                       "give a group one name in all bundles",
                       RANK_GROUPS_MAX, group->name);
    if (at == end)
        TRY_PREFIXED(join_group(communicator, group, at),
                     "cannot join the group '%s': ", group->name);
    *channel = &at->channel;
    return STATUS_OK;
}
