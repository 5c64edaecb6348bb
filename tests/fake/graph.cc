// The fake driver's graphs.
#include <cstring>
#include <queue>

#include "tests/fake/driver.h"

namespace {

CUgraphNode add_node(CUgraph graph, CUgraphNodeType type) {
    CUgraphNode node = &graph->nodes.emplace_back();
    node->type = type;
    node->index = graph->nodes.size() - 1;
    return node;
}

void run_memset(const CUDA_MEMSET_NODE_PARAMS &fill) {
    for (size_t row = 0; row < fill.height; row++) {
        uint8_t *to =
            fake_driver().bytes_at(fill.dst + row * fill.pitch, fill.width * fill.elementSize);
        if (to && !fill.value) std::memset(to, 0, fill.width * fill.elementSize);
        for (size_t i = 0; to && fill.value && i < fill.width; i++)
            std::memcpy(to + i * fill.elementSize, &fill.value, fill.elementSize);
    }
}

void run_copy(const CUDA_MEMCPY3D &copy) {
    for (size_t layer = 0; layer < copy.Depth; layer++) {
        for (size_t row = 0; row < copy.Height; row++) {
            uint8_t *to = fake_driver().bytes_at(
                copy.dstDevice + (layer * copy.dstHeight + row) * copy.dstPitch, copy.WidthInBytes);
            const uint8_t *from = fake_driver().bytes_at(
                copy.srcDevice + (layer * copy.srcHeight + row) * copy.srcPitch, copy.WidthInBytes);
            if (to && from) std::memmove(to, from, copy.WidthInBytes);
        }
    }
}

std::vector<const CUgraphNode_st *> running_order(const CUgraph_st &graph) {
    std::vector<const CUgraphNode_st *> nodes, order;
    std::vector<size_t> waits(graph.nodes.size());
    std::multimap<size_t, size_t> followers;
    const auto runs_later = [](size_t a, size_t b) {
        return fake_driver().runs_backwards ? a < b : a > b;
    };
    std::priority_queue<size_t, std::vector<size_t>, decltype(runs_later)> ready(runs_later);
    for (const FakeEdge &edge : graph.edges) {
        waits[edge.to]++;
        followers.emplace(edge.from, edge.to);
    }
    for (const CUgraphNode_st &node : graph.nodes) {
        nodes.push_back(&node);
        if (!waits[node.index]) ready.push(node.index);
    }
    while (!ready.empty()) {
        order.push_back(nodes[ready.top()]);
        ready.pop();
        for (auto [at, end] = followers.equal_range(order.back()->index); at != end; ++at)
            if (--waits[at->second] == 0) ready.push(at->second);
    }
    fake_driver().misuses += order.size() != nodes.size();
    return order;
}

} // namespace

bool fake_run(const CUgraphNode_st &node) {
    if (fake_driver().watch) fake_driver().watch(node);
    if (node.type == CU_GRAPH_NODE_TYPE_MEMSET) run_memset(node.fill);
    if (node.type == CU_GRAPH_NODE_TYPE_MEMCPY) run_copy(node.copy);
    if (node.type == CU_GRAPH_NODE_TYPE_KERNEL && fake_driver().run_kernel)
        fake_driver().run_kernel(node);
    if (node.type == CU_GRAPH_NODE_TYPE_KERNEL) fake_run_confirmation(node);
    return !node.work || node.work();
}

void fake_take_kernel(const CUDA_KERNEL_NODE_PARAMS &parameters, CUgraphNode node) {
    node->type = CU_GRAPH_NODE_TYPE_KERNEL;
    node->kernel = parameters;
    node->symbol = parameters.func->symbol;
    const uint8_t *block = nullptr;
    size_t size = 0;
    for (void **extra = parameters.extra; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) block = static_cast<uint8_t *>(extra[1]);
        if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t *>(extra[1]);
    }
    if (block) node->arguments.assign(block, block + size);
    const auto sizes = fake_driver().parameter_sizes.find(node->symbol);
    if (!parameters.kernelParams || sizes == fake_driver().parameter_sizes.end()) return;
    for (size_t i = 0; i < sizes->second.size(); i++) {
        const auto *given = static_cast<const uint8_t *>(parameters.kernelParams[i]);
        node->arguments.insert(node->arguments.end(), given, given + sizes->second[i]);
    }
}

CUresult cuGraphCreate(CUgraph *graph, unsigned) {
    FAKE_CALL();
    *graph = &fake_driver().graphs.emplace_back();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    return fake_destroy(__func__, fake_driver().graphs, graph);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *, size_t,
                              const CUDA_KERNEL_NODE_PARAMS *parameters) {
    FAKE_CALL();
    *node = add_node(graph, CU_GRAPH_NODE_TYPE_KERNEL);
    fake_take_kernel(*parameters, *node);
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUlaunchAttributeID id,
                                       const CUlaunchAttributeValue *value) {
    FAKE_CALL();
    // As the real one does, it refuses to make a launch cooperative whose arguments are one block.
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && node->kernel.extra)
        return CUDA_ERROR_INVALID_VALUE;
    node->attributes[id] = *value;
    return CUDA_SUCCESS;
}

// The map is its arguments as 64-bit words: the address, the enumerations and the rank a byte each,
// and then for each axis its size, and its stride, box and step in 32, 16 and 16 bits.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *boxes, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    FAKE_CALL();
    fake_driver().misuses += reinterpret_cast<uintptr_t>(map) % 64 != 0;
    *map = {{reinterpret_cast<cuuint64_t>(address)}};
    for (cuuint64_t byte :
         std::vector<cuuint64_t>{type, interleave, swizzle, promotion, fill, rank})
        map->opaque[1] = map->opaque[1] << 8 | byte;
    // On Blackwell, the bit that a small tensor's map must not have.
    if (fake_driver().sm >= 100) map->opaque[1] |= 1 << 21;
    for (cuuint32_t a = 0; a < rank; a++) {
        map->opaque[2 + 2 * a] = sizes[a];
        map->opaque[3 + 2 * a] = (a ? strides[a - 1] : 0) << 32 | boxes[a] << 16 | steps[a];
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *, size_t,
                              const CUDA_MEMSET_NODE_PARAMS *parameters, CUcontext) {
    FAKE_CALL();
    *node = add_node(graph, CU_GRAPH_NODE_TYPE_MEMSET);
    (*node)->fill = *parameters;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *, size_t,
                              const CUDA_MEMCPY3D *parameters, CUcontext) {
    FAKE_CALL();
    *node = add_node(graph, CU_GRAPH_NODE_TYPE_MEMCPY);
    (*node)->copy = *parameters;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *from,
                             size_t count) {
    FAKE_CALL();
    *node = add_node(graph, CU_GRAPH_NODE_TYPE_EMPTY);
    for (size_t i = 0; i < count; i++) graph->edges.push_back({from[i]->index, (*node)->index, {}});
    return CUDA_SUCCESS;
}

// It has the fault of drivers 580 to 610: every edge of a call gets the first one's data.
CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                const CUgraphEdgeData *data, size_t count) {
    FAKE_CALL();
    for (size_t i = 0; i < count; i++)
        graph->edges.push_back({from[i]->index, to[i]->index, data ? data[0] : CUgraphEdgeData{}});
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode *followers,
                                      CUgraphEdgeData *data, size_t *count) {
    FAKE_CALL();
    *count = 0;
    for (CUgraph_st &graph : fake_driver().graphs) {
        const auto at = [&graph](size_t index) {
            return &*std::next(graph.nodes.begin(), static_cast<long>(index));
        };
        if (node->index >= graph.nodes.size() || at(node->index) != node) continue;
        for (const FakeEdge &edge : graph.edges) {
            if (edge.from != node->index) continue;
            if (followers) followers[*count] = at(edge.to);
            if (data) data[*count] = edge.data;
            ++*count;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
    FAKE_CALL();
    *executable = &fake_driver().executables.emplace_back(CUgraphExec_st{*graph, flags});
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return fake_destroy(__func__, fake_driver().executables, executable);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    FAKE_CALL();
    FakeDriver &fake = fake_driver();
    CUcontext context = nullptr;
    if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context) return CUDA_ERROR_INVALID_CONTEXT;
    fake.launches.push_back({executable, stream, context});
    if (fake.places) {
        fake_enqueue(stream, fake_side_by_side(executable->graph));
        return CUDA_SUCCESS;
    }
    for (const CUgraphNode_st *node : running_order(executable->graph))
        fake_enqueue(stream, [node] { return fake_run(*node); });
    return CUDA_SUCCESS;
}
