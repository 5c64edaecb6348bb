#include "runtime/matmuls.h"

#include "base/digest_map.h"
#include "runtime/blocks.h"

typedef struct {
    Pool *pool;
    const Device *device;
    const Memory *memory;
    Matmuls *matmuls;
    DigestMap by_digest;
    LtChoice *choices;
    size_t choice_count;
} Chooser;

static Status choose(Chooser *chooser, ReadyMatmul *ready) {
    Matmuls *matmuls = chooser->matmuls;
    const Digest digest = product_digest(&ready->product);
    const size_t *known = digest_map_find(&chooser->by_digest, digest);
    if (known && *known < chooser->choice_count) {
        ready->choice = chooser->choices[*known];
        return STATUS_OK;
    }
    if (!matmuls->handle) {
        TRY(cublaslt_open(&matmuls->lt, chooser->device->driver_version));
        LtHandle handle;
        TRY(CUBLASLT(&matmuls->lt, cublasLtCreate, &handle));
        matmuls->handle = handle;
    }
    TRY_PREFIXED(multiply_choose(&matmuls->lt, matmuls->handle, &ready->product, &ready->choice),
                 "%s: ", matmul_show(chooser->pool, &ready->product.matmul));
    TRY(digest_map_put(&chooser->by_digest, digest, chooser->choice_count));
    APPEND(chooser->pool, chooser->choices, chooser->choice_count, ready->choice);
    return STATUS_OK;
}

// For each workspace, one more than a node that uses it, or 0.
typedef struct {
    uint32_t of[WORKSPACES_MAX];
} Users;

static void take_later(Users *users, const Users *others) {
    for (int w = 0; w < WORKSPACES_MAX; w++)
        if (others->of[w] > users->of[w]) users->of[w] = others->of[w];
}

// The first whose last user has finished, or else the one that has been in use longest.
static uint32_t pick_workspace(const Users *last, const Users *finished) {
    uint32_t oldest = 0;
    for (uint32_t w = 0; w < WORKSPACES_MAX; w++) {
        if (finished->of[w] == last->of[w]) return w;
        if (last->of[w] < last->of[oldest]) oldest = w;
    }
    return oldest;
}

// The users of one workspace always form a chain, so parallel branches never share one.
static Status share_workspaces(Pool *pool, const Graph *graph, const GraphMatmuls *matmuls,
                               size_t sizes[WORKSPACES_MAX]) {
    Users last = {{0}}, *finished; // the latest that each node is, or depends on
    NEW(pool, finished, graph->node_count);
    for (uint32_t i = 0, edge = 0; i < graph->node_count; i++) {
        for (; edge < graph->edge_count && graph->edges[edge].to == i; edge++)
            take_later(&finished[i], &finished[graph->edges[edge].from]);
        ReadyMatmul *ready = matmuls->by_node[i];
        if (!ready || !ready->choice.workspace_bytes) continue;
        const uint32_t w = ready->workspace = pick_workspace(&last, &finished[i]);
        if (finished[i].of[w] != last.of[w]) {
            ready->waits_for = last.of[w];
            take_later(&finished[i], &finished[last.of[w] - 1]);
        }
        finished[i].of[w] = last.of[w] = i + 1;
        if (ready->choice.workspace_bytes > sizes[w]) sizes[w] = ready->choice.workspace_bytes;
    }
    return STATUS_OK;
}

static Status prepare_graph(Pool *pool, Chooser *chooser, const Graph *graph, GraphMatmuls *made) {
    for (size_t i = 0; i < graph->node_count; i++) {
        if (!node_is_matmul(&graph->nodes[i])) continue;
        if (!made->by_node) NEW(pool, made->by_node, graph->node_count);
        NEW(pool, made->by_node[i], 1);
        Product *product = &made->by_node[i]->product;
        TRY(matmul_from_node(chooser->pool, &graph->nodes[i], &product->matmul));
        product_place(product, chooser->memory);
        TRY(choose(chooser, made->by_node[i]));
    }
    size_t sizes[WORKSPACES_MAX] = {0};
    if (made->by_node) TRY(share_workspaces(chooser->pool, graph, made, sizes));
    for (int w = 0; w < WORKSPACES_MAX && sizes[w]; w++)
        TRY(CUDA(&chooser->device->driver, cuMemAlloc, &made->workspaces[w], sizes[w]));
    return STATUS_OK;
}

Status matmuls_prepare(Pool *pool, const Device *device, const Plan *plan, const Memory *memory,
                       Matmuls *matmuls) {
    NEW(pool, matmuls->graphs, plan->graph_count);
    LOCAL_POOL(passing);
    Chooser chooser = {&passing, device, memory, matmuls, .by_digest.pool = &passing};
    for (size_t g = 0; g < plan->graph_count; g++)
        TRY_PREFIXED(prepare_graph(pool, &chooser, &plan->graphs[g], &matmuls->graphs[g]),
                     "graph '%s': ", plan->graphs[g].name);
    return STATUS_OK;
}

Status matmuls_run(const Matmuls *matmuls, const Plan *plan, const Graph *graph, size_t node,
                   CUstream stream) {
    const GraphMatmuls *own = &matmuls->graphs[graph - plan->graphs];
    const ReadyMatmul *ready = own->by_node[node];
    return multiply(&matmuls->lt, matmuls->handle, &ready->product, &ready->choice,
                    ready->choice.workspace_bytes ? own->workspaces[ready->workspace] : 0, stream);
}

Status matmuls_capture(Pool *pool, const Driver *driver, const Matmuls *matmuls, const Plan *plan,
                       const Graph *graph, size_t first, size_t node, CUstream stream,
                       CUgraphNode *exits) {
    const ReadyMatmul *ready = matmuls->graphs[graph - plan->graphs].by_node[node];
    CUgraphNode *before = NULL, *own_exit = &exits[node - first];
    size_t count = 0;
    for (size_t e = first_edge_to(graph, node); e < graph->edge_count && graph->edges[e].to == node;
         e++)
        if (graph->edges[e].from >= first)
            APPEND(pool, before, count, exits[graph->edges[e].from - first]);
    if (ready->waits_for > first) APPEND(pool, before, count, exits[ready->waits_for - 1 - first]);
    TRY(CUDA(driver, cuStreamUpdateCaptureDependencies, stream, before, NULL, count,
             CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    TRY(matmuls_run(matmuls, plan, graph, node, stream));
    CUstreamCaptureStatus state;
    CUgraph built;
    const CUgraphNode *tail;
    const CUgraphEdgeData *unused; // an edge from a tail is made plain, which implies any other
    TRY(CUDA(driver, cuStreamGetCaptureInfo, stream, &state, NULL, &built, &tail, &unused, &count));
    if (count != 1) return CUDA(driver, cuGraphAddEmptyNode, own_exit, built, tail, count);
    *own_exit = tail[0];
    return STATUS_OK;
}

void matmuls_free(const Device *device, const Plan *plan, Matmuls *matmuls) {
    for (size_t g = 0; matmuls->graphs && g < plan->graph_count; g++)
        for (int w = 0; w < WORKSPACES_MAX; w++)
            if (matmuls->graphs[g].workspaces[w])
                device->driver.cuMemFree(matmuls->graphs[g].workspaces[w]);
    if (matmuls->handle) matmuls->lt.cublasLtDestroy(matmuls->handle);
    *matmuls = (Matmuls){0};
}
