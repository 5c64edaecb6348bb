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
    size_t node = 0;
    for (size_t i = 0; i < graph->stop_count; i++) {
        const Stop *stop = &graph->stops[i];
        if (stop->kind == STOP_PAUSE && stop->position) pause = stop;
        if (stop->kind == STOP_PAUSE) continue;
        if (pause)
            return FAILURE(STATUS_INVALID,
                           "the assumption at %s follows the pause for %s, whose work can't be "
                           "undone if it fails; read that value earlier, or after the step",
                           stop->what, pause->what);
        for (; node < stop->position; node++)
            if (node_is_collective(&graph->nodes[node]))
                return FAILURE(STATUS_INVALID,
                               "the assumption at %s follows a collective, which one rank can't "
                               "undo if it fails; read that value earlier, or after the step",
                               stop->what);
    }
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
