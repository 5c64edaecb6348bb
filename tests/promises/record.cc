// record CUBIN LOCK NAME [LIST] <SYMBOLS: makes a recording on the fake driver, through the public
// API, unless it is stored already. Then it loads that.
//
// The graph NAME returns the weights and makes its input the new ones. Then it launches
// the kernels of the standard input in a chain, each with a pointer to a constant. The output
// tensor is called NAME too.
//
// LIST is a read list: names of environment variables. The reader prints each list that it gets.
// The variable BATCH sets that dim, and with ONLY_LOAD nothing is recorded.
//
// With the variable STOPS, the graph ends with an assumption, and unless that variable is "no
// pause", with a pause: see add_stops.
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "megaaot_aot.h"
#include "tests/fake/driver.h"

namespace {

constexpr int64_t SHAPE[] = {4};
constexpr size_t BYTES = 16;

struct Step {
    megaaot_tensor w, x, out, seen;
};

void require(int status) {
    if (status) throw std::runtime_error(std::to_string(status) + ": " + megaaot_last_error());
}

CUdeviceptr at(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

uint8_t *bytes_of(const megaaot_tensor &tensor) {
    return fake_driver().bytes_at(at(tensor.data), BYTES);
}

int make_inputs(const megaaot_call *call, void *user) {
    std::memset(bytes_of(static_cast<Step *>(user)->x), call->round + 1, BYTES);
    return 0;
}

int run_plain(const megaaot_call *, void *user) {
    const auto *step = static_cast<Step *>(user);
    if (step->seen.data) std::memcpy(bytes_of(step->seen), bytes_of(step->x), BYTES);
    std::memcpy(bytes_of(step->out), bytes_of(step->w), BYTES);
    std::memcpy(bytes_of(step->w), bytes_of(step->x), BYTES);
    return 0;
}

int read_variables(const char *list, megaaot_request *candidate, void *) {
    std::cout << list << "\n";
    std::istringstream names(list);
    for (std::string name; names >> name;)
        if (const char *value = std::getenv(name.c_str()))
            megaaot_request_string(candidate, ("read:" + name).c_str(), value);
    return 0;
}

void add_copy(CUgraph graph, const megaaot_tensor &to, const megaaot_tensor &from) {
    CUDA_MEMCPY3D copy = {};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = at(from.data);
    copy.dstDevice = at(to.data);
    copy.WidthInBytes = BYTES;
    copy.Height = copy.Depth = 1;
    CUgraphNode node;
    require(cuGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy, nullptr));
}

// The first has a cluster, and the second may start early.
void add_kernels(CUgraph graph, CUmodule module, void **arguments) {
    CUgraphNode node;
    for (std::string symbol; std::cin >> symbol;) {
        CUDA_KERNEL_NODE_PARAMS kernel = {nullptr, 6,   1,         1,       64,      1,
                                          1,       128, arguments, nullptr, nullptr, nullptr};
        require(cuModuleGetFunction(&kernel.func, module, symbol.c_str()));
        require(cuGraphAddKernelNode(&node, graph, nullptr, 0, &kernel));
        if (node->index == 2)
            node->attributes[CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION].clusterDim = {2, 1, 1};
        if (node->index == 3) node->attributes[CU_LAUNCH_ATTRIBUTE_PRIORITY].priority = -1;
    }
    for (size_t to = 1; to < graph->nodes.size(); to++) graph->edges.push_back({to - 1, to, {}});
    graph->edges.at(2).data.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    graph->edges.at(2).data.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
}

// The graph copies its input to the output "seen", and assumes that to be 1, 2, 3, 4. If it isn't,
// the weights are put back from the first output.
void add_stops(megaaot_recording *recording, Step &step, CUgraph graph, bool pauses) {
    const float expected[] = {1, 2, 3, 4};
    CUstream_st stream = {graph, {}};
    require(megaaot_record_tensor(recording, &step.seen, sizeof step.seen));
    add_copy(graph, step.seen, step.x);
    graph->edges.push_back({graph->nodes.size() - 2, graph->nodes.size() - 1, {}});
    require(megaaot_mark_assumption(recording, "seen", expected, BYTES, "model.py:7", &stream));
    if (pauses) require(megaaot_mark_pause(recording, "the optimizer", &stream));
}

void record(megaaot_recording *recording, Step &step, CUmodule module, const char *name) {
    require(megaaot_record_tensor(recording, &step.x, sizeof step.x));
    require(megaaot_record_tensor(recording, &step.out, sizeof step.out));
    void *constant = megaaot_constant_alloc(BYTES, 0, nullptr);
    auto *counter = static_cast<char *>(megaaot_scratch_alloc(16, 0, nullptr));
    require(cuMemcpyHtoD(at(constant), "a constant", sizeof "a constant"));
    CUgraph_st graph;
    void *arguments[] = {static_cast<void *>(&constant)};
    add_copy(&graph, step.out, step.w);
    add_copy(&graph, step.w, step.x);
    add_kernels(&graph, module, arguments);
    megaaot_record_constant(recording, constant, sizeof "a constant");
    const char *stops = std::getenv("STOPS");
    if (stops) add_stops(recording, step, &graph, std::strcmp(stops, "no pause") != 0);
    megaaot_record_graph(recording, name, &graph);
    if (stops) megaaot_record_undo(recording, step.w.data, step.out.data, BYTES);
    megaaot_record_random(recording, counter, counter + 8, 12);
    megaaot_record_note(recording, "about", "a note");
    require(megaaot_record_finish(recording, make_inputs, run_plain, &step));
    megaaot_alloc_free(constant, BYTES, 0, nullptr);
}

void run(const char *cubin_path, const char *lock, const char *name, const char *list) {
    std::ifstream file(cubin_path);
    const std::string cubin(std::istreambuf_iterator<char>(file), {});
    Step step = {{"w", "parameter", "f32", 1, SHAPE, nullptr, nullptr, 0},
                 {"x", "input", "f32", 1, SHAPE, nullptr, nullptr, 0},
                 {name, "output", "f32", 1, SHAPE, nullptr, nullptr, 0},
                 {"seen", "output", "f32", 1, SHAPE, nullptr, nullptr, 0}};
    CUcontext context;
    CUmodule module;
    megaaot_arena *arena;
    megaaot_request *request;
    megaaot_recording *recording = nullptr;
    megaaot_bundle *bundle;
    require(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    require(megaaot_watch_modules());
    require(cuModuleLoadData(&module, cubin.data()));
    require(megaaot_arena_create(1, &step.w, 1, sizeof step.w, &arena));
    require(megaaot_request_from_arena("recorded", cubin.data(), cubin.size(), arena, &request));
    const char *batch = std::getenv("BATCH");
    megaaot_request_dim(request, "batch", batch ? std::stoi(batch) : 4);
    if (list) megaaot_request_reader(request, read_variables, nullptr);
    if (!std::getenv("ONLY_LOAD")) require(megaaot_record_begin(request, arena, &recording));
    if (recording && list) require(megaaot_record_reads(recording, list));
    if (recording) record(recording, step, module, name);
    require(megaaot_record_free(recording));
    require(megaaot_load(request, &bundle));
    require(megaaot_write_lock(bundle, lock));
    megaaot_unload(bundle);
    megaaot_request_free(request);
    megaaot_arena_free(arena);
    megaaot_stop_watching();
}

} // namespace

int main(int count, char **words) try {
    if (count != 4 && count != 5)
        throw std::runtime_error("usage: record CUBIN LOCK NAME [LIST] <SYMBOLS");
    run(words[1], words[2], words[3], words[4]);
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
