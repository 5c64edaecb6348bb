// Stores a collective as a call node, and reads it back.
#include <string.h>

#include "bundle/collective.h"

// The first loaders took any call with the first prefix for one of eight arguments. A collective
// that they couldn't run has the second, so that they refuse it by name and not as damage.
#define FIRST_PREFIX "collective."
#define SECOND_PREFIX "collective2."

static const char *prefix_of(const Collective *collective) {
    const uint32_t type = collective->type;
    const bool has_new_type = collective_reduces(collective->kind) &&
                              (type == TYPE_BOOL || type == TYPE_F8E4M3 || type == TYPE_F8E5M2);
    const bool is_in_a_piece = collective_has_pieces(collective->kind) && collective->ranks > 1 &&
                               collective_is_in_place(collective);
    return collective->kind > COLLECTIVE_BROADCAST || collective->group.name || has_new_type ||
                   is_in_a_piece || collective_has_factor(collective)
               ? SECOND_PREFIX
               : FIRST_PREFIX;
}

static Status put_address(Pool *pool, Call *call, const char *name, Address address) {
    APPEND(pool, call->arguments, call->argument_count, (CallArgument){name, "", address});
    return STATUS_OK;
}

static Status put_value(Pool *pool, Call *call, const char *name, Value value) {
    Text text = {.pool = pool};
    CallArgument argument = {.name = name};
    value_write(&text, value);
    TRY(text_to_string(&text, &argument.value));
    APPEND(pool, call->arguments, call->argument_count, argument);
    return STATUS_OK;
}

static Status put_group(Pool *pool, Call *call, const RankGroup *group) {
    TRY(put_value(pool, call, "group", value_string(group->name)));
    TRY(put_value(pool, call, "mesh_ranks", value_int(group->mesh_ranks)));
    for (uint32_t i = 0; i < group->axis_count; i++) {
        TRY(put_value(pool, call, "size", value_int(group->axes[i].size)));
        TRY(put_value(pool, call, "stride", value_int(group->axes[i].stride)));
    }
    return STATUS_OK;
}

static Status put_message(Pool *pool, Call *call, const Message *message) {
    TRY(put_address(pool, call, message->is_send ? "send" : "receive", message->address));
    TRY(put_value(pool, call, "bytes", value_int((int64_t)message->bytes)));
    return put_value(pool, call, message->is_shift ? "shift" : "peer", value_int(message->peer));
}

static Status put_arguments(Pool *pool, Call *call, const Collective *collective) {
    const uint32_t kind = collective->kind;
    const uint32_t reduction = collective_reduces(kind) ? collective->reduction : REDUCE_SUM;
    const Factor *factor = &collective->factor;
    if (kind != COLLECTIVE_SEND_RECEIVE) {
        TRY(put_address(pool, call, "from", collective->from));
        TRY(put_address(pool, call, "to", collective->to));
    }
    TRY(put_value(pool, call, "communicator", value_string(collective->communicator)));
    TRY(put_value(pool, call, "count", value_int((int64_t)collective->count)));
    TRY(put_value(pool, call, "type", value_string(type_names[collective->type])));
    TRY(put_value(pool, call, "reduction", value_string(reduction_names[reduction])));
    TRY(put_value(pool, call, "root",
                  value_int(kind == COLLECTIVE_BROADCAST ? collective->root : 0)));
    TRY(put_value(pool, call, "ranks", value_int(collective->ranks)));
    if (collective->group.name) TRY(put_group(pool, call, &collective->group));
    if (collective_has_factor(collective))
        TRY(factor->is_on_device ? put_address(pool, call, "factor_at", factor->address)
                                 : put_value(pool, call, "factor", value_float(factor->value)));
    for (size_t i = 0; i < collective->message_count; i++)
        TRY(put_message(pool, call, &collective->messages[i]));
    return STATUS_OK;
}

Status collective_to_node(Pool *pool, const Collective *collective, Node *node) {
    TRY(collective_check(collective));
    Call call = {.function = pool_format(pool, "%s%s", prefix_of(collective),
                                         collective_names[collective->kind])};
    NEED(call.function);
    TRY(put_arguments(pool, &call, collective));
    *node = (Node){.kind = NODE_CALL, .call = call};
    return STATUS_OK;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static int kind_of(const Node *node) {
    if (node->kind != NODE_CALL) return -1;
    const char *function = node->call.function;
    if (!starts_with(function, FIRST_PREFIX) && !starts_with(function, SECOND_PREFIX)) return -1;
    return name_index(collective_names, strchr(function, '.') + 1);
}

bool node_is_collective(const Node *node) { return kind_of(node) >= 0; }

// Takes a call's arguments in order.
typedef struct {
    Pool *pool;
    const Call *call;
    size_t next;
} Reader;

static bool is_at(const Reader *reader, const char *name) {
    return reader->next < reader->call->argument_count &&
           strcmp(reader->call->arguments[reader->next].name, name) == 0;
}

static Status malformed(const Reader *reader) {
    return FAILURE(STATUS_CORRUPT, "argument %zu of %s is missing or malformed", reader->next,
                   reader->call->function);
}

static Status take_address(Reader *reader, const char *name, Address *address) {
    if (!is_at(reader, name)) return malformed(reader);
    *address = reader->call->arguments[reader->next++].address;
    return STATUS_OK;
}

// An integer must be from 0 to `most`.
static Status take_value(Reader *reader, const char *name, ValueType type, int64_t most,
                         Value *value) {
    if (!is_at(reader, name)) return malformed(reader);
    TRY(value_read(reader->pool, reader->call->arguments[reader->next].value, value));
    if (value->type != type || (type == VALUE_INT && (value->integer < 0 || value->integer > most)))
        return malformed(reader);
    reader->next++;
    return STATUS_OK;
}

static Status take_string(Reader *reader, const char *name, const char **string) {
    Value value;
    TRY(take_value(reader, name, VALUE_STRING, 0, &value));
    *string = value.string;
    return STATUS_OK;
}

// An unknown word gives an index that collective_check refuses.
static Status take_word(Reader *reader, const char *name, const char *const *words,
                        uint32_t *index) {
    const char *word;
    TRY(take_string(reader, name, &word));
    *index = (uint32_t)name_index(words, word);
    return STATUS_OK;
}

static Status take_count(Reader *reader, const char *name, uint64_t *count) {
    Value value;
    TRY(take_value(reader, name, VALUE_INT, INT64_MAX, &value));
    *count = (uint64_t)value.integer;
    return STATUS_OK;
}

static Status take_ranks(Reader *reader, const char *name, uint32_t *ranks) {
    Value value;
    TRY(take_value(reader, name, VALUE_INT, RANKS_MAX, &value));
    *ranks = (uint32_t)value.integer;
    return STATUS_OK;
}

static Status take_group(Reader *reader, RankGroup *group) {
    TRY(take_string(reader, "group", &group->name));
    TRY(take_ranks(reader, "mesh_ranks", &group->mesh_ranks));
    for (; is_at(reader, "size") && group->axis_count < MESH_AXES_MAX; group->axis_count++) {
        TRY(take_ranks(reader, "size", &group->axes[group->axis_count].size));
        TRY(take_ranks(reader, "stride", &group->axes[group->axis_count].stride));
    }
    return STATUS_OK;
}

static Status take_factor(Reader *reader, Factor *factor) {
    Value value;
    factor->is_on_device = is_at(reader, "factor_at");
    if (factor->is_on_device) return take_address(reader, "factor_at", &factor->address);
    TRY(take_value(reader, "factor", VALUE_FLOAT, 0, &value));
    factor->value = value.real;
    return STATUS_OK;
}

static Status take_message(Reader *reader, Collective *collective) {
    Message message = {.is_send = is_at(reader, "send")};
    TRY(take_address(reader, message.is_send ? "send" : "receive", &message.address));
    TRY(take_count(reader, "bytes", &message.bytes));
    message.is_shift = is_at(reader, "shift");
    TRY(take_ranks(reader, message.is_shift ? "shift" : "peer", &message.peer));
    APPEND(reader->pool, collective->messages, collective->message_count, message);
    return STATUS_OK;
}

Status collective_from_node(Pool *pool, const Node *node, Collective *collective) {
    Reader reader = {pool, &node->call, 0};
    *collective = (Collective){.kind = (uint32_t)kind_of(node)};
    if (collective->kind != COLLECTIVE_SEND_RECEIVE) {
        TRY(take_address(&reader, "from", &collective->from));
        TRY(take_address(&reader, "to", &collective->to));
    }
    TRY(take_string(&reader, "communicator", &collective->communicator));
    TRY(take_count(&reader, "count", &collective->count));
    TRY(take_word(&reader, "type", type_names, &collective->type));
    TRY(take_word(&reader, "reduction", reduction_names, &collective->reduction));
    TRY(take_ranks(&reader, "root", &collective->root));
    TRY(take_ranks(&reader, "ranks", &collective->ranks));
    if (is_at(&reader, "group")) TRY(take_group(&reader, &collective->group));
    if (collective_has_factor(collective)) TRY(take_factor(&reader, &collective->factor));
    while (reader.next < node->call.argument_count) TRY(take_message(&reader, collective));
    TRY(collective_check(collective));
    if (starts_with(node->call.function, prefix_of(collective))) return STATUS_OK;
    return FAILURE(STATUS_CORRUPT, "%s has the arguments of %s%s", node->call.function,
                   prefix_of(collective), strchr(node->call.function, '.') + 1);
}
