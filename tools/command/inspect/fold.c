#include "tools/command/inspect/fold.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/collective.h"
#include "bundle/matmul.h"

enum { PERIOD_MAX = 1024, HIDDEN_LEAST = 4 };

// Which nodes are compared. The others are *riders*: each belongs to the compared node before it.
typedef enum { BY_BLOCK, BY_COMPUTE, BY_COLLECTIVE } Level;

typedef struct {
    uint32_t first, riders, end; // its own nodes end where its riders start
    uint64_t likeness;
    const char *name;         // a block's
    uint32_t period, repeats; // of the repeat that starts here
    bool is_folded;
} Element;

typedef struct {
    uint32_t first, end, period; // in elements
    uint32_t hidden;             // nodes
} Repeat;

typedef struct {
    Pool *pool;
    const Graph *graph;
    uint64_t *likeness; // of each node
} Folder;

static uint64_t mix(uint64_t seed, uint64_t value) {
    const uint64_t both[] = {seed, value};
    memcpy(&seed, digest_of((Bytes){(const uint8_t *)both, sizeof both}).bytes, sizeof seed);
    return seed;
}

static uint64_t mix_text(uint64_t seed, const char *text, bool with_digits) {
    for (; *text; text++)
        if (with_digits || !isdigit((unsigned char)*text)) seed = mix(seed, (uint8_t)*text);
    return seed;
}

static uint64_t likeness_of(const Node *node) {
    LOCAL_POOL(pool);
    Matmul matmul;
    uint64_t likeness = mix(node->kind, node->kind == NODE_KERNEL ? node->launch.kernel : 0);
    if (node->kind == NODE_CALL) likeness = mix_text(likeness, node->call.function, true);
    if (node_is_matmul(node) && matmul_from_node(&pool, node, &matmul) == STATUS_OK)
        likeness = mix_text(likeness, matmul_show(&pool, &matmul), true);
    return likeness;
}

static bool rides(const Node *node, Level level) {
    return node->kind == NODE_EMPTY || (level != BY_COLLECTIVE && node_is_collective(node));
}

static Element block_element(const Folder *folder, const Block *block) {
    Element element = {.first = block->first,
                       .riders = block->first + block->count,
                       .likeness = mix_text(0, block->name, false),
                       .name = block->name};
    for (uint32_t i = element.first; i < element.riders; i++)
        if (!rides(&folder->graph->nodes[i], BY_BLOCK))
            element.likeness = mix(element.likeness, folder->likeness[i]);
    return element;
}

static Status list_elements(const Folder *folder, uint32_t at, uint32_t end, Level level,
                            Element **elements, size_t *count) {
    const Graph *graph = folder->graph;
    for (size_t block = level == BY_BLOCK ? 0 : graph->block_count; at < end;) {
        Element element = {.first = at, .riders = at};
        if (block < graph->block_count && graph->blocks[block].first == at)
            element = block_element(folder, &graph->blocks[block++]);
        else if (!rides(&graph->nodes[at], level))
            element = (Element){.first = at, .riders = at + 1, .likeness = folder->likeness[at]};
        const uint32_t limit = block < graph->block_count ? graph->blocks[block].first : end;
        for (at = element.riders; at < limit && rides(&graph->nodes[at], level);) at++;
        element.end = at;
        APPEND(folder->pool, *elements, *count, element);
    }
    return STATUS_OK;
}

// Cuts it down to whole repetitions. Returns whether it is worth folding.
static bool measure(const Element *elements, Repeat *repeat) {
    repeat->end -= (repeat->end - repeat->first) % repeat->period;
    if (repeat->end - repeat->first <= repeat->period) return false;
    repeat->hidden =
        elements[repeat->end - 1].riders - elements[repeat->first + repeat->period].first;
    return repeat->hidden >= HIDDEN_LEAST;
}

static int most_hidden_first(const void *left, const void *right) {
    const Repeat *a = left, *b = right;
    if (a->hidden != b->hidden) return a->hidden > b->hidden ? -1 : 1;
    if (a->period != b->period) return a->period < b->period ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

static Status list_repeats(Pool *pool, const Element *elements, size_t count, Repeat **repeats,
                           size_t *repeat_count) {
    for (uint32_t period = 1; period <= PERIOD_MAX && period <= count / 2; period++)
        for (uint32_t first = 0, at = 0; at + period <= count; at++) {
            if (at + period < count && elements[at].likeness == elements[at + period].likeness)
                continue;
            Repeat repeat = {first, at + period, period, 0};
            if (at - first >= period && measure(elements, &repeat))
                APPEND(pool, *repeats, *repeat_count, repeat);
            first = at + 1;
        }
    if (*repeat_count) qsort(*repeats, *repeat_count, sizeof(Repeat), most_hidden_first);
    return STATUS_OK;
}

// Chooses the repeats that hide the most nodes first. A later one gets the elements that are left.
static Status choose_repeats(Pool *pool, Element *elements, size_t count) {
    Repeat *repeats = NULL;
    size_t repeat_count = 0;
    TRY(list_repeats(pool, elements, count, &repeats, &repeat_count));
    for (size_t i = 0; i < count; i++) {
        elements[i].is_folded = false;
        elements[i].period = 0;
    }
    for (size_t i = 0; i < repeat_count; i++)
        for (uint32_t first = repeats[i].first, at = first; at <= repeats[i].end; at++) {
            if (at < repeats[i].end && !elements[at].is_folded) continue;
            Repeat left = {first, at, repeats[i].period, 0};
            first = at + 1;
            if (!measure(elements, &left)) continue;
            elements[left.first].period = left.period;
            elements[left.first].repeats = (left.end - left.first) / left.period;
            for (uint32_t j = left.first; j < left.end; j++) elements[j].is_folded = true;
        }
    return STATUS_OK;
}

static Status fold_nodes(const Folder *folder, uint32_t first, uint32_t end, Level level,
                         Piece *into);
static Status fold_elements(const Folder *folder, Element *elements, size_t count, Level level,
                            Piece *into);

static Status add_nodes(const Folder *folder, uint32_t first, uint32_t end, Piece *into) {
    for (; first < end; first++)
        APPEND(folder->pool, into->pieces, into->count,
               (Piece){.first = first, .end = first + 1, .repeats = 1});
    return STATUS_OK;
}

static Status add_riders(const Folder *folder, const Element *element, Level level, Piece *into) {
    return level == BY_COLLECTIVE
               ? add_nodes(folder, element->riders, element->end, into)
               : fold_nodes(folder, element->riders, element->end, BY_COLLECTIVE, into);
}

// A block that is one repeat, like a repeat of one block, needs only one frame.
static Status add_frame(const Folder *folder, Piece frame, Piece *into) {
    const Piece *only = frame.count == 1 && frame.pieces->count ? frame.pieces : NULL;
    if (only && (only->repeats == 1 || frame.repeats == 1)) {
        frame.repeats *= only->repeats;
        frame.count = only->count;
        frame.pieces = only->pieces;
    }
    APPEND(folder->pool, into->pieces, into->count, frame);
    return STATUS_OK;
}

static Status add_element(const Folder *folder, const Element *element, Level level, Piece *into) {
    if (element->name) {
        Piece frame = {
            .first = element->first, .end = element->riders, .repeats = 1, .name = element->name};
        TRY(fold_nodes(folder, frame.first, frame.end, BY_COMPUTE, &frame));
        TRY(add_frame(folder, frame, into));
    } else {
        TRY(add_nodes(folder, element->first, element->riders, into));
    }
    return add_riders(folder, element, level, into);
}

static Status add_repeat(const Folder *folder, Element *start, Level level, Piece *into) {
    const size_t period = start->period, count = period * start->repeats;
    const Element *last = &start[count - 1];
    // Riders that follow only the last repetition are not part of the repeat.
    const bool all_have_riders = start[period - 1].riders < start[period - 1].end;
    Piece frame = {.first = start->first,
                   .end = all_have_riders ? last->end : last->riders,
                   .repeats = start->repeats,
                   .name = start->name,
                   .last_name = start[count - period].name};
    TRY(fold_elements(folder, start, period, level, &frame));
    TRY(add_frame(folder, frame, into));
    return all_have_riders ? STATUS_OK : add_riders(folder, last, level, into);
}

static Status fold_elements(const Folder *folder, Element *elements, size_t count, Level level,
                            Piece *into) {
    TRY(choose_repeats(folder->pool, elements, count));
    for (size_t i = 0, taken; i < count; i += taken) {
        taken = elements[i].period ? elements[i].period * elements[i].repeats : 1;
        TRY(elements[i].period ? add_repeat(folder, &elements[i], level, into)
                               : add_element(folder, &elements[i], level, into));
    }
    return STATUS_OK;
}

static Status fold_nodes(const Folder *folder, uint32_t first, uint32_t end, Level level,
                         Piece *into) {
    Element *elements = NULL;
    size_t count = 0;
    TRY(list_elements(folder, first, end, level, &elements, &count));
    return fold_elements(folder, elements, count, level, into);
}

Status fold_graph(Pool *pool, const Graph *graph, Piece *whole) {
    Folder folder = {.pool = pool, .graph = graph};
    NEW(pool, folder.likeness, graph->node_count);
    for (size_t i = 0; i < graph->node_count; i++)
        folder.likeness[i] = likeness_of(&graph->nodes[i]);
    *whole = (Piece){.end = (uint32_t)graph->node_count, .repeats = 1};
    return fold_nodes(&folder, 0, whole->end, BY_BLOCK, whole);
}
