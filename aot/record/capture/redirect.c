#include "aot/record/capture/redirect.h"

#include <string.h>

static void redirect_arguments(Bytes arguments, uint64_t from, uint64_t to) {
    // The bytes are the capture's own copy.
    uint8_t *block = (uint8_t *)arguments.data;
    for (size_t at = 0; at + sizeof from <= arguments.size; at += sizeof from)
        if (memcmp(block + at, &from, sizeof from) == 0) memcpy(block + at, &to, sizeof to);
}

static bool copies_word(const Copy *copy, uint64_t address) {
    return copy->from.address.offset == address && copy->width <= sizeof(uint64_t) &&
           copy->height == 1 && copy->depth == 1;
}

void graph_redirect(Graph *graph, uint64_t from, uint64_t to) {
    for (Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (node->kind == NODE_KERNEL) redirect_arguments(node->launch.arguments, from, to);
        if (node->kind == NODE_COPY && copies_word(&node->copy, from))
            node->copy.from.address.offset = to;
    }
}
