// Ranks that load their bundles alone, and agree at each launch. Those with assumptions and pauses
// are in tests/record/roll_call_stops_test.cc.
#include <csignal>
#include <utility>

#include "tests/ranks/fake_fixture.h"
#include "tests/ranks/mesh_fixture.h"

class RollCall : public WithFakes<MeshTest> {
protected:
    megaaot_status load_alone(const Recipe &recipe, const char *mode = "whole") {
        store(recipe);
        megaaot_communicator *kept = std::exchange(world, nullptr);
        ask(recipe);
        world = kept;
        megaaot_request_roll_call(request);
        megaaot_request_option(request, "graphs", mode);
        return load();
    }

    void enroll(const Recipe &recipe, const char *mode = "whole") {
        if (load_alone(recipe, mode) || megaaot_enroll(bundle, world))
            throw std::runtime_error(megaaot_last_error());
    }

    // Launches and checks the sum. Returns whether NCCL was asked for more than the roll call.
    bool launch_builds() const {
        const long before = nccl.calls;
        expect_sum();
        return nccl.calls > before + 1;
    }

    // Rank 1 changes between two bundles, and the others keep one. Returns which launches built.
    std::vector<bool> mix_bundles() {
        join();
        enroll({});
        std::vector<bool> built = {launch_builds(), launch_builds()};
        megaaot_bundle *other = nullptr;
        if (rank == 1) {
            other = std::exchange(bundle, nullptr);
            enroll({.batch = 9});
        }
        built.insert(built.end(), {launch_builds(), launch_builds()});
        if (rank == 1) std::swap(bundle, other);
        built.insert(built.end(), {launch_builds(), launch_builds()});
        megaaot_unload(other);
        return built;
    }

    // The sum is over a row of a mesh of 2 x 2.
    Recipe in_rows(int64_t count) {
        const auto edit = [this](Plan &plan) {
            Collective sum;
            Node &node = plan.graphs[1].nodes[1];
            ASSERT_OK(collective_from_node(&pool, &node, &sum));
            sum.ranks = 2;
            sum.group = {.name = "row", .mesh_ranks = 4};
            sum.group.axes[sum.group.axis_count++] = {2, 1};
            node = node_of(sum);
        };
        return {.batch = count, .count = static_cast<uint64_t>(count), .edit = edit};
    }

    // `total` is 7 before the launch, so one that changes nothing can be told.
    void expect_no_launch(int status, const std::string &cause, const char *graph = "step") const {
        const std::vector<float> sevens(get("x").size(), 7);
        put("total", sevens);
        EXPECT_FAILURE(launch(graph), status, cause);
        EXPECT_EQ(get("total"), sevens);
    }
};

TEST_F(RollCall, RanksLoadOneAfterAnotherAndLaunchTogether) {
    run(3, [this] {
        join();
        for (const char *mode : {"whole", "off"}) {
            for (int turn = 0; turn < size; turn++) {
                if (turn == rank) enroll({.batch = 8 + rank}, mode);
                line_up();
            }
            expect_sum();
            expect_sum();
        }
    });
}

TEST_F(RollCall, EveryCollectiveWorksOnEveryGroup) {
    run(4, [this] {
        fake.places = 1;
        fake.order_seed = rank;
        join();
        MeshPlan plan(&pool, 2, 2, 0);
        for (int action = 0; action < MeshPlan::ACTION_COUNT; action++)
            for (int ranks = 0; ranks < MeshPlan::RANKS_COUNT; ranks++)
                plan.add(MeshPlan::Action(action), MeshPlan::Ranks(ranks), true);
        enroll(plan.recipe(*this));
        put("factor", {2});
        put("slots", plan.start(rank));
        ASSERT_OK(launch());
        EXPECT_EQ(plan.difference(rank, get("slots")), "");
    });
}

TEST_F(RollCall, RanksThatDifferLaunchNothingAndCanGoOn) {
    run(3, [this] {
        join();
        enroll(rank == 2 ? Recipe{.batch = 9, .count = 5} : Recipe{});
        expect_no_launch(MEGAAOT_INVALID,
                         "rank 2 of 'world' has `collective 0 of step, all_reduce (sum) of f32[5]");
        enroll({}, rank == 1 ? "off" : "whole");
        expect_no_launch(MEGAAOT_INVALID, "rank 1 of 'world' has `graphs off`");
        enroll({});
        expect_no_launch(MEGAAOT_INVALID, "rank 0 of 'world' has `a launch of local",
                         rank ? "step" : "local");
        if (rank == 1)
            EXPECT_FAILURE(megaaot_meet(world, nullptr, 0), MEGAAOT_INVALID, "launching a step");
        else
            expect_no_launch(MEGAAOT_INVALID, "is waiting to meet the others");
        expect_sum();
    });
}

TEST_F(RollCall, SizesMustAgreeOnlyWithinAGroup) {
    run(4, [this] {
        join();
        enroll(in_rows(rank == 3 ? 6 : 4));
        expect_no_launch(MEGAAOT_INVALID, "one group differ in the size or the root of collective");
        const int count = rank < 2 ? 4 : 6;
        enroll(in_rows(count));
        put("x", std::vector<float>(count, static_cast<float>(rank)));
        ASSERT_OK(launch());
        EXPECT_EQ(get("total"), std::vector<float>(count, rank < 2 ? 1 : 5));
    });
}

TEST_F(RollCall, OneRankCanDeclineForAll) {
    run(3, [this] {
        join();
        enroll({});
        // Both before the graphs are built, and after.
        for (int i = 0; i < 2; i++) {
            if (rank == 1)
                EXPECT_OK(megaaot_decline(world, nullptr));
            else
                expect_no_launch(MEGAAOT_MISS, "another rank has declined it");
            const char *cause = "rank 2: out of data";
            if (rank)
                EXPECT_FAILURE(megaaot_decline(world, rank == 2 ? "out of data" : nullptr),
                               MEGAAOT_ENVIRONMENT, cause);
            else
                expect_no_launch(MEGAAOT_ENVIRONMENT, cause);
            expect_sum();
        }
    });
}

TEST_F(RollCall, AMixtureOfBuildsIsBuiltAgain) {
    run(3, [this] {
        unsetenv("NCCL_GRAPH_REGISTER");
        EXPECT_EQ(mix_bundles(), (std::vector<bool>{true, false, true, false, true, false}));
    });
}

TEST_F(RollCall, WithNoRegisteredBuffersAMixtureNeedsNoBuild) {
    run(3, [this] {
        setenv("NCCL_GRAPH_REGISTER", "0", 1);
        EXPECT_EQ(mix_bundles(), (std::vector<bool>{true, false, true, false, false, false}));
    });
}

TEST_F(RollCall, ABuildThatFailsOnOneRankFailsOnAllAndIsTriedAgain) {
    run(2, [this] {
        join();
        enroll({});
        expect_sum();
        enroll({.batch = 9});
        if (rank == 1) fake.failing_function = "cuGraphInstantiateWithFlags";
        expect_no_launch(MEGAAOT_ENVIRONMENT, "rank 1 of 'world': graph 'local'");
        EXPECT_TRUE(launch_builds());
    });
}

TEST_F(RollCall, ADeadRankFailsTheLaunchAndLeavesTheTensors) {
    for (const bool is_reported : {true, false}) {
        const int killed = run(3, [&] {
            nccl.reports_dead_peers = is_reported;
            join(short_timeout());
            enroll({});
            expect_sum();
            line_up();
            if (rank == 1) raise(SIGKILL);
            expect_no_launch(MEGAAOT_ENVIRONMENT, "rank");
            EXPECT_EQ(megaaot_communicator_check(world), MEGAAOT_ENVIRONMENT);
            EXPECT_EQ(megaaot_decline(world, nullptr), MEGAAOT_ENVIRONMENT);
            expect_no_launch(MEGAAOT_ENVIRONMENT, "rank");
            at_the_end = [] {};
        });
        EXPECT_EQ(killed, 1);
    }
}

TEST_F(RollCall, ABundleKeepsItsCommunicator) {
    run(2, [this] {
        join();
        enroll({});
        megaaot_communicator_free(std::exchange(world, nullptr));
        expect_sum();
    });
}

TEST_F(RollCall, MisuseIsRefusedOnItsOwnRank) {
    run(2, [this] {
        join();
        ASSERT_OK(load_alone({}));
        expect_no_launch(MEGAAOT_INVALID, "call megaaot_enroll");
        EXPECT_EQ(megaaot_enroll(bundle, nullptr), MEGAAOT_INVALID);
        EXPECT_EQ(megaaot_decline(nullptr, nullptr), MEGAAOT_INVALID);
        ASSERT_OK(megaaot_enroll(bundle, world));
        EXPECT_FAILURE(megaaot_enroll(bundle, world), MEGAAOT_INVALID, "only once");
        expect_sum();

        EXPECT_FAILURE(load_alone({}, "block"), MEGAAOT_INVALID, "can't be block");
        ask({});
        ASSERT_OK(load());
        EXPECT_FAILURE(megaaot_enroll(bundle, world), MEGAAOT_INVALID, "megaaot_request_roll_call");
        megaaot_request_roll_call(request);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "takes no communicator");
    });
}

TEST_F(RollCall, ABundleForAnotherRankOrSizeIsNeverLaunched) {
    run(2, [this] {
        join();
        const Recipe others = {.more_fields = {{FIELD_DIM, "world_rank", value_int(1 - rank)}}};
        ASSERT_OK(load_alone(others));
        EXPECT_FAILURE(megaaot_enroll(bundle, world), MEGAAOT_INVALID, "world_rank");
        expect_no_launch(MEGAAOT_INVALID, "call megaaot_enroll");
        ASSERT_OK(load_alone(in_rows(4)));
        EXPECT_FAILURE(megaaot_enroll(bundle, world), MEGAAOT_INVALID, "it is for 4 ranks");
        expect_no_launch(MEGAAOT_INVALID, "call megaaot_enroll");
    });
}

TEST_F(RollCall, NoBlockIsLaunchedWithoutOne) {
    run(2, [this] {
        join();
        const auto divide = [this](Plan &plan) {
            plan.graphs[1].blocks = in_pool<Block>({{"first", 0, 2}, {"last", 2, 1}});
            plan.graphs[1].block_count = 2;
        };
        megaaot_graph *graph;
        ASSERT_OK(load_alone({.edit = divide}, "off"));
        ASSERT_OK(megaaot_find_graph(bundle, "step", &graph));
        EXPECT_FAILURE(megaaot_launch_block(graph, 0, stream), MEGAAOT_INVALID, "roll call");
        ASSERT_OK(megaaot_enroll(bundle, world));
        EXPECT_FAILURE(megaaot_launch_block(graph, 0, stream), MEGAAOT_INVALID, "roll call");
        expect_sum();
    });
}
