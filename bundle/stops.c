#include "bundle/stops.h"

#include <inttypes.h>
#include <string.h>

#include "bundle/collective.h"

enum { ELEMENTS_SHOWN = 8 };

const char *const stop_kind_names[STOP_KIND_COUNT + 1] = {
    [STOP_ASSUMPTION] = "assumption", [STOP_PAUSE] = "pause"};

size_t assumptions_end(const Graph *graph) {
    size_t end = graph->stop_count;
    while (end && graph->stops[end - 1].kind != STOP_ASSUMPTION) end--;
    return end;
}

uint64_t undo_bytes(const Graph *graph) {
    uint64_t total = 0;
    for (size_t i = 0; i < graph->undo_count; i++) total += graph->undos[i].bytes;
    return total;
}

Status stops_check_order(const Graph *graph) {
    const Stop *pause = NULL;
    for (size_t i = 0; i < graph->stop_count; i++) {
        const Stop *stop = &graph->stops[i];
        if (stop->kind == STOP_PAUSE && stop->position) pause = stop;
        if (stop->kind == STOP_ASSUMPTION && pause)
            return FAILURE(STATUS_INVALID,
                           "the assumption at %s follows the pause for %s, whose work can't be "
                           "undone if it fails; read that value earlier, or after the step",
                           stop->what, pause->what);
    }
    return STATUS_OK;
}

Status stops_check_alone(const Graph *graph) {
    size_t node = 0;
    for (const Stop *stop = graph->stops; stop < graph->stops + graph->stop_count; stop++)
        for (; stop->kind == STOP_ASSUMPTION && node < stop->position; node++)
            if (node_is_collective(&graph->nodes[node]))
                return FAILURE(STATUS_INVALID,
                               "the assumption at %s follows a collective, which one rank can't "
                               "undo if it fails; read that value earlier or after the step, or "
                               "ask for a roll call (megaaot_request_roll_call)",
                               stop->what);
    return STATUS_OK;
}

// Bytes of one region.
typedef struct {
    uint32_t region;
    uint64_t first, end;
} Extent;

static Extent extent_of(const Plan *plan, Address address, uint64_t bytes) {
    const Tensor *tensor = address.kind == ADDRESS_TENSOR ? &plan->tensors[address.index] : NULL;
    const uint64_t first = address.offset + (tensor ? tensor->offset : 0);
    return (Extent){tensor ? tensor->region : address.index, first, first + bytes};
}

static bool is_undone(const Plan *plan, const Graph *graph, Extent written) {
    for (size_t i = 0; i < graph->undo_count; i++) {
        const Extent kept = extent_of(plan, graph->undos[i].state, graph->undos[i].bytes);
        if (kept.region == written.region && kept.first <= written.first && written.end <= kept.end)
            return true;
    }
    return false;
}

// An input that has some of these bytes, or NULL.
static const Tensor *input_in(const Plan *plan, Extent written) {
    for (const Tensor *one = plan->tensors; one < plan->tensors + plan->tensor_count; one++)
        if (one->role == ROLE_INPUT && one->region == written.region && tensor_bytes(one) &&
            one->offset < written.end && written.first < one->offset + tensor_bytes(one))
            return one;
    return NULL;
}

static Status check_collective(const Plan *plan, const Graph *graph, const Node *node,
                               const Stop *assumption) {
    LOCAL_POOL(pool);
    Collective collective;
    CollectiveBuffer *buffers;
    size_t count;
    TRY(collective_from_node(&pool, node, &collective));
    TRY(collective_buffers(&pool, &collective, &buffers, &count));
    for (const CollectiveBuffer *one = buffers; one < buffers + count; one++) {
        // A scatter in place writes the rank's own piece of its source, which may be any of them.
        const bool is_source = one->address == &collective.from;
        if (!one->is_written && !(is_source && collective_is_in_place(&collective))) continue;
        const Extent written = extent_of(plan, *one->address, one->bytes);
        const Tensor *input = input_in(plan, written);
        if (input)
            return FAILURE(STATUS_INVALID,
                           "a %s changes the input '%s' before the assumption at %s, and nothing "
                           "would put that back; give the collective a copy of that input",
                           collective_show(&pool, &collective), input->name, assumption->what);
        if (plan->regions[written.region].kind == REGION_STATE && !is_undone(plan, graph, written))
            return FAILURE(STATUS_INVALID,
                           "a %s changes the state before the assumption at %s, and nothing "
                           "would put that back; read the value earlier, or give it an undo",
                           collective_show(&pool, &collective), assumption->what);
    }
    return STATUS_OK;
}

Status stops_check_collectives(const Plan *plan, const Graph *graph) {
    const size_t end = assumptions_end(graph);
    for (size_t node = 0; end && node < graph->stops[end - 1].position; node++)
        if (node_is_collective(&graph->nodes[node]))
            TRY(check_collective(plan, graph, &graph->nodes[node], &graph->stops[end - 1]));
    return STATUS_OK;
}

const Tensor *assumption_tensor(const Plan *plan, const Stop *stop) {
    return named_or_null(NAMED(plan->tensors, plan->tensor_count), stop->output);
}

Status assumption_check(const Plan *plan, const Stop *stop) {
    const Tensor *tensor = assumption_tensor(plan, stop);
    if (!tensor || tensor->role != ROLE_OUTPUT)
        return FAILURE(STATUS_INVALID,
                       "the assumption at %s is about '%s', which is not an output; declare it "
                       "with megaaot_record_tensor",
                       stop->what, stop->output);
    uint64_t packed = type_size(tensor->type);
    for (size_t i = 0; i < tensor->rank; i++) packed *= tensor->axes[i].size;
    if (packed != tensor_bytes(tensor) || packed == 0 || packed > ASSUMPTION_BYTES_MAX)
        return FAILURE(STATUS_INVALID,
                       "the assumption at %s is about '%s', which must have no gaps, and from 1 to "
                       "%d bytes; reduce it on the GPU to what chooses the path",
                       stop->what, stop->output, ASSUMPTION_BYTES_MAX);
    if (packed != stop->expected.size)
        return FAILURE(STATUS_INVALID,
                       "the assumption at %s gives %zu bytes, and '%s' has %" PRIu64
                       "; give the whole tensor",
                       stop->what, stop->expected.size, stop->output, packed);
    return STATUS_OK;
}

void element_write(Text *text, uint32_t type, const uint8_t *element) {
    const uint32_t size = type_size(type);
    union {
        uint64_t bits;
        float single;
        double real;
    } value = {0};
    memcpy(&value, element, size < sizeof value ? size : sizeof value);
    if (type == TYPE_BOOL && value.bits <= 1) {
        text_add(text, value.bits ? "true" : "false");
    } else if (type >= TYPE_I8 && type <= TYPE_I64) {
        const uint64_t sign = UINT64_C(1) << (8 * size - 1);
        text_format(text, "%" PRId64, (int64_t)((value.bits ^ sign) - sign));
    } else if (type <= TYPE_U64) {
        text_format(text, "%" PRIu64, value.bits);
    } else if (type == TYPE_F32 || type == TYPE_BF16) {
        value.bits <<= type == TYPE_BF16 ? 16 : 0;
        text_format(text, "%.9g", (double)value.single);
    } else if (type == TYPE_F64) {
        text_format(text, "%.17g", value.real);
    } else {
        text_add(text, "0x");
        for (uint32_t i = size; i-- > 0;) text_format(text, "%02x", element[i]);
    }
}

const char *assumption_show(Pool *pool, const Plan *plan, const Stop *stop) {
    const uint32_t type = assumption_tensor(plan, stop)->type;
    const size_t count = stop->expected.size / type_size(type);
    Text text = {.pool = pool};
    text_format(&text, "'%s' is %s", stop->output, count > 1 ? "[" : "");
    for (size_t i = 0; i < count && i < ELEMENTS_SHOWN; i++) {
        if (i) text_add(&text, ", ");
        element_write(&text, type, stop->expected.data + i * type_size(type));
    }
    if (count > 1) text_add(&text, count > ELEMENTS_SHOWN ? ", ...]" : "]");
    return text_string(&text);
}
