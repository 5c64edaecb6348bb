// megaaot inspect
#include <stdio.h>
#include <string.h>

#include "bundle/collective.h"
#include "bundle/describe.h"
#include "bundle/matmul.h"
#include "tools/command/inspect_schedule.h"
#include "tools/command/output.h"
#include "tools/command/selection.h"

typedef struct {
    const Invocation *call;
    Cache *cache;
    Json json;
    size_t shown;
} Inspection;

static void write_json(Json *json, const Found *found, const Item *report) {
    const Bundle *bundle = &found->bundle;
    json_begin_object(json, NULL);
    json_string(json, "name", bundle->identity.name);
    json_string(json, "revision", digest_hex(bundle->identity.revision).text);
    identity_write_json(json, bundle->key.digest, &bundle->identity);
    json_string(json, "digest", digest_hex(bundle->content).text);
    json_count(json, "bytes", entry_bytes(&found->hit.entry));
    json_count(json, "stored_bytes", entry_stored_bytes(&found->hit.entry));
    plan_write_json(json, &bundle->plan, bundle->details);
    if (report) schedule_report_write_json(json, report);
    json_end_object(json);
}

static void print_launch(const Launch *launch) {
    const uint32_t *cluster = launch_attribute(launch, LAUNCH_CLUSTER);
    printf("  grid %u,%u,%u  block %u,%u,%u", launch->grid[0], launch->grid[1], launch->grid[2],
           launch->block[0], launch->block[1], launch->block[2]);
    if (launch->shared) printf("  shared %u", launch->shared);
    if (cluster) printf("  cluster %u,%u,%u", cluster[0], cluster[1], cluster[2]);
    if (launch_attribute(launch, LAUNCH_COOPERATIVE)) printf("  cooperative");
}

static void print_node(Pool *pool, const Plan *plan, const Node *node) {
    Collective collective;
    Matmul matmul;
    printf("%s", node_label(pool, plan, node));
    if (node->kind == NODE_KERNEL) print_launch(&node->launch);
    if (node_is_collective(node) && collective_from_node(pool, node, &collective) == STATUS_OK)
        printf("  %s",
               collective_show(pool, &collective) + strlen(collective_names[collective.kind]) + 1);
    if (node_is_matmul(node) && matmul_from_node(pool, node, &matmul) == STATUS_OK)
        printf("  %s", matmul_show(pool, &matmul));
}

static void print_graph(Pool *pool, const Plan *plan, const Graph *graph) {
    printf("\ngraph %s: %zu node%s, %zu edge%s\n", graph->name, graph->node_count,
           plural(graph->node_count), graph->edge_count, plural(graph->edge_count));
    for (size_t i = 0, edge = 0, next = 0; i < graph->node_count; i++) {
        if (next < graph->block_count && graph->blocks[next].first == i) {
            const Block *block = &graph->blocks[next++];
            printf("  %s, to node %u:\n", block->name, block->first + block->count - 1);
        }
        printf("  %3zu  ", i);
        print_node(pool, plan, &graph->nodes[i]);
        for (const char *before = "  after ";
             edge < graph->edge_count && graph->edges[edge].to == i; edge++, before = ",")
            printf("%s%u%s", before, graph->edges[edge].from,
                   graph->edges[edge].kind == EDGE_PLAIN ? "" : " (early)");
        printf("\n");
    }
}

static void print_bundle(Pool *pool, const Found *found) {
    const Bundle *bundle = &found->bundle;
    const Plan *plan = &bundle->plan;
    printf("key %s\n", digest_hex(bundle->key.digest).text);
    for (const char *line = bundle->key.text; *line; line += strcspn(line, "\n") + 1)
        printf("  %.*s\n", (int)strcspn(line, "\n"), line);
    printf("\ncontent %s: %s, stored as %s in %s\n", digest_hex(bundle->content).text,
           show_size(entry_bytes(&found->hit.entry)).text,
           show_size(entry_stored_bytes(&found->hit.entry)).text, found->hit.path);
    printf("needs %s of GPU memory and a driver for CUDA %u.%u\n\ntensors\n",
           show_size(plan_memory(plan)).text, plan->needs.driver / 1000,
           plan->needs.driver % 1000 / 10);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const Tensor *tensor = &plan->tensors[i];
        printf("  %-20s %-10s %-24s %10s\n", tensor->name, role_names[tensor->role],
               tensor_show(pool, tensor), show_size(tensor_bytes(tensor)).text);
    }
    printf("\nkernels, in %zu module%s\n", plan->module_count, plural(plan->module_count));
    for (size_t i = 0; i < plan->kernel_count; i++)
        printf("  %-20s %3u registers  %8s shared  %s\n", plan->kernels[i].name,
               bundle->details[i].registers,
               show_size(bundle->details[i].static_shared + plan->kernels[i].shared_limit).text,
               plan->kernels[i].symbol);
    for (size_t i = 0; i < plan->graph_count; i++) print_graph(pool, plan, &plan->graphs[i]);
}

static Status inspect_one(void *context, Pool *pool, const Wanted *wanted) {
    Inspection *inspection = context;
    Found found;
    const Item *report;
    TRY(lookup(inspection->cache, pool, wanted, &found));
    TRY(schedule_report_read(pool, &found.bundle.plan, &report));
    if (inspection->call->json) {
        write_json(&inspection->json, &found, report);
    } else {
        if (inspection->shown++) printf("\n");
        print_bundle(pool, &found);
        schedule_report_print(report);
    }
    return STATUS_OK;
}

static Status run(Invocation *call) {
    Inspection inspection = {.call = call, .json = {.text = {.pool = call->pool}}};
    TRY(open_cache(call, &inspection.cache));
    json_begin_object(&inspection.json, NULL);
    json_begin_array(&inspection.json, "bundles");
    TRY(select_bundles(call, call->operands[0], inspect_one, &inspection));
    json_end_array(&inspection.json);
    json_end_object(&inspection.json);
    return call->json ? print_json(&inspection.json) : STATUS_OK;
}

const Command inspect_command = {
    .name = "inspect",
    .operands = "LOCK|KEY",
    .summary = "Show a bundle's key text, tensors, kernels, graphs and schedule",
    .details =
        "It shows all of a lock file's bundles unless options choose some, and needs no GPU.",
    .least_operands = 1,
    .most_operands = 1,
    .options = (const Option[]){SET_OPTION, ARCH_OPTION, {0}},
    .run = run,
};
