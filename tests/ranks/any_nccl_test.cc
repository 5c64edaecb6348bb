// What must hold on the fake NCCL and on the real one. tests/gpu/ranks_test.py runs these on a GPU.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <utility>

#include "tests/ranks/fixture.h"

extern "C" {
#include "runtime/nccl.h"
}

class AnyNccl : public RanksTest {
protected:
    static constexpr uint64_t PIECE = 5000;

    // Every kind in one graph, each reading what another has written where it can.
    Recipe every_kind() {
        Recipe recipe;
        recipe.edit = [this](Plan &plan) {
            const uint32_t ranks = size;
            const uint64_t all = PIECE * ranks;
            plan.tensor_count = plan.region_count = 0;
            const Address gathered = add_tensor(plan, "gathered", all),
                          largest = add_tensor(plan, "largest", all),
                          last = add_tensor(plan, "last", all),
                          mean = add_tensor(plan, "mean", all),
                          piece = add_tensor(plan, "piece", PIECE),
                          work = add_tensor(plan, "work", all), x = add_tensor(plan, "x", all);
            plan.graphs =
                in_pool<Graph>({chain("step", {copy_node(work, x, all),
                                               node_of({COLLECTIVE_ALL_REDUCE, WORLD, work, work,
                                                        all, TYPE_F32, REDUCE_AVERAGE, 0, 0}),
                                               copy_node(mean, work, all),
                                               node_of({COLLECTIVE_REDUCE_SCATTER, WORLD, x, piece,
                                                        PIECE, TYPE_F32, REDUCE_SUM, 0, ranks}),
                                               node_of({COLLECTIVE_ALL_GATHER, WORLD, piece,
                                                        gathered, PIECE, TYPE_F32, 0, 0, ranks}),
                                               node_of({COLLECTIVE_BROADCAST, WORLD, x, last, all,
                                                        TYPE_F32, 0, ranks - 1, 0}),
                                               node_of({COLLECTIVE_ALL_REDUCE, WORLD, x, largest,
                                                        all, TYPE_F32, REDUCE_MAX, 0, 0})})});
            plan.graph_count = 1;
        };
        return recipe;
    }

    // Element i is `scale` * (first + i + round).
    static std::vector<float> ramp(float scale, int round, uint64_t count, uint64_t first = 0) {
        std::vector<float> values(count);
        for (uint64_t i = 0; i < count; i++)
            values[i] = scale * static_cast<float>(first + i + round);
        return values;
    }

    void check_every_kind() {
        const auto ranks = static_cast<float>(size);
        const uint64_t all = PIECE * size;
        join();
        store(every_kind());
        ask({});
        ASSERT_OK(load());
        for (int round = 0; round < 2; round++) {
            put("x", ramp(static_cast<float>(rank + 1), round, all));
            for (int i = 0; i < 6; i++) ASSERT_OK(launch());
            ASSERT_OK(megaaot_meet(world, nullptr, 0));
            EXPECT_TRUE(get("mean") == ramp((ranks + 1) / 2, round, all)) << get("mean")[1];
            EXPECT_TRUE(get("piece") == ramp(ranks * (ranks + 1) / 2, round, PIECE, rank * PIECE));
            EXPECT_TRUE(get("gathered") == ramp(ranks * (ranks + 1) / 2, round, all));
            EXPECT_TRUE(get("last") == ramp(ranks, round, all));
            EXPECT_TRUE(get("largest") == ramp(ranks, round, all));
        }
        expect_quick_teardown();
    }

    // Giving up on NCCL takes ten seconds.
    void expect_quick_teardown() {
        const double start = clock_now();
        give_back();
        EXPECT_LT(clock_now() - start, 8);
    }

    void load_sum(double timeout) {
        join(timeout);
        store({});
        ask({});
        ASSERT_OK(load());
        expect_sum();
        ASSERT_OK(megaaot_meet(world, nullptr, 0));
    }

    // Nothing is allowed after a failure, and all of it says why.
    void expect_broken() {
        EXPECT_FAILURE(megaaot_communicator_check(world), MEGAAOT_ENVIRONMENT,
                       "start the job again");
        printf("rank %d: %s\n", rank, megaaot_last_error());
        EXPECT_FAILURE(launch(), MEGAAOT_ENVIRONMENT, "start the job again");
        EXPECT_FAILURE(launch("local"), MEGAAOT_ENVIRONMENT, "start the job again");
        EXPECT_FAILURE(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT, "start the job again");
        EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "start the job again");
        expect_quick_teardown();
    }

    // CUDA's own calls fail, and megaaot's say why.
    void expect_no_result() const {
        const megaaot_tensor *total;
        float values[4] = {};
        ASSERT_OK(megaaot_find_tensor(bundle, "total", &total));
        EXPECT_EQ(device.driver.cuStreamSynchronize(stream), CUDA_ERROR_ASSERT);
        EXPECT_EQ(device.driver.cuMemcpyDtoH(values, reinterpret_cast<CUdeviceptr>(total->data),
                                             sizeof values),
                  CUDA_ERROR_ASSERT);
        EXPECT_FAILURE(megaaot_write_tensor(bundle, "x", values, sizeof values, stream),
                       MEGAAOT_ENVIRONMENT, "rank ");
        printf("rank %d: %s\n", rank, megaaot_last_error());
    }

    bool saw(const char *event) const { return std::count(events.begin(), events.end(), event); }
};

TEST_F(AnyNccl, EveryCollectiveOnOneRank) {
    run(1, [this] { check_every_kind(); });
}

TEST_F(AnyNccl, EveryCollectiveOnTwoRanks) {
    run(2, [this] { check_every_kind(); });
}

TEST_F(AnyNccl, EveryCollectiveOnFourRanks) {
    run(4, [this] { check_every_kind(); });
}

TEST_F(AnyNccl, RanksWithEmptyCachesAreSentTheBundle) {
    run(4, [this] {
        // It doesn't compress, so it takes several chunks.
        std::string noise(3 << 20, ' ');
        std::generate(noise.begin(), noise.end(),
                      [random = std::mt19937(1)]() mutable { return 1 + random() % 127; });
        Recipe recipe;
        recipe.edit = [&](Plan &plan) {
            plan.notes = in_pool<Note>({{"noise", noise.c_str()}});
            plan.note_count = 1;
        };
        join();
        ask(recipe);
        EXPECT_FAILURE(load(), MEGAAOT_MISS, "there is no bundle of 'sum'");
        EXPECT_EQ(megaaot_should_record(world), rank == 0);
        if (rank == 2) store(recipe);
        ASSERT_OK(load());
        EXPECT_EQ(saw("aot_bundle_received"), rank != 2);
        EXPECT_TRUE(megaaot_bundle_note(bundle, "noise") == noise);
        expect_sum();
        ASSERT_OK(load());
        EXPECT_TRUE(saw("aot_cache_hit") && !saw("aot_bundle_received"));
        expect_sum();
    });
}

TEST_F(AnyNccl, TheOddRankIsNamedAndOtherShapesAreNotOdd) {
    run(4, [this] {
        const auto load_with = [this](int odd_rank, const Recipe &odd) {
            store(rank == odd_rank ? odd : Recipe{});
            ask(rank == odd_rank ? odd : Recipe{});
            return load();
        };
        join();
        EXPECT_FAILURE(
            load_with(2, {8, 0.25}), MEGAAOT_INVALID,
            "rank 2 of 'world' has `config rate 0.25` where rank 0 has `config rate 0.5`");
        EXPECT_FAILURE(
            load_with(0, {16, 0.5, 6}), MEGAAOT_INVALID,
            "rank 0 of 'world' has `collective 0 of step: all_reduce (sum) of f32[6] on "
            "'world'` where rank 1 has `collective 0 of step: all_reduce (sum) of f32[4]");
        ASSERT_OK(load_with(3, {32}));
        expect_sum();
    });
}

TEST_F(AnyNccl, ALoadThatOneRankMakesAloneFailsOnBoth) {
    run(2, [this] {
        ASSERT_NO_FATAL_FAILURE(load_sum(short_timeout()));
        if (rank == 1) {
            store({16});
            ask({16});
            EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "rank 1 ");
            printf("rank 1: %s\n", megaaot_last_error());
            expect_quick_teardown();
            return;
        }
        int launches = 0;
        while (launches < 100 && launch() == MEGAAOT_OK) launches++;
        EXPECT_EQ(launches, 4);
        expect_broken();
    });
}

TEST_F(AnyNccl, AKilledPeerFailsTheTrainersOwnWait) {
    const int killed = run(3, [this] {
        ASSERT_NO_FATAL_FAILURE(load_sum(short_timeout()));
        line_up();
        if (rank == 1) raise(SIGKILL);
        // The failure may be known before any of these, and then nothing is launched.
        int launches = 0;
        for (int i = 0; i < 3; i++) launches += launch() == MEGAAOT_OK;
        if (launches) expect_no_result();
        EXPECT_EQ(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT);
        EXPECT_EQ(launch("local"), MEGAAOT_ENVIRONMENT);
        expect_quick_teardown();
    });
    EXPECT_EQ(killed, 1);
}

// The rank that gives up passes garbage to the late one, whose NCCL may see nothing wrong.
TEST_F(AnyNccl, ARankThatComesAfterTheOtherHasGivenUpGetsNoResultEither) {
    run(2, [this] {
        ASSERT_NO_FATAL_FAILURE(load_sum(short_timeout()));
        if (rank == 1) line_up();
        if (launch() == MEGAAOT_OK) expect_no_result();
        if (rank == 0) line_up();
        EXPECT_EQ(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT);
        line_up();
    });
}

TEST_F(AnyNccl, TheTrainersOwnCommunicatorSharesNothingWithOurs) {
    run(2, [this] {
        setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1", 1);
        Nccl nccl;
        NcclId id;
        NcclComm own;
        ASSERT_OK(nccl_open(&nccl, false));
        if (rank == 0) {
            ASSERT_OK(megaaot_make_id(reinterpret_cast<megaaot_id *>(&id)));
            write("id", {id.bytes, sizeof id.bytes});
        }
        line_up();
        read_file(path("id")).copy(id.bytes, sizeof id.bytes);
        ASSERT_EQ(nccl.ncclCommInitRankConfig(&own, size, id, rank, nullptr), 0);
        ASSERT_OK(megaaot_communicator_from_nccl(own, 60, &world));
        store({});
        ask({});
        ASSERT_OK(load());
        expect_sum();
        const megaaot_tensor *total;
        ASSERT_OK(megaaot_find_tensor(bundle, "total", &total));
        ASSERT_EQ(nccl.ncclAllReduce(total->data, total->data, 4, NCCL_F32, NCCL_SUM, own, stream),
                  0);
        EXPECT_EQ(get("total"), std::vector<float>(4, 6));
        line_up();
        ASSERT_EQ(nccl.ncclCommAbort(own), 0);
        put("total", std::vector<float>(4));
        expect_sum();
    });
}

// The step takes rank 0's weights as its output, and makes the ranks' mean input the new weights.
class Marked : public AnyNccl {
protected:
    static constexpr int64_t FOUR[] = {4};

    void copy(void *to, const void *from) const {
        EXPECT_EQ(device.driver.cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                                              reinterpret_cast<CUdeviceptr>(from), 16, stream),
                  0);
    }

    int step() const {
        const megaaot_collective share = {"broadcast", "f32", w.data, 16, nullptr, "w"},
                                 average = {"average", "f32", bucket, 16, nullptr, "gradient of w"};
        int status = megaaot_mark_ready(recording, &share, sizeof share, stream);
        copy(bucket, x.data);
        status |= megaaot_mark_join(recording, stream);
        status |= megaaot_mark_ready(recording, &average, sizeof average, stream);
        copy(out.data, w.data);
        status |= megaaot_mark_join(recording, stream);
        copy(w.data, bucket);
        return status;
    }

    megaaot_status record() {
        const Driver &driver = device.driver;
        CUgraph graph;
        if (const megaaot_status status = megaaot_record_begin(request, arena, &recording))
            return status;
        megaaot_record_tensor(recording, &x, sizeof x);
        megaaot_record_tensor(recording, &out, sizeof out);
        bucket = megaaot_scratch_alloc(16, 0, nullptr);
        EXPECT_EQ(driver.cuGraphCreate(&graph, 0), 0);
        EXPECT_EQ(driver.cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0,
                                                     CU_STREAM_CAPTURE_MODE_GLOBAL),
                  0);
        EXPECT_OK(step());
        EXPECT_EQ(driver.cuStreamEndCapture(stream, &graph), 0);
        megaaot_record_graph(recording, "step", graph);
        driver.cuGraphDestroy(graph);
        const auto make_inputs = [](const megaaot_call *call, void *user) -> int {
            const auto *self = static_cast<Marked *>(user);
            return self->device.driver.cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(self->x.data),
                                                    ramp(1, call->round, 4).data(), 16);
        };
        const auto run_plain = [](const megaaot_call *, void *user) {
            return static_cast<Marked *>(user)->step();
        };
        return megaaot_record_finish(recording, make_inputs, run_plain, this);
    }

    megaaot_tensor w = {"w", "parameter", "f32", 1, FOUR, nullptr, nullptr, 0},
                   x = {"x", "input", "f32", 1, FOUR, nullptr, nullptr, 0},
                   out = {"out", "output", "f32", 1, FOUR, nullptr, nullptr, 0};
    void *bucket = nullptr;
    megaaot_arena *arena = nullptr;
    megaaot_recording *recording = nullptr;
};

TEST_F(Marked, OneRankRecordsAndBothRun) {
    run(2, [this] {
        if (is_fake()) dlopen("tests/fake/libcupti.so.13", RTLD_NOW);
        ASSERT_OK(megaaot_watch_modules());
        join();
        ASSERT_OK(megaaot_arena_create(0, &w, 1, sizeof w, &arena));
        megaaot_request_from_arena("marked", "source", 6, arena, &request);
        megaaot_request_communicator(request, nullptr, world);
        ASSERT_EQ(load(), MEGAAOT_MISS) << megaaot_last_error();
        const bool failed = megaaot_should_record(world) && record() != MEGAAOT_OK;
        const std::string failure = megaaot_last_error();
        EXPECT_OK(megaaot_record_free(recording));
        ASSERT_OK(megaaot_meet(world, failed ? failure.c_str() : nullptr, 90));
        ASSERT_OK(load());
        EXPECT_EQ(saw("aot_bundle_received"), rank == 1);
        put("w", ramp(10, rank, 4));
        put("x", ramp(rank ? 3 : 1, 0, 4));
        // NCCL may have registered the scratch, so it stays, and the input with it.
        ASSERT_OK(megaaot_arena_release_scratch(arena));
        ASSERT_OK(launch());
        EXPECT_EQ(get("out"), ramp(10, 0, 4));
        EXPECT_EQ(get("w"), ramp(2, 0, 4));
        give_back();
        megaaot_arena_free(arena);
        megaaot_stop_watching();
    });
}
