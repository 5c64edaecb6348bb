// Fails each driver call and each allocation of a trainer's whole use of the loader, in turn.
#include <filesystem>
#include <set>

#include "tests/loader/fake_fixture.h"

class Faults : public FakeLoadingTest {
protected:
    // Ends with everything given back, whatever happens on the way.
    int train(const char *program, const char *graph) {
        ask(program);
        if (std::string(program) == "regression") {
            megaaot_request_dim(request, "batch", batch);
            megaaot_request_bind(request, "w", weights, 2560);
        }
        megaaot_request_option(request, "events", path("events").c_str());
        int status = load();
        EXPECT_EQ(bundle == nullptr, status != 0);
        if (!status) status = launch(graph);
        message = status ? megaaot_last_error() : "";
        megaaot_unload(bundle);
        megaaot_request_free(request);
        bundle = nullptr;
        request = nullptr;
        return status;
    }

    static long open_files() {
        return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    }

    // A failure may be survived (a lost event, a copy not made), but never turn into a leak or a
    // different graph. Returns how many allocations there are.
    long sweep_allocations(int usual_status, bool cold) {
        EXPECT_EQ(train("regression", "step"), usual_status) << message;
        const long live = allocations_live(), files = open_files();
        for (long number = 1;; number++) {
            if (cold) std::filesystem::remove_all(path("cache"));
            std::vector<std::string> symbols;
            fake.run_kernel = [&](const CUgraphNode_st &node) { symbols.push_back(node.symbol); };
            fail_allocation(number);
            const int status = train("regression", "step");
            const bool failed = allocation_has_failed();
            fail_allocation(0);
            SCOPED_TRACE("allocation " + std::to_string(number) + ": " + message);
            EXPECT_TRUE(status == usual_status ||
                        (failed && message.find("memory") != std::string::npos));
            EXPECT_EQ(symbols.size(), status ? 0U : 3U);
            EXPECT_EQ(allocations_live(), live);
            EXPECT_EQ(open_files(), files);
            EXPECT_EQ(fake.live_objects(), 1U);
            if (!failed || HasFailure()) return number - 1;
        }
    }

    void SetUp() override {
        FakeLoadingTest::SetUp();
        weights = allocate(2560);
    }

    char *weights = nullptr;
    int64_t batch = 256;
    std::string message;
};

TEST_F(Faults, EachDriverCallFailsInTurn) {
    std::set<std::string> survived, reported;
    for (const auto &[program, graph] :
         {std::pair{"regression", "step"}, std::pair{"features", "branches"}}) {
        ASSERT_EQ(train(program, graph), 0) << message;
        const long live = allocations_live();
        for (long number = 1;; number++) {
            fake.calls = 0;
            fake.failing_call = number;
            const int status = train(program, graph);
            fake.failing_call = 0;
            if (fake.calls < number) break;
            SCOPED_TRACE(fake.failed_function + ": " + message);
            (status ? reported : survived).insert(fake.failed_function);
            if (status) {
                EXPECT_EQ(status, MEGAAOT_ENVIRONMENT);
                EXPECT_NE(message.find(" failed with CUDA_ERROR_FAKE"), std::string::npos);
            }
            EXPECT_EQ(fake.live_objects(), 1U);
            EXPECT_EQ(allocations_live(), live);
        }
    }
    // Only giving things back may fail in silence.
    EXPECT_EQ(survived,
              (std::set<std::string>{"cuCtxGetCurrent", "cuCtxSynchronize", "cuGraphDestroy",
                                     "cuGraphExecDestroy", "cuMemFree_v2", "cuModuleUnload",
                                     "cuStreamDestroy_v2"}));
    EXPECT_GE(reported.size(), 19U);
}

TEST_F(Faults, EachAllocationOfALocalHitFailsInTurn) {
    EXPECT_GT(sweep_allocations(MEGAAOT_OK, false), 300);
}

TEST_F(Faults, EachAllocationOfASharedHitFailsInTurn) {
    EXPECT_GT(sweep_allocations(MEGAAOT_OK, true), 300);
}

TEST_F(Faults, EachAllocationOfAMissFailsInTurn) {
    ASSERT_EQ(train("regression", "step"), 0) << message;
    batch = 7;
    EXPECT_GT(sweep_allocations(MEGAAOT_MISS, false), 300);
}
