#include "bundle/collective.h"

#include <inttypes.h>
#include <string.h>

#define FUNCTION_PREFIX "collective."

const char *const collective_names[COLLECTIVE_KIND_COUNT + 1] = {"all_reduce", "reduce_scatter",
                                                                 "all_gather", "broadcast", NULL};

const char *const reduction_names[REDUCTION_COUNT + 1] = {"sum", "average", "min",
                                                          "max", "product", NULL};

// Every collective has all of these, in this order.
enum { FROM, TO, COMMUNICATOR, COUNT, TYPE, REDUCTION, ROOT, RANKS, ARGUMENT_COUNT };
static const char *const argument_names[ARGUMENT_COUNT] = {
    "from", "to", "communicator", "count", "type", "reduction", "root", "ranks"};

bool collective_reduces(uint32_t kind) {
    return kind == COLLECTIVE_ALL_REDUCE || kind == COLLECTIVE_REDUCE_SCATTER;
}

bool collective_has_pieces(uint32_t kind) {
    return kind == COLLECTIVE_REDUCE_SCATTER || kind == COLLECTIVE_ALL_GATHER;
}

static uint64_t side_bytes(const Collective *collective, CollectiveKind whole_for) {
    const uint64_t pieces = collective->kind == whole_for ? collective->ranks : 1;
    uint64_t bytes;
    return __builtin_mul_overflow(collective->count, pieces * type_size(collective->type), &bytes)
               ? UINT64_MAX
               : bytes;
}

uint64_t collective_from_bytes(const Collective *collective) {
    return side_bytes(collective, COLLECTIVE_REDUCE_SCATTER);
}

uint64_t collective_to_bytes(const Collective *collective) {
    return side_bytes(collective, COLLECTIVE_ALL_GATHER);
}

Status communicator_name_check(const char *name) {
    const size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    if (length && !name[length] && length <= NAME_LENGTH_MAX - strlen(SIZE_DIM_SUFFIX) &&
        (name[0] < '0' || name[0] > '9'))
        return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "'%s' can't name a communicator; use letters, digits and '_', as in '" WORLD "'",
                   name);
}

static Status check_reduction(const Collective *collective) {
    const uint32_t type = collective->type;
    const bool is_float = type >= TYPE_F16 && type <= TYPE_F64;
    if (!is_float && type != TYPE_I8 && type != TYPE_U8 && type != TYPE_I32 && type != TYPE_U32 &&
        type != TYPE_I64 && type != TYPE_U64)
        return FAILURE(STATUS_INVALID,
                       "%s can't reduce %s; use f16, bf16, f32, f64, or an integer of 8, 32 or 64 "
                       "bits",
                       collective_names[collective->kind], type_names[type]);
    return STATUS_OK;
}

static Status check_sides(const Collective *collective) {
    const Address from = collective->from, to = collective->to;
    const uint64_t from_bytes = collective_from_bytes(collective),
                   to_bytes = collective_to_bytes(collective);
    const char *name = collective_names[collective->kind];
    if (collective->count == 0 || from_bytes > PLAN_BYTES_MAX || to_bytes > PLAN_BYTES_MAX)
        return FAILURE(STATUS_INVALID, "%s can't take %" PRIu64 " elements", name,
                       collective->count);
    if (from.offset % type_size(collective->type) || to.offset % type_size(collective->type))
        return FAILURE(STATUS_INVALID, "%s starts inside an element", name);
    if (from.kind != to.kind || from.index != to.index) return STATUS_OK;
    if (from.offset == to.offset && from_bytes == to_bytes) return STATUS_OK;
    if (from.offset < to.offset ? from_bytes <= to.offset - from.offset
                                : to_bytes <= from.offset - to.offset)
        return STATUS_OK;
    return FAILURE(STATUS_INVALID, "%s writes over part of what it reads; give each its own memory",
                   name);
}

Status collective_check(const Collective *collective) {
    if (collective->kind >= COLLECTIVE_KIND_COUNT || collective->type >= TYPE_COUNT ||
        collective->reduction >= REDUCTION_COUNT)
        return FAILURE(STATUS_INVALID, "a collective has an unknown kind, type or reduction");
    const char *name = collective_names[collective->kind];
    TRY(communicator_name_check(collective->communicator));
    if (collective->ranks > RANKS_MAX)
        return FAILURE(STATUS_INVALID, "%s can't span %u ranks", name, collective->ranks);
    if (collective_has_pieces(collective->kind) && !collective->ranks)
        return FAILURE(STATUS_INVALID,
                       "the shapes of %s depend on the number of ranks; add the dim "
                       "%s" SIZE_DIM_SUFFIX,
                       name, collective->communicator);
    if (collective->root >= (collective->ranks ? collective->ranks : RANKS_MAX))
        return FAILURE(STATUS_INVALID, "the root of %s is %u, and there is no such rank", name,
                       collective->root);
    if (collective_reduces(collective->kind)) TRY(check_reduction(collective));
    return check_sides(collective);
}

Status collective_to_node(Pool *pool, const Collective *collective, Node *node) {
    TRY(collective_check(collective));
    const uint32_t kind = collective->kind;
    const Value values[ARGUMENT_COUNT] = {
        [COMMUNICATOR] = value_string(collective->communicator),
        [COUNT] = value_int((int64_t)collective->count),
        [TYPE] = value_string(type_names[collective->type]),
        [REDUCTION] = value_string(
            reduction_names[collective_reduces(kind) ? collective->reduction : REDUCE_SUM]),
        [ROOT] = value_int(kind == COLLECTIVE_BROADCAST ? collective->root : 0),
        [RANKS] = value_int(collective->ranks),
    };
    Call call = {.argument_count = ARGUMENT_COUNT};
    NEED(call.function = pool_format(pool, FUNCTION_PREFIX "%s", collective_names[kind]));
    NEW(pool, call.arguments, ARGUMENT_COUNT);
    call.arguments[FROM] = (CallArgument){argument_names[FROM], "", collective->from};
    call.arguments[TO] = (CallArgument){argument_names[TO], "", collective->to};
    for (size_t i = COMMUNICATOR; i < ARGUMENT_COUNT; i++) {
        Text text = {.pool = pool};
        value_write(&text, values[i]);
        call.arguments[i].name = argument_names[i];
        TRY(text_to_string(&text, &call.arguments[i].value));
    }
    *node = (Node){.kind = NODE_CALL, .call = call};
    return STATUS_OK;
}

static int kind_of(const Node *node) {
    const size_t prefix = strlen(FUNCTION_PREFIX);
    if (node->kind != NODE_CALL || strncmp(node->call.function, FUNCTION_PREFIX, prefix) != 0)
        return -1;
    return name_index(collective_names, node->call.function + prefix);
}

bool node_is_collective(const Node *node) { return kind_of(node) >= 0; }

static Status read_values(Pool *pool, const Call *call, Value values[ARGUMENT_COUNT]) {
    if (call->argument_count != ARGUMENT_COUNT)
        return FAILURE(STATUS_CORRUPT, "%s has %zu arguments", call->function,
                       call->argument_count);
    for (size_t i = 0; i < ARGUMENT_COUNT; i++) {
        bool is_sound = strcmp(call->arguments[i].name, argument_names[i]) == 0;
        if (is_sound && i >= COMMUNICATOR) {
            TRY(value_read(pool, call->arguments[i].value, &values[i]));
            is_sound = i == COMMUNICATOR || i == TYPE || i == REDUCTION
                           ? values[i].type == VALUE_STRING
                           : values[i].type == VALUE_INT && values[i].integer >= 0 &&
                                 (i == COUNT || values[i].integer <= RANKS_MAX);
        }
        if (!is_sound)
            return FAILURE(STATUS_CORRUPT, "argument %zu of %s is malformed", i, call->function);
    }
    return STATUS_OK;
}

Status collective_from_node(Pool *pool, const Node *node, Collective *collective) {
    Value values[ARGUMENT_COUNT] = {0};
    TRY(read_values(pool, &node->call, values));
    *collective = (Collective){
        .kind = (uint32_t)kind_of(node),
        .communicator = values[COMMUNICATOR].string,
        .from = node->call.arguments[FROM].address,
        .to = node->call.arguments[TO].address,
        .count = (uint64_t)values[COUNT].integer,
        .type = (uint32_t)name_index(type_names, values[TYPE].string),
        .reduction = (uint32_t)name_index(reduction_names, values[REDUCTION].string),
        .root = (uint32_t)values[ROOT].integer,
        .ranks = (uint32_t)values[RANKS].integer,
    };
    return collective_check(collective);
}

Status collectives_check_order(Pool *pool, const Graph *graph) {
    // For each node, one more than the last collective that it is, or that it depends on.
    size_t *follows = NULL, previous = 0, next_edge = 0;
    for (size_t i = 0; i < graph->node_count; i++) {
        const bool is_collective = node_is_collective(&graph->nodes[i]);
        if (is_collective && !follows) NEW(pool, follows, graph->node_count);
        for (; next_edge < graph->edge_count && graph->edges[next_edge].to == i; next_edge++) {
            const uint32_t from = graph->edges[next_edge].from;
            if (follows && follows[from] > follows[i]) follows[i] = follows[from];
        }
        if (!is_collective) continue;
        if (follows[i] != previous)
            return FAILURE(STATUS_CORRUPT, "no edge orders the collectives at nodes %zu and %zu",
                           previous - 1, i);
        follows[i] = previous = i + 1;
    }
    return STATUS_OK;
}

void collective_write(Text *text, const Collective *collective) {
    text_add(text, collective_names[collective->kind]);
    if (collective_reduces(collective->kind))
        text_format(text, " (%s)", reduction_names[collective->reduction]);
    if (collective->kind == COLLECTIVE_BROADCAST)
        text_format(text, " (from rank %u)", collective->root);
    text_format(text, " of %s[%" PRIu64 "] on '%s'", type_names[collective->type],
                collective->count, collective->communicator);
}

const char *collective_show(Pool *pool, const Collective *collective) {
    Text text = {.pool = pool};
    collective_write(&text, collective);
    return text_string(&text);
}
