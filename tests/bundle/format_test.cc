// golden/plan.bin is a plan of format 1 that uses every part of it but stops. It must always open.
#include <functional>
#include <random>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "bundle/bundle.h"
#include "bundle/collective.h"
#include "bundle/describe.h"
#include "bundle/format.h"
#include "bundle/stops.h"
}

namespace {

constexpr const char *KEY_TEXT =
    "format 1\nname golden\nrevision 000102030405060708090a0b0c0d0e0f\ntarget sm_90\ndim batch 8\n";
constexpr uint64_t PAGE = ARENA_PAGE_BYTES;

enum Regions : uint32_t { MOVABLE, STATE, SCRATCH, CONSTANT, GLOBAL };

Address in_region(uint32_t region, uint64_t offset) { return {ADDRESS_REGION, region, offset}; }

} // namespace

class Format : public PoolTest {
protected:
    template <class T> void fill(T *&array, size_t &count, const std::vector<T> &items) {
        array = static_cast<T *>(pool_copy(&pool, items.data(), items.size() * sizeof(T)));
        count = items.size();
    }

    std::vector<Node> nodes() {
        std::vector<Node> made(6);
        made[0].kind = NODE_MEMSET;
        made[0].memset = {{ADDRESS_TENSOR, 1, 4}, 0xabcd, 2, 3, 2, 16};
        made[1].launch = {0, {8, 2, 1}, {64, 2, 1}, 1024, {zeros, 24}, nullptr, 0, nullptr, 0};
        fill(made[1].launch.relocations, made[1].launch.relocation_count,
             {{RELOCATE_POINTER, 0, 0, {ADDRESS_TENSOR, 1, 8}}});
        fill(made[1].launch.attributes, made[1].launch.attribute_count,
             {{LAUNCH_CLUSTER, {2, 1, 1}}, {LAUNCH_COOPERATIVE, {1, 0, 0}}});
        made[2].launch = {1,       {1, 1, 1}, {32, 1, 1}, 0, {zeros, mapped.argument_bytes},
                          nullptr, 0,         nullptr,    0};
        fill(made[2].launch.relocations, made[2].launch.relocation_count,
             {{RELOCATE_TENSOR_MAP, mapped.parameters[1].offset, 0, {}}});
        made[3].kind = NODE_COPY;
        made[3].copy = {
            {in_region(SCRATCH, 512), 64, 4}, {in_region(CONSTANT, 0), 32, 2}, 32, 2, 2};
        made[4].kind = NODE_CALL;
        made[4].call.function = "nccl.all_reduce";
        fill(made[4].call.arguments, made[4].call.argument_count,
             {{"buffer", "", {ADDRESS_TENSOR, 0, 0}}, {"communicator", "\"data\"", {}}});
        made[5].kind = NODE_EMPTY;
        return made;
    }

    Plan whole_plan() {
        Plan plan = {};
        plan.key_text = KEY_TEXT;
        plan.needs = {13000, 132};
        fill(plan.modules, plan.module_count,
             {{digest_of(bytes_of(image)), image.size(), bytes_of(image)}});
        fill(plan.kernels, plan.kernel_count,
             {{"first", "small", 0, 2048, 51, KERNEL_LARGE_CLUSTERS},
              {"second", "mapped", 0, 0, 0, 0}});
        fill(plan.regions, plan.region_count,
             {{REGION_MOVABLE, 0, "", 0, 256},
              {REGION_STATE, 0, "0f0e0d0c0b0a09080706050403020100", ARENA_STATE(1), PAGE},
              {REGION_SCRATCH, 0, "", ARENA_SCRATCH(1), 2 * PAGE},
              {REGION_CONSTANT, 0, "", ARENA_CONSTANTS + 5 * PAGE, PAGE},
              {REGION_GLOBAL, 0, "table", 0, 8}});
        fill(plan.tensors, plan.tensor_count,
             {{"model.w", ROLE_PARAMETER, TYPE_BF16, TENSOR_WRITTEN, 2, STATE, 512, nullptr, 0},
              {"x", ROLE_INPUT, TYPE_F32, 0, 16, MOVABLE, 0, nullptr, 0}});
        fill(plan.tensors[0].axes, plan.tensors[0].rank, {{16, 1}, {8, 16}});
        fill(plan.tensors[1].axes, plan.tensors[1].rank, {{64, 1}});
        fill(plan.constants, plan.constant_count,
             {{in_region(CONSTANT, 16), bytes_of_string("constant")},
              {in_region(GLOBAL, 4), bytes_of_string("four")}});
        fill(plan.tensor_maps, plan.tensor_map_count,
             {{{ADDRESS_TENSOR, 0, 0}, 9, 0, 3, 2, 1, nullptr, 0}});
        fill(plan.tensor_maps[0].axes, plan.tensor_maps[0].rank, {{16, 2, 8, 1}, {8, 32, 4, 1}});
        Graph graph = {};
        graph.name = "step";
        fill(graph.nodes, graph.node_count, nodes());
        fill(graph.edges, graph.edge_count,
             {{0, 1, EDGE_PLAIN},
              {1, 2, EDGE_PROGRAMMATIC},
              {2, 4, EDGE_PLAIN},
              {3, 4, EDGE_PLAIN},
              {4, 5, EDGE_PLAIN}});
        fill(graph.blocks, graph.block_count, {{"layer.0", 1, 2}, {"layer.1", 3, 2}});
        fill(graph.counters, graph.counter_count,
             {{in_region(SCRATCH, 0), in_region(SCRATCH, 8), 12}});
        fill(plan.graphs, plan.graph_count, {graph});
        fill(plan.notes, plan.note_count, {{"outputs", "[\"loss\"]"}});
        return plan;
    }

    // A pause, an assumption about `x`, which is made an output, and another pause.
    Plan plan_with_stops() {
        Plan plan = whole_plan();
        Graph &graph = plan.graphs[0];
        plan.tensors[1].role = ROLE_OUTPUT;
        graph.block_count = 0;
        fill(graph.stops, graph.stop_count,
             {{STOP_PAUSE, 0, "a coin", "", {}},
              {STOP_ASSUMPTION, 5, "model.py:3", "x", {zeros, 256}},
              {STOP_PAUSE, 6, "the optimizer", "", {}}});
        fill(graph.undos, graph.undo_count, {{in_region(STATE, 512), in_region(SCRATCH, 64), 256}});
        return plan;
    }

    void SetUp() override {
        ASSERT_OK(cubin_open(bytes_of(image), &cubin));
        ASSERT_OK(cubin_kernel(&pool, &cubin, "mapped", &mapped));
    }

    std::string encode(const Plan &plan) {
        Bytes bytes = {};
        EXPECT_OK(plan_encode(&pool, &plan, &bytes));
        return string_of(bytes);
    }

    // Each part is copied to memory of exactly its size, for ASan's sake.
    Status open(const std::string &plan, const std::string &module) {
        parts = {{plan.begin(), plan.end()}, {module.begin(), module.end()}};
        const Bytes bytes[] = {{parts[0].data(), parts[0].size()},
                               {parts[1].data(), parts[1].size()}};
        return bundle_open(&pool, digest_of(bytes_of_string(KEY_TEXT)), bytes, 2, &bundle);
    }

    const std::string image = read_file("tests/bundle/golden/module.cubin"),
                      golden = read_file("tests/bundle/golden/plan.bin");
    const uint8_t zeros[256] = {};
    std::vector<std::vector<uint8_t>> parts;
    Cubin cubin = {};
    CubinKernel mapped = {};
    Bundle bundle = {};
};

TEST_F(Format, TheGoldenPlanOpensAndLosesNothing) {
    ASSERT_TRUE(encode(whole_plan()) == golden) << "the encoding has changed";
    ASSERT_OK(open(golden, image));
    EXPECT_TRUE(encode(bundle.plan) == golden);
    EXPECT_STREQ(bundle.identity.name, "golden");
    EXPECT_STREQ(bundle.plan.graphs[0].nodes[4].call.arguments[1].value, "\"data\"");
    EXPECT_EQ(plan_memory(&bundle.plan), 4 * PAGE + 256);
}

TEST_F(Format, AnUnknownSectionIsSkippedOnlyIfItIsOptional) {
    std::string extended = golden + std::string("MORE\0\0\0\0\3\0\0\0abc", 15);
    extended[12]++;
    EXPECT_OK(open(extended, image));
    extended[golden.size() + 4] = 1;
    EXPECT_FAILURE(open(extended, image), STATUS_ENVIRONMENT,
                   "needs section MORE, which this megaaot doesn't know; upgrade");
    extended.replace(golden.size(), 4, "NEED");
    EXPECT_FAILURE(open(extended, image), STATUS_CORRUPT, "two NEED sections");
    extended = golden;
    extended[8] = 2;
    EXPECT_FAILURE(open(extended, image), STATUS_ENVIRONMENT,
                   "has format 2, and this megaaot reads format 1");
}

TEST_F(Format, EachRuleIsEnforced) {
#define RULE(edit, cause)                                                                          \
    {                                                                                              \
        [](Plan &plan, [[maybe_unused]] Graph &graph) { (void)plan, (edit); }, cause               \
    }
    const std::pair<std::function<void(Plan &, Graph &)>, const char *> rules[] = {
        RULE(plan.key_text = "format 1\n", "belongs to another key"),
        RULE(plan.modules[0].digest.bytes[0] ^= 1, "not the one that the plan names"),
        RULE(plan.module_count = 0, "the plan has 0 modules"),
        RULE(plan.kernels[0].module = 1, "kernel 0 is malformed"),
        RULE(plan.kernels[0].symbol = "smal", "did you mean 'small'?"),
        RULE(plan.kernels[0].shared_limit = 227 << 10, "more than the 232448"),
        RULE(plan.regions[MOVABLE].address = ARENA_FIRST, "is movable"),
        RULE(plan.regions[STATE].address += PAGE, "out of its place"),
        RULE(plan.regions[STATE].symbol = "", "out of its place"),
        RULE(plan.regions[SCRATCH].address = ARENA_SCRATCH(2), "out of its place"),
        RULE(plan.regions[CONSTANT].address = ARENA_STATE(3), "out of its place"),
        RULE(plan.regions[CONSTANT].address = ARENA_END, "out of its place"),
        RULE(plan.regions[CONSTANT].address = ARENA_SAVED(0), "out of its place"),
        RULE(plan.regions[CONSTANT].kind = REGION_SAVED, "out of its place"),
        RULE((plan.regions[CONSTANT] = {REGION_SAVED, 0, "", ARENA_SAVED(1) + PAGE, PAGE}),
             "out of its place"),
        RULE((plan.regions[CONSTANT] = {REGION_SAVED, 0, "", ARENA_END, PAGE}), "out of its place"),
        RULE((plan.regions[CONSTANT] = {REGION_SAVED, 0, "", ARENA_SAVED(1), PAGE}),
             "needs just the graphs"),
        RULE(plan.regions[GLOBAL].symbol = "", "names no variable"),
        RULE(plan.tensors[1].name = "a", "out of order"),
        RULE(plan.tensors[1].type = TYPE_COUNT, "is malformed"),
        RULE(plan.tensors[1].axes[0].size++, "reaches past"),
        RULE(plan.tensors[1].axes[0].stride = INT64_MAX, "reaches past"),
        RULE(plan.tensors[0].offset++, "misaligned"),
        RULE(plan.constants[0].address.index = SCRATCH, "not in the bundle's own memory"),
        RULE(plan.constants[1].address.offset++, "reaches past"),
        RULE(plan.tensor_maps[0].axes[1].stride *= 2, "reaches past"),
        RULE(plan.graph_count = 0, "has no graph"),
        RULE(graph.nodes[0].memset.element_size = 3, "node 0: its elements"),
        RULE(graph.nodes[0].memset.pitch = 1024, "node 0: an access"),
        RULE(graph.nodes[1].launch.kernel = 2, "names no kernel"),
        RULE(graph.nodes[1].launch.grid[1] = 65536, "the grid's y size is 65536"),
        RULE(graph.nodes[1].launch.block[2] = 2, "__launch_bounds__ allow 128"),
        RULE(graph.nodes[1].launch.shared = 4096, "more shared memory"),
        RULE(graph.nodes[1].launch.arguments.size = 20,
             "20 bytes of arguments, and its kernel takes 24"),
        RULE(graph.nodes[1].launch.relocations[0].at = 17, "relocation 0 is malformed"),
        RULE(graph.nodes[1].launch.relocations[0].address.index = 2, "names no tensor or region"),
        RULE(graph.nodes[1].launch.attributes[1].kind = LAUNCH_ATTRIBUTE_COUNT,
             "attribute 1 is unknown"),
        RULE(graph.nodes[2].launch.relocations[0].tensor_map = 1, "names no tensor map"),
        RULE(graph.nodes[3].copy.depth = 1 << 20, "node 3: an access"),
        RULE(graph.nodes[4].call.arguments[0].value = "1", "argument 0 is malformed"),
        RULE(graph.edges[0].from = 1, "edge 0 is malformed"),
        RULE(graph.edges[4].to = 6, "edge 4 is malformed"),
        RULE(graph.edges[3].from = 2, "edge 3 is out of order"),
        RULE(graph.edges[0].kind = EDGE_PROGRAMMATIC, "can only join two kernels"),
        RULE(graph.blocks[1].first = 2, "block 1 is malformed"),
        RULE(graph.counters[0].offset.offset = 2 * PAGE - 4, "reaches past"),
    };
    for (const auto &[edit, cause] : rules) {
        Plan plan = whole_plan();
        edit(plan, plan.graphs[0]);
        EXPECT_FAILURE(open(encode(plan), image), STATUS_CORRUPT, cause);
    }
}

TEST_F(Format, StopsAreARequiredSectionThatMayComeBeforeTheGraphs) {
    const std::string plan = encode(plan_with_stops());
    ASSERT_OK(open(plan, image));
    EXPECT_TRUE(encode(bundle.plan) == plan);
    const size_t at = plan.find("STOP");
    ASSERT_OK(open(plan.substr(0, 16) + plan.substr(at) + plan.substr(16, at - 16), image));
    EXPECT_TRUE(encode(bundle.plan) == plan);
    // This is what a loader that doesn't know the tag sees.
    EXPECT_FAILURE(open(std::string(plan).replace(at, 4, "STOQ"), image), STATUS_ENVIRONMENT,
                   "needs section STOQ");
}

TEST_F(Format, EachRuleForStopsIsEnforced) {
    const Collective sum = {COLLECTIVE_ALL_REDUCE,
                            WORLD,
                            in_region(STATE, 0),
                            in_region(STATE, 0),
                            4,
                            TYPE_F32,
                            0,
                            0,
                            0};
    const std::pair<std::function<void(Plan &, Graph &)>, const char *> rules[] = {
        RULE(graph.block_count = 1, "only a recorded graph can have stops"),
        RULE(graph.stops[0].kind = STOP_KIND_COUNT, "stop 0 is malformed"),
        RULE(graph.stops[0].output = "x", "stop 0 is malformed"),
        RULE(graph.stops[0].expected = graph.stops[1].expected, "stop 0 is malformed"),
        RULE(graph.stops[2].position = 7, "stop 2 is malformed"),
        RULE(graph.stops[2].position = 4, "stop 2 is malformed, or out of order"),
        RULE(graph.stops[0].position = 1, "model.py:3 follows the pause for a coin"),
        {[&](Plan &, Graph &graph) { ASSERT_OK(collective_to_node(&pool, &sum, &graph.nodes[4])); },
         "changes the state before the assumption at model.py:3"},
        RULE(graph.stops[1].output = "y", "'y', which is not an output"),
        RULE(graph.stops[1].output = "model.w", "'model.w', which is not an output"),
        RULE(graph.stops[1].expected.size--, "gives 255 bytes, and 'x' has 256"),
        RULE((plan.regions[MOVABLE].size = PAGE, plan.tensors[1].axes[0].stride = 2),
             "must have no gaps"),
        RULE((plan.regions[MOVABLE].size = PAGE, plan.tensors[1].axes[0].size = 16385),
             "from 1 to 65536 bytes"),
        RULE(graph.stop_count = 1, "it has an undo, and no assumption"),
        RULE(graph.undos[0].bytes = PAGE, "undo 0: an access"),
        RULE(graph.undos[0].copy.offset = 2 * PAGE, "undo 0: an access"),
        RULE(graph.undos[0].state.index = CONSTANT, "undo 0 is not from scratch to the state"),
        RULE(graph.undos[0].copy.index = STATE, "undo 0 is not from scratch to the state"),
    };
    for (const auto &[edit, cause] : rules) {
        Plan plan = plan_with_stops();
        edit(plan, plan.graphs[0]);
        EXPECT_FAILURE(open(encode(plan), image), STATUS_CORRUPT, cause);
    }
}

TEST_F(Format, AnAssumedElementIsShownAsItsType) {
    const uint8_t ones[] = {255, 255, 255, 255, 255, 255, 255, 255},
                  half[] = {0, 0, 0, 0, 0, 0, 0xe0, 0x3f}, single[] = {0, 0, 0xc0, 0x3f};
    const std::pair<Type, const uint8_t *> elements[] = {
        {TYPE_BOOL, zeros},     {TYPE_BOOL, ones},     {TYPE_I8, ones},    {TYPE_I64, ones},
        {TYPE_I16, single + 2}, {TYPE_U32, ones},      {TYPE_F32, single}, {TYPE_BF16, single + 2},
        {TYPE_F64, half},       {TYPE_F16, single + 2}};
    Text text = {&pool, nullptr, 0, 0, false};
    for (const auto &[type, element] : elements) {
        element_write(&text, type, element);
        text_add(&text, " ");
    }
    EXPECT_STREQ(text_string(&text), "false 255 -1 -1 16320 4294967295 1.5 1.5 0.5 0x3fc0 ");
}

TEST_F(Format, EveryTruncationIsRefused) {
    for (size_t size = 0; size < golden.size(); size++)
        ASSERT_EQ(open(golden.substr(0, size), image), STATUS_CORRUPT) << size;
}

// Checksums keep damage from getting this far. If some does, it must not be a crash.
TEST_F(Format, APlanWithAnyByteChangedIsRefusedOrSound) {
    for (const std::string &plan : {golden, encode(plan_with_stops())}) {
        size_t refused = 0;
        for (size_t at = 0; at < 3 * plan.size(); at++) {
            std::string damaged = plan;
            damaged[at / 3] = static_cast<char>(damaged[at / 3] ^ "\x01\x80\xff"[at % 3]);
            if (open(damaged, image)) {
                refused++;
            } else {
                Json json = {{&pool, nullptr, 0, 0, false}, 0, 0, false};
                plan_write_json(&json, &bundle.plan, bundle.details);
                ASSERT_OK(open(encode(bundle.plan), image)) << at;
            }
        }
        EXPECT_GT(refused, golden.size());
    }
}

TEST_F(Format, ACubinGivesItsParametersLimitsAndVariables) {
    CubinKernel small, large;
    ASSERT_OK(cubin_kernel(&pool, &cubin, "small", &small));
    ASSERT_OK(cubin_kernel(&pool, &cubin, "large", &large));
    EXPECT_EQ(cubin.target.sm, 90U);
    std::vector<uint32_t> layout;
    for (const CubinKernel &kernel : {small, large})
        for (size_t i = 0; i < kernel.parameter_count; i++)
            layout.insert(layout.end(), {kernel.parameters[i].offset, kernel.parameters[i].size});
    EXPECT_EQ(layout, (std::vector<uint32_t>{0, 8, 8, 1, 16, 8, 0, 8, 8, 5000}));
    EXPECT_EQ(small.static_shared, 400U);
    EXPECT_EQ(small.max_threads, 128U);
    const uint32_t odd[] = {3, 1, 1};
    EXPECT_FAILURE(kernel_check_grid(&large, odd), STATUS_INVALID, "need a multiple of 2");
    std::string variables;
    CubinVariable variable;
    for (size_t next = 0; cubin_next_variable(&cubin, &next, &variable);)
        variables += variable.symbol + (" " + std::to_string(variable.size)) +
                     (variable.initial ? " = " + std::to_string(variable.initial[4]) : "") + ";";
    EXPECT_EQ(variables, "counter 4;table 8 = 4;");
    EXPECT_TRUE(cubin.has_variables);
}

TEST_F(Format, ADamagedCubinIsRefusedOrGivesParametersThatFit) {
    std::mt19937 random(1);
    size_t refused = 0;
    for (int round = 0; round < 20000; round++) {
        std::vector<uint8_t> damaged(
            image.begin(),
            image.end() - static_cast<long>(round % 10 ? 0 : random() % image.size()));
        for (int i = 0; i < 8; i++)
            damaged[random() % damaged.size()] = static_cast<uint8_t>(random());
        Cubin read;
        CubinKernel kernel = {};
        Pool scratch = {};
        const bool failed = cubin_open({damaged.data(), damaged.size()}, &read) ||
                            cubin_kernel(&scratch, &read, "small", &kernel);
        refused += failed;
        for (size_t i = 0; !failed && i < kernel.parameter_count; i++)
            EXPECT_LE(kernel.parameters[i].offset + kernel.parameters[i].size,
                      kernel.argument_bytes);
        pool_free(&scratch);
    }
    EXPECT_GT(refused, 2000U);
}
