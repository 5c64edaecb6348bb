// Groups of ranks and the later kinds of collective, on the fake NCCL and on the real one.
// tests/gpu/ranks_test.py runs these on a GPU.
#include <dlfcn.h>

#include <cstring>
#include <filesystem>
#include <numeric>

#include "tests/ranks/mesh_fixture.h"

extern "C" {
#include "runtime/nccl.h"
}

class AnyGroups : public MeshTest {
protected:
    MeshPlan everything(int rows, int columns) {
        MeshPlan plan(&pool, rows, columns, 1);
        for (int action = 0; action < MeshPlan::ACTION_COUNT; action++)
            for (int ranks = 0; ranks < MeshPlan::RANKS_COUNT; ranks++)
                plan.add(static_cast<MeshPlan::Action>(action),
                         static_cast<MeshPlan::Ranks>(ranks));
        return plan;
    }

    // Stores and asks for a graph of these, over one tensor "x".
    void ask_for(const std::vector<Collective> &collectives, uint64_t count, Recipe recipe = {},
                 bool is_chain = true) {
        recipe.edit = [&](Plan &plan) {
            std::vector<Node> nodes(collectives.size());
            for (size_t i = 0; i < nodes.size(); i++) nodes[i] = node_of(collectives[i]);
            plan.tensor_count = plan.region_count = 0;
            add_tensor(plan, "x", count);
            plan.tensors->role = ROLE_PARAMETER;
            plan.graphs = in_pool<Graph>({chain("step", nodes)});
            if (!is_chain) plan.graphs->edge_count = 0;
            plan.graph_count = 1;
        };
        store(recipe);
        ask(recipe);
    }

    // A real GPU does so anyway.
    static void run_kernels_side_by_side() {
        if (void *found = dlsym(RTLD_DEFAULT, "fake_give_places"))
            reinterpret_cast<void (*)(size_t)>(found)(2);
    }

    static Address x_at(uint64_t element) { return {ADDRESS_TENSOR, 0, 4 * element}; }
};

TEST_F(AnyGroups, EveryCollectiveOnEveryGroupOfAMesh) {
    run(4, [this] {
        join();
        check(everything(2, 2));
        const double start = clock_now();
        give_back();
        EXPECT_LT(clock_now() - start, 8);
    });
}

TEST_F(AnyGroups, WithNoGraphAndWithGroupsOfOneRank) {
    run(2, [this] {
        join();
        check(everything(1, 2), "off");
        check(everything(1, 2));
    });
}

// The second column comes late, so the sums over rows can't end. The first column's own sum follows
// them in the plan, and must end all the same.
TEST_F(AnyGroups, AGroupGoesOnWhileAnotherWaits) {
    run(4, [this] {
        run_kernels_side_by_side();
        Collective row = {COLLECTIVE_ALL_REDUCE, WORLD, x_at(0), x_at(0), 1, TYPE_F32, 0, 0, 2},
                   column = row;
        row.group = {"row", 4, 1, {{2, 1}}};
        column.group = {"column", 4, 1, {{2, 2}}};
        column.from = column.to = x_at(4);
        join();
        ask_for({row, column}, 8, {}, false);
        ASSERT_OK(load());
        put("x", std::vector<float>(8, 1));
        const megaaot_tensor *x;
        ASSERT_OK(megaaot_find_tensor(bundle, "x", &x));
        const double deadline = clock_now() + 10;
        const auto has_looked = [this](int peer) {
            return std::filesystem::exists(path("looked" + std::to_string(peer)));
        };
        while (rank % 2 && !(has_looked(0) && has_looked(2)) && clock_now() < deadline + 1)
            clock_sleep(0.01);
        ASSERT_OK(launch());
        if (rank % 2 == 0 && device.driver_version >= 12090) {
            float seen[8] = {};
            for (; seen[4] != 2 && clock_now() < deadline; clock_sleep(0.01))
                device.driver.cuMemcpyDtoH(seen, reinterpret_cast<CUdeviceptr>(x->data),
                                           sizeof seen);
            EXPECT_EQ(std::pair(seen[0], seen[4]), std::pair(1.0F, 2.0F));
        }
        write("looked" + std::to_string(rank), "");
        EXPECT_EQ(get("x"), (std::vector<float>{2, 1, 1, 1, 2, 1, 1, 1}));
    });
}

TEST_F(AnyGroups, EveryTypeIsReducedAsItself) {
    struct Case {
        uint32_t type, reduction;
        uint64_t first, second, result; // the bits on each rank, and after it
        double factor;
    };
    std::vector<Case> cases = {
        {TYPE_BOOL, REDUCE_SUM, 1, 1, 1},
        {TYPE_BOOL, REDUCE_PRODUCT, 1, 0, 0},
        {TYPE_I8, REDUCE_MIN, 0xff, 1, 0xff},
        {TYPE_U8, REDUCE_MIN, 0xff, 1, 1},
        {TYPE_I32, REDUCE_MAX, 0xffffffff, 1, 1},
        {TYPE_U32, REDUCE_MAX, 0xffffffff, 1, 0xffffffff},
        {TYPE_I64, REDUCE_MIN, UINT64_MAX, 1, UINT64_MAX},
        {TYPE_U64, REDUCE_PRODUCT, 1ULL << 32, 3, 3ULL << 32},
        // 1 and 2 make 3, or 1.5.
        {TYPE_F16, REDUCE_SUM, 0x3c00, 0x4000, 0x4200},
        {TYPE_BF16, REDUCE_AVERAGE, 0x3f80, 0x4000, 0x3fc0},
        {TYPE_F64, REDUCE_SUM, 0x3ffULL << 52, 0x400ULL << 52, 0x4008ULL << 48},
        // 1 and 0 make the factor, as the type rounds it.
        {TYPE_F16, REDUCE_PREMULTIPLIED_SUM, 0x3c00, 0, 0x2e66, 0.1},
        {TYPE_F16, REDUCE_PREMULTIPLIED_SUM, 0x3c00, 0, 0xc000, -1.9999},
        {TYPE_F16, REDUCE_PREMULTIPLIED_SUM, 0x3c00, 0, 0x00a8, 1e-5},
        {TYPE_BF16, REDUCE_PREMULTIPLIED_SUM, 0x3f80, 0, 0x3dcd, 0.1},
        {TYPE_F32, REDUCE_PREMULTIPLIED_SUM, 0x3f800000, 0, 0x3dcccccd, 0.1},
        {TYPE_F64, REDUCE_PREMULTIPLIED_SUM, 0x3ffULL << 52, 0, 0x3fb999999999999a, 0.1},
    };
    run(2, [&] {
        Nccl nccl;
        int version = 0;
        ASSERT_OK(nccl_open(&nccl, false));
        nccl.ncclGetVersion(&version);
        if (version >= 22400 && device.sm >= 90)
            cases.insert(cases.end(), {{TYPE_F8E4M3, REDUCE_SUM, 0x38, 0x40, 0x44},
                                       {TYPE_F8E5M2, REDUCE_SUM, 0x3c, 0x40, 0x42}});
        std::vector<Collective> collectives;
        std::vector<float> words(4 * cases.size());
        for (size_t i = 0; i < cases.size(); i++) {
            const Case &one = cases[i];
            collectives.push_back({COLLECTIVE_ALL_REDUCE, WORLD, x_at(4 * i), x_at(4 * i), 1,
                                   one.type, one.reduction});
            collectives.back().factor.value = one.factor;
            std::memcpy(&words[4 * i], rank ? &one.second : &one.first, 8);
        }
        join();
        ask_for(collectives, words.size());
        ASSERT_OK(load());
        put("x", words);
        ASSERT_OK(launch());
        words = get("x");
        for (size_t i = 0; i < cases.size(); i++) {
            uint64_t bits;
            std::memcpy(&bits, &words[4 * i], 8);
            EXPECT_EQ(bits, cases[i].result) << "case " << i;
        }
    });
}

// Each rank has a bundle of its own, with a parameter of its own size.
TEST_F(AnyGroups, UnequalPiecesMustPairUp) {
    run(3, [this] {
        const auto ask_with = [this](std::vector<std::vector<uint64_t>> counts, uint64_t too_many) {
            std::vector<uint64_t> receives(3);
            for (int peer = 0; peer < 3; peer++) receives[peer] = counts[peer][rank];
            receives[0] += too_many;
            const uint64_t sent = std::reduce(counts[rank].begin(), counts[rank].end()),
                           received = std::reduce(receives.begin(), receives.end());
            Collective
                all = {COLLECTIVE_ALL_TO_ALL, WORLD, x_at(0), x_at(sent), 0, TYPE_F32, 0, 0, 3},
                pair = {COLLECTIVE_SEND_RECEIVE, WORLD, {}, {}, 0, TYPE_F32, 0, 0, 3};
            ASSERT_OK(collective_split(&pool, &all, counts[rank].data(), sent, receives.data(),
                                       received));
            // Rank 2 gives its first element to rank 0, and rank 1 has no part in that.
            Message first = {rank == 2, false, static_cast<uint32_t>(2 - rank),
                             x_at(rank ? 0 : sent + received), 4};
            pair.messages = &first;
            pair.message_count = rank != 1;
            Recipe own = {++plans};
            own.more_fields = {{FIELD_DIM, "world_rank", value_int(rank)}};
            ask_for({pair, all}, sent + received + 1, own);
        };
        const std::vector<std::vector<uint64_t>> counts = {{1, 2, 0}, {3, 0, 1}, {1, 1, 2}};
        join();
        ask_with(counts, rank == 1);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "messages don't pair up in collective 1 of step");
        ask_with(counts, 0);
        ASSERT_OK(load());
        std::vector<float> values = get("x");
        std::iota(values.begin(), values.end(), 100 * rank);
        put("x", values);
        ASSERT_OK(launch());
        const std::vector<float> wanted[] = {{0, 1, 2, 0, 100, 101, 102, 200, 200},
                                             {100, 101, 102, 103, 1, 2, 201, 107},
                                             {200, 201, 202, 203, 103, 202, 203, 207}};
        EXPECT_EQ(get("x"), wanted[rank]);
    });
}

// A step as under FSDP and tensor parallelism, on a mesh of 2 x 2. It gathers the weights of its
// column in place, as rank 0 would, and sums them over its row. Beside that, it scatters the mean
// input of its column to be the new weights.
class Sharded : public AnyGroups {
protected:
    static constexpr int64_t TWO[] = {2}, FOUR[] = {4};
    static constexpr int SIZES[] = {2}, ACROSS[] = {1}, DOWN[] = {2};

    void copy(void *to, const void *from) const {
        EXPECT_EQ(device.driver.cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                                              reinterpret_cast<CUdeviceptr>(from), 8, stream),
                  0);
    }

    int step(bool sums) const {
        const megaaot_group row = {"tensor", 4, 1, SIZES, ACROSS},
                            column = {"data", 4, 1, SIZES, DOWN};
        megaaot_collective gather = {"all_gather", "f32", whole, 16,     nullptr,
                                     "w",          whole, 8,     &column},
                           sum = {"sum", "f32", out.data, 16, nullptr, "out", whole, 16, &row},
                           mean = {"reduce_scatter", "f32", piece,  8, nullptr, "x",
                                   x.data,           16,    &column};
        mean.reduction = "average";
        copy(whole, w.data);
        int status = megaaot_mark_collective(recording, &gather, sizeof gather, stream);
        status |= megaaot_mark_ready(recording, &mean, sizeof mean, stream);
        if (sums) status |= megaaot_mark_collective(recording, &sum, sizeof sum, stream);
        status |= megaaot_mark_join(recording, stream);
        copy(w.data, piece);
        return status;
    }

    megaaot_status record() {
        const Driver &driver = device.driver;
        CUgraph graph;
        if (const megaaot_status status = megaaot_record_begin(request, arena, &recording))
            return status;
        // In this process, the scratch then grows by a second piece in the midst of `whole`.
        x.data = out.data = nullptr;
        megaaot_record_tensor(recording, &x, sizeof x);
        megaaot_record_tensor(recording, &out, sizeof out);
        piece = megaaot_scratch_alloc((2 << 20) - 1024, 0, nullptr);
        whole = static_cast<char *>(megaaot_scratch_alloc(8, 0, nullptr)) - 8;
        EXPECT_EQ(driver.cuGraphCreate(&graph, 0), 0);
        EXPECT_EQ(driver.cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0,
                                                     CU_STREAM_CAPTURE_MODE_GLOBAL),
                  0);
        EXPECT_OK(step(true));
        EXPECT_EQ(driver.cuStreamEndCapture(stream, &graph), 0);
        megaaot_record_graph(recording, "step", graph);
        if (is_for_any_rank) megaaot_record_for_any_rank(recording);
        driver.cuGraphDestroy(graph);
        const auto make_inputs = [](const megaaot_call *call, void *user) -> int {
            const auto *self = static_cast<Sharded *>(user);
            const float values[] = {static_cast<float>(call->round), 5, 6, 7};
            return self->device.driver.cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(self->x.data),
                                                    values, 16);
        };
        const auto run_plain = [](const megaaot_call *, void *user) {
            const auto *self = static_cast<Sharded *>(user);
            return self->step(self->plain_step_sums);
        };
        return megaaot_record_finish(recording, make_inputs, run_plain, this);
    }

    // With no peer and no NCCL.
    void record_alone() {
        megaaot_communicator *played;
        ASSERT_OK(megaaot_communicator_stand_in(3, 4, &played));
        megaaot_request_communicator(request, nullptr, played);
        megaaot_communicator_free(played);
        EXPECT_FAILURE(record(), MEGAAOT_INVALID, "set the dim world_rank");
        EXPECT_OK(megaaot_record_free(recording));
        is_for_any_rank = true;
        plain_step_sums = false;
        EXPECT_FAILURE(record(), MEGAAOT_INVALID, "'out'");
        EXPECT_OK(megaaot_record_free(recording));
        plain_step_sums = true;
        EXPECT_OK(record());
        EXPECT_OK(megaaot_record_free(recording));
        ASSERT_OK(load());
        put("w", {1, 2});
        put("x", {3, 4, 5, 6});
        ASSERT_OK(launch());
        EXPECT_EQ(get("out"), (std::vector<float>{1, 2, 1, 2}));
        EXPECT_EQ(get("w"), (std::vector<float>{3, 4}));
    }

    megaaot_tensor w = {"w", "parameter", "f32", 1, TWO}, x = {"x", "input", "f32", 1, FOUR},
                   out = {"out", "output", "f32", 1, FOUR};
    void *whole = nullptr, *piece = nullptr;
    bool plain_step_sums = true, is_for_any_rank = false;
    megaaot_arena *arena = nullptr;
    megaaot_recording *recording = nullptr;
};

TEST_F(Sharded, OneRecordingWithNoPeersServesEveryRank) {
    run(4, [this] {
        if (is_fake()) dlopen("tests/fake/libcupti.so.13", RTLD_NOW);
        ASSERT_OK(megaaot_watch_modules());
        ASSERT_OK(megaaot_arena_create(0, &w, 1, sizeof w, &arena));
        megaaot_request_from_arena("sharded", "source", 6, arena, &request);
        if (rank == 3) record_alone();
        line_up();
        join();
        megaaot_request_communicator(request, nullptr, world);
        ASSERT_OK(load());
        const auto own = static_cast<float>(rank);
        put("w", {own, 10 * own});
        put("x", {own, own + 10, own + 20, own + 30});
        ASSERT_OK(launch());
        EXPECT_EQ(get("out"), (std::vector<float>{1, 10, 5, 50}));
        const float first = (rank < 2 ? 1.0F : 21.0F) + static_cast<float>(rank % 2);
        EXPECT_EQ(get("w"), (std::vector<float>{first, first + 10}));
        give_back();
        megaaot_arena_free(arena);
        megaaot_stop_watching();
    });
}
