#include "tools/command/inspect/picture.h"

#include <stdlib.h>
#include <string.h>

#include "aot/compile/tool.h"
#include "bundle/collective.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/printable.h"
#include "tools/command/inspect/fold.h"
#include "tools/command/inspect/names.h"

// Graphviz limits the length of a label, and its time grows quickly with the number of boxes.
enum { ROWS_MAX = 40, PIECES_MAX = 10000, HEADING_MAX = 100 };

// SVG drops a space that starts a run of text, so spaces go before a change of font.
#define FAINT "<font point-size=\"9\" color=\"#555555\">"

typedef struct {
    Pool *pool;
    Text text;
    const Plan *plan;
    const Graph *graph;
    size_t *edges_to; // for each node, the index of the first edge that leads to it or beyond
    size_t names;     // how many boxes and frames have been numbered
    size_t pieces;
} Picture;

// How a piece was drawn. Graphviz joins only boxes, so an arrow to a frame aims at a box inside it.
typedef struct {
    size_t frame; // 0 for a box
    size_t top, bottom;
    size_t height; // in boxes
} Drawn;

// An edge between two pieces of one frame.
typedef struct {
    size_t from, to;
    bool is_early;
} Arrow;

// `text` is printable. Graphviz gives a backslash a meaning even here, and trips over a lone ].
static void add_escaped(Text *to, const char *text) {
    for (; *text; text++) {
        if (strchr("&<>\"]", *text))
            text_format(to, "&#%d;", *text);
        else
            text_write(to, *text == '\\' ? "\\\\" : text, *text == '\\' ? 2 : 1);
    }
}

static const char *colour_of(const Node *node) {
    if (node->kind == NODE_KERNEL) return "#dbe9f6";
    if (node->kind == NODE_CALL) return node_is_collective(node) ? "#fdd9b0" : "#dcefd5";
    return node->kind == NODE_EMPTY ? "white" : "#e9e2f2";
}

static void draw_row(Picture *picture, uint32_t index) {
    const Node *node = &picture->graph->nodes[index];
    const char *detail = node_detail(picture->pool, node);
    Text *text = &picture->text;
    text_format(text, "<tr><td bgcolor=\"%s\" align=\"left\" balign=\"left\">" FAINT "%u  </font>",
                colour_of(node), index);
    add_escaped(text, node_title(picture->pool, picture->plan, node));
    if (detail[0]) {
        text_add(text, "<br/>" FAINT);
        add_escaped(text, detail);
        text_add(text, "</font>");
    }
    text_add(text, "</td></tr>\n");
}

static Drawn draw_box(Picture *picture, uint32_t first, uint32_t end) {
    const size_t name = ++picture->names;
    text_format(&picture->text,
                "n%zu [label=<<table border=\"0\" cellborder=\"1\" cellspacing=\"0\" "
                "cellpadding=\"3\" color=\"#888888\">\n",
                name);
    for (; first < end; first++) draw_row(picture, first);
    text_add(&picture->text, "</table>>]\n");
    return (Drawn){.top = name, .bottom = name, .height = 1};
}

static int holds_node(const void *node, const void *piece) {
    const uint32_t index = *(const uint32_t *)node;
    return (index >= ((const Piece *)piece)->end) - (index < ((const Piece *)piece)->first);
}

static int nearest_first(const void *left, const void *right) {
    const Arrow *a = left, *b = right;
    if (a->to != b->to) return a->to < b->to ? -1 : 1;
    if (a->from != b->from) return a->from > b->from ? -1 : 1;
    return a->is_early - b->is_early;
}

// Keeps the arrows that others don't imply.
static Status reduce(Pool *pool, size_t piece_count, Arrow *arrows, size_t *count) {
    const size_t words = piece_count / 64 + 1, total = *count;
    uint64_t *before; // for each piece, the set of those that it follows
    NEW(pool, before, piece_count * words);
    if (total) qsort(arrows, total, sizeof *arrows, nearest_first);
    *count = 0;
    for (size_t i = 0; i < total; i++) {
        const Arrow arrow = arrows[i];
        uint64_t *set = before + arrow.to * words;
        if (set[arrow.from / 64] >> arrow.from % 64 & 1) continue;
        set[arrow.from / 64] |= UINT64_C(1) << arrow.from % 64;
        for (size_t word = 0; word < words; word++) set[word] |= before[arrow.from * words + word];
        arrows[(*count)++] = arrow;
    }
    return STATUS_OK;
}

static Status list_arrows(const Picture *picture, const Piece *frame, Arrow **arrows,
                          size_t *count) {
    for (size_t to = 0; to < frame->count; to++) {
        const Piece *piece = &frame->pieces[to];
        for (size_t i = picture->edges_to[piece->first]; i < picture->edges_to[piece->end]; i++) {
            const Edge *edge = &picture->graph->edges[i];
            const Piece *from = bsearch(&edge->from, frame->pieces, to, sizeof *from, holds_node);
            if (from)
                APPEND(picture->pool, *arrows, *count,
                       (Arrow){(size_t)(from - frame->pieces), to, edge->kind != EDGE_PLAIN});
        }
    }
    return reduce(picture->pool, frame->count, *arrows, count);
}

// Marks each node that shares a box with the one before it: no other arrow leaves the first, or
// enters the second.
static Status find_chains(Pool *pool, const Piece *frame, const Arrow *arrows, size_t count,
                          bool *is_chained) {
    size_t *entering, *leaving;
    NEW(pool, entering, frame->count);
    NEW(pool, leaving, frame->count);
    for (size_t i = 0; i < count; i++) entering[arrows[i].to]++, leaving[arrows[i].from]++;
    for (const Arrow *arrow = arrows; count--; arrow++)
        is_chained[arrow->to] = arrow->from + 1 == arrow->to && !arrow->is_early &&
                                leaving[arrow->from] == 1 && entering[arrow->to] == 1 &&
                                !frame->pieces[arrow->from].count &&
                                !frame->pieces[arrow->to].count;
    return STATUS_OK;
}

static void draw_arrow(Text *text, Drawn from, Drawn to, bool is_early) {
    text_format(text, "n%zu -> n%zu [style=%s", from.bottom, to.top, is_early ? "dashed" : "solid");
    if (from.frame) text_format(text, " ltail=cluster%zu", from.frame);
    if (to.frame) text_format(text, " lhead=cluster%zu", to.frame);
    // The arrow stops at the frame, so it needs room for the heading and margins too.
    if (from.frame || to.frame) text_add(text, " minlen=2");
    text_add(text, "]\n");
}

static Status draw_arrows(Picture *picture, const Arrow *arrows, size_t count, const Drawn *pieces,
                          size_t piece_count, Drawn *frame) {
    size_t *depths; // how many boxes lie above each piece
    NEW(picture->pool, depths, piece_count);
    for (const Arrow *arrow = arrows; count--; arrow++) {
        const Drawn from = pieces[arrow->from], to = pieces[arrow->to];
        const bool is_one_box = from.top == to.top;
        const size_t depth = depths[arrow->from] + (is_one_box ? 0 : from.height);
        if (depth > depths[arrow->to]) depths[arrow->to] = depth;
        if (!is_one_box) draw_arrow(&picture->text, from, to, arrow->is_early);
    }
    frame->top = pieces[0].top;
    for (size_t i = 0; i < piece_count; i++) {
        if (depths[i] + pieces[i].height < frame->height) continue;
        frame->height = depths[i] + pieces[i].height;
        frame->bottom = pieces[i].bottom;
    }
    return STATUS_OK;
}

static Status draw_frame(Picture *picture, const Piece *frame, Drawn *drawn);

static Status draw_contents(Picture *picture, const Piece *frame, Drawn *drawn) {
    Arrow *arrows = NULL;
    size_t count = 0;
    bool *is_chained;
    Drawn *pieces;
    picture->pieces += frame->count;
    if (picture->pieces > PIECES_MAX)
        return FAILURE(STATUS_INVALID,
                       "even folded, the picture would have more than %d nodes; choose a smaller "
                       "graph with --graph, or read them all in the text or the JSON",
                       PIECES_MAX);
    if (frame->count == 0) return STATUS_OK;
    NEW(picture->pool, is_chained, frame->count);
    NEW(picture->pool, pieces, frame->count);
    TRY(list_arrows(picture, frame, &arrows, &count));
    TRY(find_chains(picture->pool, frame, arrows, count, is_chained));
    for (size_t first = 0, end = 1; first < frame->count; first = end++) {
        while (end < frame->count && is_chained[end] && end - first < ROWS_MAX) end++;
        if (frame->pieces[first].count)
            TRY(draw_frame(picture, &frame->pieces[first], &pieces[first]));
        else
            pieces[first] =
                draw_box(picture, frame->pieces[first].first, frame->pieces[end - 1].end);
        for (size_t i = first + 1; i < end; i++) pieces[i] = pieces[first];
    }
    return draw_arrows(picture, arrows, count, pieces, frame->count, drawn);
}

static void add_name(Picture *picture, const char *name) {
    add_escaped(&picture->text, printable_within(picture->pool, name, HEADING_MAX));
}

static void add_heading(Picture *picture, const Piece *frame) {
    Text *text = &picture->text;
    size_t collectives = 0;
    for (uint32_t i = frame->first; i < frame->end; i++)
        collectives += node_is_collective(&picture->graph->nodes[i]);
    text_add(text, "<b>");
    if (frame->repeats > 1) text_format(text, "%u &#215;", frame->repeats);
    text_add(text, " ");
    if (frame->name) add_name(picture, frame->name);
    if (frame->name && frame->last_name && strcmp(frame->name, frame->last_name) != 0) {
        text_add(text, " to ");
        add_name(picture, frame->last_name);
    }
    text_add(text, "  </b>");
    if (frame->repeats == 1) return;
    text_format(text, FAINT "nodes %u to %u", frame->first, frame->end - 1);
    if (collectives) text_format(text, ", with %zu collective%s", collectives, plural(collectives));
    text_add(text, "</font>");
}

static Status draw_frame(Picture *picture, const Piece *frame, Drawn *drawn) {
    drawn->frame = ++picture->names;
    text_format(&picture->text, "subgraph cluster%zu {\nfontsize=12 fillcolor=\"%s\" label=<",
                drawn->frame, frame->repeats > 1 ? "#fffbe6" : "#f7f7f7");
    add_heading(picture, frame);
    text_add(&picture->text, ">\n");
    TRY(draw_contents(picture, frame, drawn));
    text_add(&picture->text, "}\n");
    return STATUS_OK;
}

static Status draw_graph(Picture *picture, const Graph *graph) {
    Piece whole;
    picture->graph = graph;
    TRY(fold_graph(picture->pool, graph, &whole));
    NEW(picture->pool, picture->edges_to, graph->node_count + 1);
    for (size_t node = 0, edge = 0; node <= graph->node_count; node++) {
        while (edge < graph->edge_count && graph->edges[edge].to < node) edge++;
        picture->edges_to[node] = edge;
    }
    text_format(&picture->text,
                "subgraph cluster%zu {\nfontsize=16 fillcolor=white label=<graph <b>",
                ++picture->names);
    add_name(picture, graph->name);
    text_format(&picture->text, "  </b>" FAINT "%zu node%s</font>>\n", graph->node_count,
                plural(graph->node_count));
    // Graphviz leaves out a frame with nothing in it.
    if (whole.count == 0) text_format(&picture->text, "n%zu [label=\" \"]\n", ++picture->names);
    TRY(draw_contents(picture, &whole, &(Drawn){0}));
    text_add(&picture->text, "}\n");
    return STATUS_OK;
}

Status picture_dot(Pool *pool, const Bundle *bundle, Bytes *dot) {
    const Identity *identity = &bundle->identity;
    Picture picture = {.pool = pool, .text = {.pool = pool}, .plan = &bundle->plan};
    text_add(
        &picture.text,
        "digraph bundle {\n"
        "graph [fontname=Helvetica compound=true newrank=true ranksep=0.25 nodesep=0.2 labelloc=t "
        "labeljust=l style=\"rounded,filled\" fillcolor=white pencolor=\"#999999\"]\n"
        "node [fontname=Helvetica fontsize=11 shape=plain]\n"
        "edge [color=\"#444444\" arrowsize=0.7]\n"
        "fontsize=18 label=<<b>");
    add_name(&picture, identity->name);
    text_format(&picture.text, "  </b>for %s<br align=\"left\"/>" FAINT "key %s",
                target_name(identity->target).text, digest_hex(bundle->key.digest).text);
    for (size_t i = 0, shown = 0; i < identity->field_count; i++) {
        if (field_is_read_digest(&identity->fields[i])) continue;
        text_add(&picture.text, shown++ % 5 ? "  " : "<br align=\"left\"/>");
        add_name(&picture, fields_show(pool, &identity->fields[i], 1));
    }
    text_add(&picture.text, "<br align=\"left\"/>A frame that repeats shows its first "
                            "repetition.<br align=\"left\"/></font>>\n");
    for (size_t i = 0; i < bundle->plan.graph_count; i++)
        TRY(draw_graph(&picture, &bundle->plan.graphs[i]));
    text_add(&picture.text, "}\n");
    return text_to_bytes(&picture.text, dot);
}

Status picture_svg(Pool *pool, Bytes dot, Bytes *svg) {
    ToolRun run;
    const Status status =
        tool_run(pool, (const char *[]){"dot", "-Tsvg", "-o" TOOL_OUTPUT, NULL}, dot, &run);
    if (status) {
        failure_prefix("--svg needs Graphviz: ");
        failure_append("; install the package graphviz, or use --dot and draw that elsewhere");
        return status;
    }
    if (!run.succeeded || run.output.size == 0)
        return FAILURE(STATUS_ENVIRONMENT, "Graphviz failed; --dot shows what it was given:\n%s",
                       run.log);
    *svg = run.output;
    return STATUS_OK;
}
