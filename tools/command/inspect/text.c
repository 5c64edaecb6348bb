#include "tools/command/inspect/text.h"

#include <string.h>

#include "bundle/stops.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/printable.h"
#include "tools/command/inspect/names.h"

// Memory is for tensors of one of the roles, or for constants.
enum { USE_CONSTANT = ROLE_COUNT, USE_COUNT, NAME_COLUMN_MAX = 64 };

static const char *use_name(size_t use) {
    return use == USE_CONSTANT ? "constant" : role_names[use];
}

// Counts by region, so that tensors which share memory count once, and the sum is plan_memory's.
static Status count_memory(Pool *pool, const Plan *plan, uint64_t bytes[USE_COUNT]) {
    const Tensor **holders;
    NEW(pool, holders, plan->region_count);
    for (size_t i = 0; i < plan->tensor_count; i++)
        holders[plan->tensors[i].region] = &plan->tensors[i];
    for (size_t i = 0; i < plan->region_count; i++) {
        const Region *region = &plan->regions[i];
        size_t use = ROLE_SCRATCH;
        if (region->kind == REGION_MOVABLE && holders[i]) use = holders[i]->role;
        if (region->kind == REGION_STATE) use = ROLE_STATE;
        if (region->kind == REGION_CONSTANT) use = USE_CONSTANT;
        if (region->kind != REGION_GLOBAL) bytes[use] += region->size;
    }
    return STATUS_OK;
}

Status memory_write_json(Json *json, const Plan *plan) {
    uint64_t bytes[USE_COUNT] = {0};
    TRY(count_memory(json->text.pool, plan, bytes));
    json_begin_object(json, "memory");
    for (size_t use = 0; use < USE_COUNT; use++) json_count(json, use_name(use), bytes[use]);
    json_end_object(json);
    return STATUS_OK;
}

static void print_heading(const char *heading) {
    printf("\n");
    print_styled(stdout, STYLE_BOLD, heading);
}

static void widen(int *width, const char *text) {
    const int length = (int)strnlen(text, NAME_COLUMN_MAX);
    if (length > *width) *width = length;
}

static Status print_memory(Pool *pool, const Plan *plan) {
    uint64_t bytes[USE_COUNT] = {0}, unpacked = 0;
    TRY(count_memory(pool, plan, bytes));
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->tensors[i].role == ROLE_SCRATCH) unpacked += tensor_bytes(&plan->tensors[i]);
    print_heading("memory");
    printf(": %s on the GPU\n", show_size(plan_memory(plan)).text);
    for (size_t use = 0; use < USE_COUNT; use++) {
        if (bytes[use] == 0) continue;
        printf("  %-10s %10s", use_name(use), show_size(bytes[use]).text);
        if (use == ROLE_SCRATCH && unpacked > bytes[use])
            printf("  packed from %s", show_size(unpacked).text);
        printf("\n");
    }
    return STATUS_OK;
}

static void print_tensors(Pool *pool, const Plan *plan) {
    int names = 0, shapes = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        widen(&names, printable(pool, plan->tensors[i].name));
        widen(&shapes, tensor_show(pool, &plan->tensors[i]));
    }
    print_heading("tensors");
    printf(": %zu\n", plan->tensor_count);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        printf("  %-*s  %-9s  %-*s %10s\n", names, printable(pool, tensor->name),
               role_names[tensor->role], shapes, tensor_show(pool, tensor),
               show_size(tensor_bytes(tensor)).text);
    }
}

static void print_kernels(Pool *pool, const Bundle *bundle) {
    const Plan *plan = &bundle->plan;
    int names = 0;
    for (size_t i = 0; i < plan->kernel_count; i++)
        widen(&names, kernel_title(pool, &plan->kernels[i]));
    print_heading("kernels");
    printf(": %zu, in %zu module%s\n", plan->kernel_count, plan->module_count,
           plural(plan->module_count));
    for (size_t i = 0; i < plan->kernel_count; i++) {
        const Kernel *kernel = &plan->kernels[i];
        printf("  %-*s  %3u registers  %9s shared", names, kernel_title(pool, kernel),
               bundle->details[i].registers,
               show_size(bundle->details[i].static_shared + kernel->shared_limit).text);
        if (!kernel_is_unnamed(kernel)) printf("  %s", symbol_title(pool, kernel->symbol));
        printf("\n");
    }
}

// Prints the stops that come after this many nodes, from the one at `next` on.
static void print_stops(const Plan *plan, const Graph *graph, size_t position, size_t *next) {
    LOCAL_POOL(pool);
    for (; *next < graph->stop_count && graph->stops[*next].position == position; ++*next) {
        const Stop *stop = &graph->stops[*next];
        if (stop->kind == STOP_PAUSE)
            printf("       pauses for %s\n", printable(&pool, stop->what));
        else
            printf("       assumes that %s, at %s\n",
                   printable(&pool, assumption_show(&pool, plan, stop)),
                   printable(&pool, stop->what));
    }
}

static void print_graph(const Plan *plan, const Graph *graph) {
    LOCAL_POOL(pool);
    print_heading("graph ");
    print_styled(stdout, STYLE_BOLD, printable(&pool, graph->name));
    printf(": %zu node%s, %zu edge%s\n", graph->node_count, plural(graph->node_count),
           graph->edge_count, plural(graph->edge_count));
    size_t next_stop = 0;
    for (size_t i = 0, edge = 0, next = 0; i < graph->node_count; i++) {
        print_stops(plan, graph, i, &next_stop);
        const char *detail = node_detail(&pool, &graph->nodes[i]);
        if (next < graph->block_count && graph->blocks[next].first == i) {
            const Block *block = &graph->blocks[next++];
            printf("  %s, to node %u:\n", printable(&pool, block->name),
                   block->first + block->count - 1);
        }
        printf("  %3zu  %s%s%s", i, node_title(&pool, plan, &graph->nodes[i]),
               detail[0] ? "  " : "", detail);
        for (const char *before = "  after ";
             edge < graph->edge_count && graph->edges[edge].to == i; edge++, before = ",")
            printf("%s%u%s", before, graph->edges[edge].from,
                   graph->edges[edge].kind == EDGE_PLAIN ? "" : " (early)");
        printf("\n");
        pool_free(&pool);
    }
    print_stops(plan, graph, graph->node_count, &next_stop);
    if (graph->undo_count)
        printf("  a miss puts back %s of the state\n", show_size(undo_bytes(graph)).text);
}

static Status print_reads(Pool *pool, Reads reads) {
    if (!reads.list) return STATUS_OK;
    char *rest = pool_string(pool, reads.values);
    NEED(rest);
    print_heading("reads");
    printf(": what a list of %s pointed at\n", show_size(strlen(reads.list)).text);
    while (rest && *rest) printf("  %s\n", printable(pool, strsep(&rest, "\n")));
    return STATUS_OK;
}

Status bundle_print(Pool *pool, const Found *found) {
    const Bundle *bundle = &found->bundle;
    const Plan *plan = &bundle->plan;
    print_styled(stdout, STYLE_BOLD, "key");
    printf(" %s\n", digest_hex(bundle->key.digest).text);
    for (const char *line = bundle->key.text; *line; line += strcspn(line, "\n") + 1)
        printf("  %.*s\n", (int)strcspn(line, "\n"), line);
    print_heading("content");
    printf(" %s\n  %s, stored as %s in %s\n", digest_hex(bundle->content).text,
           show_size(entry_bytes(&found->hit.entry)).text,
           show_size(entry_stored_bytes(&found->hit.entry)).text, printable(pool, found->hit.path));
    printf("  needs a driver for CUDA %u.%u", plan->needs.driver / 1000,
           plan->needs.driver % 1000 / 10);
    if (plan->needs.sm_count) printf(", and a GPU with %u multiprocessors", plan->needs.sm_count);
    printf("\n");
    TRY(print_memory(pool, plan));
    print_kernels(pool, bundle);
    print_tensors(pool, plan);
    for (size_t i = 0; i < plan->graph_count; i++) print_graph(plan, &plan->graphs[i]);
    return print_reads(pool, reads_of(&bundle->identity, plan));
}
