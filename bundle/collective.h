// A collective: its rules, and how a plan stores one as a call. docs/reference/format.md lists the
// arguments.
#pragma once

#include "bundle/plan.h"
#include "bundle/rank_group.h"

// The communicator that is meant when none is named.
#define WORLD "world"
// These follow a communicator's name, to name the dims that hold its size and a bundle's own rank.
#define SIZE_DIM_SUFFIX "_size"
#define RANK_DIM_SUFFIX "_rank"
// A plan's note of this name is part of what ranks compare.
#define COLLECTIVES_NOTE "collectives"

typedef enum {
    COLLECTIVE_ALL_REDUCE,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_ALL_GATHER,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALL_TO_ALL,
    COLLECTIVE_SEND_RECEIVE,
    COLLECTIVE_KIND_COUNT,
} CollectiveKind;

typedef enum {
    REDUCE_SUM,
    REDUCE_AVERAGE,
    REDUCE_MIN,
    REDUCE_MAX,
    REDUCE_PRODUCT,
    REDUCE_PREMULTIPLIED_SUM,
    REDUCTION_COUNT,
} Reduction;

// One send or receive. The nth send from one rank to another meets that one's nth receive from it.
typedef struct {
    bool is_send;
    bool is_shift; // `peer` is then counted on from this rank, round the group
    uint32_t peer;
    Address address;
    uint64_t bytes;
} Message;

// What a premultiplied sum multiplies by.
typedef struct {
    bool is_on_device; // one element at `address`, which is read at each launch
    Address address;
    double value;
} Factor;

// `from` and `to` are apart, or else in place: the same address, or for a gather or a scatter any
// one piece of the whole. Ranks, roots and peers count within the group.
typedef struct {
    uint32_t kind;
    const char *communicator;
    Address from, to; // a send_receive has its messages in their place
    uint64_t count;   // of elements, as NCCL counts: in one rank's piece, if there are pieces
    uint32_t type;
    uint32_t reduction; // of an all-reduce or a reduce-scatter
    uint32_t root;      // of a broadcast
    uint32_t ranks;     // the exact number that take part, or 0 for any
    RankGroup group;
    Factor factor;
    Message *messages;
    size_t message_count;
} Collective;

// Each list ends with NULL.
extern const char *const collective_names[COLLECTIVE_KIND_COUNT + 1];
extern const char *const reduction_names[REDUCTION_COUNT + 1];

bool collective_reduces(uint32_t kind);
// Whether one side is a piece for each rank, and the other just one piece: a gather or a scatter.
bool collective_has_pieces(uint32_t kind);
// Whether what it does depends on the number of ranks, so that `ranks` can't be 0.
bool collective_needs_ranks(uint32_t kind);
bool collective_has_factor(const Collective *collective);
// The bytes that it reads and that it writes, or UINT64_MAX on overflow.
uint64_t collective_from_bytes(const Collective *collective);
uint64_t collective_to_bytes(const Collective *collective);
// Whether one of `from` and `to` lies in the other.
bool collective_is_in_place(const Collective *collective);
// The place in the group of a message's other end, for the rank at this place.
uint32_t message_peer(const Collective *collective, const Message *message, uint32_t place);

// A run of memory that a collective uses. It points into the collective, or into its messages.
typedef struct {
    Address *address;
    uint64_t bytes;
    bool is_written;
} CollectiveBuffer;

// Lists `from` and `to`, or the messages, and then a factor that is on the device.
Status collective_buffers(Pool *pool, Collective *collective, CollectiveBuffer **buffers,
                          size_t *count);

// Turns an all-to-all into the send_receive that has these numbers of elements for each of its
// ranks. They must add up to `from_count` and `to_count`.
Status collective_split(Pool *pool, Collective *collective, const uint64_t *send_counts,
                        uint64_t from_count, const uint64_t *receive_counts, uint64_t to_count);

// A name is letters, digits and '_', so that NAME_size can be used in an expression.
Status communicator_name_check(const char *name);
// Checks all but the addresses' bounds. A fault is STATUS_INVALID, in words for a user.
Status collective_check(const Collective *collective);

// Checks the collective first.
Status collective_to_node(Pool *pool, const Collective *collective, Node *node);
bool node_is_collective(const Node *node);
// For a node that is one. In a validated plan only memory can fail.
Status collective_from_node(Pool *pool, const Node *node, Collective *collective);

// "all_reduce (average) of f32[1024] on 'world'": all that ranks must have in common.
void collective_write(Text *text, const Collective *collective);
// The same, for a message. Never NULL.
const char *collective_show(Pool *pool, const Collective *collective);
