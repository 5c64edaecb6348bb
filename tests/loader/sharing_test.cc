// Modules that several bundles share.
#include <thread>
#include <utility>

#include "tests/loader/fake_fixture.h"

namespace {

constexpr int LIMIT = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              CARVEOUT = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;

// The regression example has two modules, and the features' second has a __device__ variable.
class Sharing : public FakeLoadingTest {
protected:
    void TearDown() override {
        for (megaaot_bundle *each : held) megaaot_unload(each);
        FakeLoadingTest::TearDown();
    }

    megaaot_status add(const char *shares = "1") {
        megaaot_request_option(request, "share_modules", shares);
        return megaaot_load(request, &held.emplace_back());
    }

    void drop(size_t index) { megaaot_unload(std::exchange(held[index], nullptr)); }

    // Returns the function that the new bundle launches for its last kernel.
    CUfunction add_edited(const std::function<void(Kernel &)> &edit) {
        ask_edited("regression",
                   [&](Plan &plan) { edit(plan.kernels[plan.graphs[0].nodes[3].launch.kernel]); });
        EXPECT_OK(add());
        return fake.executables.back().graph.nodes.back().kernel.func;
    }

    std::vector<megaaot_bundle *> held;
};

TEST_F(Sharing, TwelveBundlesHaveOneCopyUntilTheLastHasGone) {
    for (int i = 0; i < 12; i++) add_edited([](Kernel &) {});
    for (size_t i = 0; i < 12; i++) {
        ASSERT_EQ(fake.modules.size(), 2U);
        for (const CUgraphExec_st &executable : fake.executables)
            EXPECT_EQ(executable.graph.nodes.back().kernel.func->module, &fake.modules.back());
        drop(i * 5 % 12);
    }
    EXPECT_EQ(fake.modules.size(), 0U);
}

TEST_F(Sharing, OnlyThoseThatAskForItShare) {
    ask_regression();
    for (const auto &[shares, modules] : {std::pair{"", 2U}, {"1", 4U}, {"0", 6U}, {"1", 6U}}) {
        ASSERT_OK(add(shares));
        EXPECT_EQ(fake.modules.size(), modules);
    }
    EXPECT_FAILURE(add("yes"), MEGAAOT_INVALID, "share_modules: it is 'yes', and must be 0 or 1");
}

TEST_F(Sharing, AModuleThatKernelsCanWriteToIsNeverShared) {
    ask("features");
    ASSERT_OK(add());
    const size_t own = fake.modules.size();
    ASSERT_OK(add());
    ASSERT_EQ(fake.modules.size(), own + 1);
    EXPECT_EQ(fake.executables.back().graph.nodes.back().kernel.func->module, &fake.modules.back());
}

TEST_F(Sharing, NorIsOneThatThePlanCanWriteTo) {
    fake.variables["table"] = 8;
    add_edited([](Kernel &) {});
    ask_edited("regression", [&](Plan &plan) {
        std::vector<Region> regions(plan.regions, plan.regions + plan.region_count++);
        regions.push_back({REGION_GLOBAL, 1, "table", 0, 8});
        plan.regions = in_pool(regions);
    });
    ASSERT_OK(add());
    ASSERT_OK(add());
    EXPECT_EQ(fake.modules.size(), 4U);
}

TEST_F(Sharing, AFunctionHasTheLargestLimitOfItsUsers) {
    const auto limited = [&](uint32_t bytes) {
        return add_edited([=](Kernel &kernel) { kernel.shared_limit = bytes; });
    };
    CUfunction function = limited(60000);
    for (const auto &[bytes, limit] : {std::pair{100000, 100000}, {70000, 100000}, {0, 100000}}) {
        ASSERT_EQ(limited(bytes), function);
        EXPECT_EQ(function->attributes.at(LIMIT), limit);
    }
    drop(1);
    limited(100);
    EXPECT_EQ(function->attributes.at(LIMIT), 70000);
}

TEST_F(Sharing, AnotherCarveoutGetsAnotherCopy) {
    const auto carved = [&](uint32_t carveout) {
        return add_edited([=](Kernel &kernel) { kernel.carveout = carveout; });
    };
    CUfunction half = carved(51), plain = carved(0);
    EXPECT_NE(half->module, plain->module);
    EXPECT_EQ(carved(51), half);
    EXPECT_EQ(carved(0), plain);
    EXPECT_EQ(half->attributes.at(CARVEOUT), 50);
    EXPECT_EQ(plain->attributes.at(CARVEOUT), -1);
    EXPECT_EQ(fake.modules.size(), 3U);
}

TEST_F(Sharing, ACarveoutDoesNotOutliveItsUser) {
    CUfunction function = add_edited([](Kernel &kernel) { kernel.carveout = 51; });
    ask_edited("regression", [](Plan &plan) {
        plan.kernel_count = plan.graphs[0].edge_count = 0;
        plan.graphs[0].node_count = 1;
    });
    ASSERT_OK(add());
    drop(0);
    ASSERT_EQ(add_edited([](Kernel &) {}), function);
    EXPECT_EQ(function->attributes.at(CARVEOUT), -1);
}

TEST_F(Sharing, ANewContextWithAnOldOnesHandleGetsItsOwn) {
    CUfunction old = add_edited([](Kernel &) {});
    fake.context_id++;
    CUfunction fresh = add_edited([](Kernel &) {});
    EXPECT_NE(fresh->module, old->module);
    drop(0);
    EXPECT_EQ(add_edited([](Kernel &) {}), fresh);
    EXPECT_EQ(fake.modules.size(), 2U);
}

TEST_F(Sharing, ThreadsThatComeAndGoEndWithOneCopy) {
    ask_regression();
    megaaot_request_option(request, "share_modules", "1");
    held.resize(8);
    std::vector<std::thread> threads;
    threads.reserve(held.size());
    for (megaaot_bundle *&own : held) {
        threads.emplace_back([&] {
            ASSERT_EQ(cuCtxSetCurrent(device.context), CUDA_SUCCESS);
            for (int i = 0; i < 10; i++) {
                megaaot_unload(own);
                EXPECT_OK(megaaot_load(request, &own));
            }
        });
    }
    for (std::thread &thread : threads) thread.join();
    EXPECT_EQ(fake.modules.size(), 2U);
}

TEST_F(Sharing, AFailedLoadLeavesTheOthersModulesAsTheyWere) {
    ask("features");
    megaaot_request_option(request, "share_modules", "1");
    for (const bool has_other : {false, true}) {
        if (has_other) {
            ASSERT_OK(add());
        }
        const size_t objects = fake.live_objects();
        const auto has_failed = [&](const std::function<bool()> &disarm) {
            const megaaot_status status = megaaot_load(request, &held.emplace_back());
            const bool failed = disarm();
            EXPECT_TRUE(failed || !status);
            drop(held.size() - 1);
            EXPECT_EQ(fake.live_objects(), objects);
            return failed && !HasFailure();
        };
        long number = 0;
        do fake.failing_call = fake.calls + ++number;
        while (has_failed([&] { return std::exchange(fake.failing_call, 0) <= fake.calls; }));
        EXPECT_GT(number, 30);
        number = 0;
        do fail_allocation(++number);
        while (has_failed([] {
            const bool failed = allocation_has_failed();
            fail_allocation(0);
            return failed;
        }));
    }
}

} // namespace
