#include "bundle/describe.h"

#include "bundle/collective.h"
#include "bundle/matmul.h"
#include "bundle/stops.h"

static const char *const node_kinds[NODE_KIND_COUNT] = {"kernel", "memset", "copy", "call",
                                                        "empty"};
static const char *const edge_kinds[EDGE_KIND_COUNT] = {"plain", "programmatic",
                                                        "programmatic_start", "launch_order"};

static bool as_collective(Pool *pool, const Node *node, Collective *collective) {
    return node_is_collective(node) && collective_from_node(pool, node, collective) == STATUS_OK;
}

const char *node_label(Pool *pool, const Plan *plan, const Node *node) {
    if (node->kind == NODE_KERNEL) return plan->kernels[node->launch.kernel].name;
    const char *kind = node->kind == NODE_CALL ? node->call.function : node_kinds[node->kind];
    const char *label = NULL;
    Address to = {ADDRESS_NULL, 0, 0};
    Collective collective;
    Matmul matmul;
    if (as_collective(pool, node, &collective)) {
        kind = collective_names[collective.kind];
        to = collective.to;
        // A manifest's buckets are its first regions.
        if (to.kind == ADDRESS_REGION && to.index < plan->region_count &&
            plan->regions[to.index].kind == REGION_MOVABLE)
            label = pool_format(pool, "%s bucket %u", kind, to.index);
    }
    if (node_is_matmul(node) && matmul_from_node(pool, node, &matmul) == STATUS_OK)
        to = matmul.operands[MATMUL_RESULT].address;
    if (node->kind == NODE_MEMSET) to = node->memset.to;
    if (node->kind == NODE_COPY) to = node->copy.to.address;
    if (to.kind == ADDRESS_TENSOR)
        label = pool_format(pool, "%s %s", kind, plan->tensors[to.index].name);
    return label ? label : kind;
}

const uint32_t *launch_attribute(const Launch *launch, LaunchAttributeKind kind) {
    for (size_t i = 0; i < launch->attribute_count; i++)
        if (launch->attributes[i].kind == kind && launch->attributes[i].values[0])
            return launch->attributes[i].values;
    return NULL;
}

static void write_triple(Json *json, const char *name, const uint32_t values[3]) {
    json_begin_array(json, name);
    for (int i = 0; i < 3; i++) json_count(json, NULL, values[i]);
    json_end_array(json);
}

static void write_tensor(Json *json, const Tensor *tensor) {
    json_begin_object(json, NULL);
    json_string(json, "name", tensor->name);
    json_string(json, "role", role_names[tensor->role]);
    json_string(json, "type", type_names[tensor->type]);
    json_begin_array(json, "shape");
    for (size_t i = 0; i < tensor->rank; i++) json_count(json, NULL, tensor->axes[i].size);
    json_end_array(json);
    json_count(json, "bytes", tensor_bytes(tensor));
    json_end_object(json);
}

static void write_kernel(Json *json, const Kernel *kernel, const CubinKernel *details) {
    json_begin_object(json, NULL);
    json_string(json, "name", kernel->name);
    json_string(json, "symbol", kernel->symbol);
    json_count(json, "module", kernel->module);
    if (details) {
        json_count(json, "registers", details->registers);
        json_count(json, "static_shared", details->static_shared);
    }
    json_end_object(json);
}

static void write_group(Json *json, const RankGroup *group) {
    json_begin_object(json, "group");
    json_string(json, "name", group->name);
    json_count(json, "mesh_ranks", group->mesh_ranks);
    json_begin_array(json, "axes");
    for (uint32_t i = 0; i < group->axis_count; i++) {
        json_begin_object(json, NULL);
        json_count(json, "size", group->axes[i].size);
        json_count(json, "stride", group->axes[i].stride);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
}

static void write_messages(Json *json, const Collective *collective) {
    json_begin_array(json, "messages");
    for (size_t i = 0; i < collective->message_count; i++) {
        const Message *message = &collective->messages[i];
        json_begin_object(json, NULL);
        json_string(json, "kind", message->is_send ? "send" : "receive");
        json_count(json, message->is_shift ? "shift" : "peer", message->peer);
        json_count(json, "bytes", message->bytes);
        json_end_object(json);
    }
    json_end_array(json);
}

static void write_collective(Json *json, const Collective *collective) {
    json_begin_object(json, "collective");
    json_string(json, "kind", collective_names[collective->kind]);
    json_string(json, "communicator", collective->communicator);
    json_string(json, "type", type_names[collective->type]);
    json_count(json, "count", collective->count);
    if (collective_reduces(collective->kind))
        json_string(json, "reduction", reduction_names[collective->reduction]);
    if (collective->kind == COLLECTIVE_BROADCAST) json_count(json, "root", collective->root);
    json_count(json, "ranks", collective->ranks);
    if (collective->group.name) write_group(json, &collective->group);
    if (collective_has_factor(collective) && !collective->factor.is_on_device)
        json_value(json, "factor", value_float(collective->factor.value));
    if (collective->kind == COLLECTIVE_SEND_RECEIVE) write_messages(json, collective);
    json_end_object(json);
}

static void write_node(Json *json, const Plan *plan, const Node *node) {
    json_begin_object(json, NULL);
    json_string(json, "kind", node_kinds[node->kind]);
    json_string(json, "label", node_label(json->text.pool, plan, node));
    if (node->kind == NODE_KERNEL) {
        write_triple(json, "grid", node->launch.grid);
        write_triple(json, "block", node->launch.block);
        json_count(json, "shared", node->launch.shared);
        const uint32_t *cluster = launch_attribute(&node->launch, LAUNCH_CLUSTER);
        if (cluster) write_triple(json, "cluster", cluster);
        if (launch_attribute(&node->launch, LAUNCH_COOPERATIVE))
            json_value(json, "cooperative", value_bool(true));
        const uint32_t *priority = launch_attribute(&node->launch, LAUNCH_PRIORITY);
        if (priority) json_value(json, "priority", value_int((int32_t)*priority));
    }
    Collective collective;
    if (as_collective(json->text.pool, node, &collective)) write_collective(json, &collective);
    json_end_object(json);
}

static void write_stop(Json *json, const Plan *plan, const Stop *stop) {
    json_begin_object(json, NULL);
    json_string(json, "kind", stop_kind_names[stop->kind]);
    json_count(json, "position", stop->position);
    json_string(json, "what", stop->what);
    if (stop->kind == STOP_ASSUMPTION) {
        Text hex = {.pool = json->text.pool};
        for (size_t i = 0; i < stop->expected.size; i++)
            text_format(&hex, "%02x", stop->expected.data[i]);
        json->text.failed |= hex.failed;
        json_string(json, "output", stop->output);
        json_string(json, "expected", text_string(&hex));
        json_string(json, "label", assumption_show(json->text.pool, plan, stop));
    }
    json_end_object(json);
}

static void write_graph(Json *json, const Plan *plan, const Graph *graph) {
    json_begin_object(json, NULL);
    json_string(json, "name", graph->name);
    json_begin_array(json, "nodes");
    for (size_t i = 0; i < graph->node_count; i++) write_node(json, plan, &graph->nodes[i]);
    json_end_array(json);
    json_begin_array(json, "edges");
    for (size_t i = 0; i < graph->edge_count; i++) {
        json_begin_object(json, NULL);
        json_count(json, "from", graph->edges[i].from);
        json_count(json, "to", graph->edges[i].to);
        json_string(json, "kind", edge_kinds[graph->edges[i].kind]);
        json_end_object(json);
    }
    json_end_array(json);
    json_begin_array(json, "blocks");
    for (size_t i = 0; i < graph->block_count; i++) {
        json_begin_object(json, NULL);
        json_string(json, "name", graph->blocks[i].name);
        json_count(json, "first", graph->blocks[i].first);
        json_count(json, "count", graph->blocks[i].count);
        json_end_object(json);
    }
    json_end_array(json);
    json_begin_array(json, "stops");
    for (size_t i = 0; i < graph->stop_count; i++) write_stop(json, plan, &graph->stops[i]);
    json_end_array(json);
    json_count(json, "undo_bytes", undo_bytes(graph));
    json_end_object(json);
}

void plan_write_json(Json *json, const Plan *plan, const CubinKernel *details) {
    json_string(json, "key_text", plan->key_text);
    json_count(json, "memory_bytes", plan_memory(plan));
    json_count(json, "oldest_driver", plan->needs.driver);
    json_begin_array(json, "modules");
    for (size_t i = 0; i < plan->module_count; i++) {
        json_begin_object(json, NULL);
        json_string(json, "digest", digest_hex(plan->modules[i].digest).text);
        json_count(json, "bytes", plan->modules[i].size);
        json_end_object(json);
    }
    json_end_array(json);
    json_begin_array(json, "kernels");
    for (size_t i = 0; i < plan->kernel_count; i++)
        write_kernel(json, &plan->kernels[i], details ? &details[i] : NULL);
    json_end_array(json);
    json_begin_array(json, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++) write_tensor(json, &plan->tensors[i]);
    json_end_array(json);
    json_begin_array(json, "graphs");
    for (size_t i = 0; i < plan->graph_count; i++) write_graph(json, plan, &plan->graphs[i]);
    json_end_array(json);
}
