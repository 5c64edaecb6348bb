// The graph modes on several ranks.
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "tests/ranks/fake_fixture.h"

class RankModes : public FakeRanksTest {
protected:
    // It sums `x` over the ranks twice, so `total` is the sum times the number of ranks.
    Recipe twice(const std::vector<Block> &blocks = {{"first", 0, 2}, {"second", 3, 2}}) {
        Recipe recipe;
        recipe.edit = [this, blocks](Plan &plan) {
            const Node *old = plan.graphs[1].nodes;
            const Node join = {NODE_EMPTY, {}};
            plan.graphs[1] = chain("step", {old[0], old[1], old[1], join, old[2]});
            plan.graphs[1].blocks = in_pool(blocks);
            plan.graphs[1].block_count = blocks.size();
        };
        return recipe;
    }

    megaaot_status load_in(const char *mode, const Recipe &recipe) {
        store(recipe);
        ask(recipe);
        megaaot_request_option(request, "graphs", mode);
        return load();
    }
};

TEST_F(RankModes, AllGiveTheSameSums) {
    run(2, [this] {
        join();
        for (const auto &[mode, graphs] : {std::pair{"whole", 2U}, {"block", 3U}, {"off", 0U}}) {
            ASSERT_OK(load_in(mode, twice()));
            EXPECT_EQ(fake.executables.size(), graphs + 1) << "one is the communicator's";
            // More than may be unfinished at once.
            for (const float value : {1.F, 2.F, 3.F, 4.F, 5.F, 6.F}) {
                put("x", std::vector<float>(4, value * static_cast<float>(rank + 1)));
                ASSERT_OK(launch());
                EXPECT_EQ(get("total"), std::vector<float>(4, 6 * value)) << mode;
            }
            EXPECT_OK(megaaot_meet(world, nullptr, 0));
        }
    });
}

TEST_F(RankModes, RanksThatDifferInModeAreRefused) {
    run(2, [this] {
        join();
        EXPECT_FAILURE(load_in(rank ? "off" : "whole", twice()), MEGAAOT_INVALID,
                       "rank 1 of 'world' has `graphs off` where rank 0 has `graphs whole`");
        EXPECT_NE(strstr(megaaot_last_error(), "one value of MEGAAOT_GRAPHS"), nullptr);
        EXPECT_FAILURE(load_in(rank ? "none" : "off", twice()), MEGAAOT_INVALID,
                       "rank 1 of 'world': graphs: it is 'none'");
        EXPECT_OK(load_in("off", twice()));
    });
}

TEST_F(RankModes, TheirBlocksMustHoldTheSameCollectivesOnlyIfThoseAreGraphs) {
    run(2, [this] {
        Recipe recipe = rank ? twice({{"first", 0, 3}}) : twice();
        recipe.batch = 8 + rank;
        join();
        EXPECT_FAILURE(load_in("block", recipe), MEGAAOT_INVALID,
                       "has `collectives 0 to 1 of step in one block` where rank 0 has "
                       "`collectives 0 to 0 of step in one block`");
        EXPECT_OK(load_in("whole", recipe));
        ASSERT_OK(load_in("off", recipe));
        EXPECT_OK(launch());
    });
}

TEST_F(RankModes, WithGraphsOffADeadPeerIsLaidAtTheCollectiveThatWaitedForIt) {
    const int killed = run(2, [this] {
        join();
        ASSERT_OK(load_in("off", twice()));
        ASSERT_OK(launch());
        line_up();
        if (rank == 1) raise(SIGKILL);
        EXPECT_FAILURE(launch(), MEGAAOT_ENVIRONMENT, "block 'first': node 1 (all_reduce");
        EXPECT_NE(strstr(megaaot_last_error(), "has lost touch"), nullptr);
    });
    EXPECT_EQ(killed, 1);
}

TEST_F(RankModes, ARankThatFailsBetweenTwoCollectivesCannotStartAgain) {
    for (const char *mode : {"block", "off"}) {
        run(2, [&] {
            join();
            megaaot_graph *step;
            ASSERT_OK(load_in(mode, twice()));
            ASSERT_OK(megaaot_find_graph(bundle, "step", &step));
            ASSERT_OK(megaaot_launch_block(step, 0, stream));
            ASSERT_OK(megaaot_meet(world, nullptr, 0));
            line_up();
            fake.failing_call = fake.calls + 2;
            EXPECT_FAILURE(megaaot_launch_block(step, 1, stream), MEGAAOT_ENVIRONMENT,
                           "run in part");
            EXPECT_FAILURE(launch(), MEGAAOT_ENVIRONMENT, "block 'second'");
            EXPECT_FAILURE(megaaot_meet(world, nullptr, 0), MEGAAOT_ENVIRONMENT, "run in part");
        });
    }
}
