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

static bool covers(Extent outer, Extent inner) {
    return outer.region == inner.region && outer.first <= inner.first && inner.end <= outer.end;
}

// The undo that has all these bytes, or NULL.
static const Undo *undo_of(const Plan *plan, const Graph *graph, Extent written) {
    for (const Undo *undo = graph->undos; undo < graph->undos + graph->undo_count; undo++)
        if (covers(extent_of(plan, undo->state, undo->bytes), written)) return undo;
    return NULL;
}

static bool makes_copy(const Plan *plan, const Node *node, const Undo *undo) {
    const Copy *copy = &node->copy;
    return node->kind == NODE_COPY &&
           covers(extent_of(plan, copy->from.address, copy->width),
                  extent_of(plan, undo->state, undo->bytes)) &&
           covers(extent_of(plan, copy->to.address, copy->width),
                  extent_of(plan, undo->copy, undo->bytes));
}

// Whether the undo's copy is made before this node starts, because edges or a stop say so.
// Verification can't tell for a collective in place, whose stand-in changes nothing.
static Status is_copied_before(const Plan *plan, const Graph *graph, const Undo *undo, size_t node,
                               bool *is_copied) {
    LOCAL_POOL(pool);
    bool *is_before;
    size_t stopped_at = 0;
    NEW(&pool, is_before, graph->node_count);
    for (size_t i = graph->edge_count; i-- > 0;) {
        const Edge *edge = &graph->edges[i];
        if (edge->to == node || is_before[edge->to]) is_before[edge->from] = true;
    }
    for (size_t i = 0; i < graph->stop_count && graph->stops[i].position <= node; i++)
        stopped_at = graph->stops[i].position;
    *is_copied = false;
    for (size_t i = 0; i < node; i++)
        *is_copied |= (i < stopped_at || is_before[i]) && makes_copy(plan, &graph->nodes[i], undo);
    return STATUS_OK;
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
        if (plan->regions[written.region].kind != REGION_STATE) continue;
        const Undo *undo = undo_of(plan, graph, written);
        if (!undo)
            return FAILURE(STATUS_INVALID,
                           "a %s changes the state before the assumption at %s, and nothing "
                           "would put that back; read the value earlier, or give it an undo",
                           collective_show(&pool, &collective), assumption->what);
        bool is_copied;
        TRY(is_copied_before(plan, graph, undo, (size_t)(node - graph->nodes), &is_copied));
        if (!is_copied)
            return FAILURE(STATUS_INVALID,
                           "a %s may change the state before its undo is copied, so a miss at %s "
                           "wouldn't put that back; make the copy with one cudaMemcpyAsync, which "
                           "the collective's stream waits for",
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
