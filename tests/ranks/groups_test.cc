// What only the fakes can show of groups: that they overlap and never deadlock, and their failures.
#include <csignal>

#include "tests/ranks/fake_fixture.h"
#include "tests/ranks/mesh_fixture.h"

class Groups : public WithFakes<MeshTest> {
protected:
    // Rows and columns in turn, which only the loader's own edges keep in order.
    MeshPlan two_lanes() {
        MeshPlan plan(&pool, 2, 2, 0);
        for (int i = 0; i < 24; i++)
            plan.add(MeshPlan::SUM, i % 2 ? MeshPlan::ROW : MeshPlan::COLUMN, true);
        return plan;
    }

    void load_plan(const MeshPlan &plan) {
        store(plan.recipe(*this));
        ask({});
        ASSERT_OK(load());
    }

    // How many kernels rank 0 starts while no other rank has launched.
    void expect_at_once(size_t count, int driver = 13000) {
        fake.places = 8;
        join();
        fake.version = driver;
        MeshPlan plan(&pool, 2, 2, 0);
        plan.add(MeshPlan::SUM, MeshPlan::ROW, true);
        plan.add(MeshPlan::RING, MeshPlan::COLUMN, true);
        plan.add(MeshPlan::GATHER_IN_PLACE, MeshPlan::ALL, true);
        plan.add(MeshPlan::SUM, MeshPlan::ROW, true);
        ASSERT_NO_FATAL_FAILURE(load_plan(plan));
        fake.most_places_taken = 0;
        if (rank) line_up();
        ASSERT_OK(launch());
        if (rank == 0) {
            const FakeLock lock;
            EXPECT_EQ(fake.most_places_taken, count);
        }
        if (rank == 0) line_up();
        ASSERT_OK(megaaot_meet(world, nullptr, 0));
    }
};

TEST_F(Groups, SeededPlansNeverDeadlock) {
    for (const auto &mesh : {std::pair(2, 2), {3, 2}}) {
        run(mesh.first * mesh.second, [&] {
            join(20);
            for (unsigned seed = 0; seed < 12 && !HasFailure(); seed++) {
                SCOPED_TRACE("seed " + std::to_string(seed));
                MeshPlan plan(&pool, mesh.first, mesh.second, seed);
                plan.add_at_random(20);
                fake.places = 1 + (seed + rank) % 3;
                fake.order_seed = 1000 * seed + 100 * rank;
                check(plan);
            }
            // All of those loads shared three groups.
            EXPECT_EQ(nccl.live, 2 + 3);
        });
    }
}

TEST_F(Groups, WithoutTheOrderOfStartsTheyDoDeadlock) {
    run(4, [this] {
        fake.places = 1;
        fake.order_seed = 100 * rank;
        join(short_timeout());
        ASSERT_NO_FATAL_FAILURE(check(two_lanes()));
        fake.ignores_launch_order = true;
        line_up();
        ASSERT_OK(launch());
        EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ASSERT);
        EXPECT_EQ(megaaot_communicator_check(world), MEGAAOT_ENVIRONMENT);
        at_the_end = [] {};
    });
}

TEST_F(Groups, DifferentGroupsRunAtOnce) {
    run(4, [this] { expect_at_once(3); });
}

TEST_F(Groups, OnADriverBefore12_9TheyTakeTurns) {
    run(4, [this] { expect_at_once(1, 12080); });
}

TEST_F(Groups, SoTheyDoIfACallIsNoKernel) {
    run(4, [this] {
        nccl.node_type = CU_GRAPH_NODE_TYPE_HOST;
        expect_at_once(1);
    });
}

// Rank 3 shares no group with rank 0, and NCCL tells nobody.
TEST_F(Groups, ADeadRankSpoilsTheLaunchOfEveryOther) {
    const int killed = run(4, [this] {
        nccl.reports_dead_peers = false;
        join(short_timeout());
        MeshPlan plan(&pool, 2, 2, 0);
        plan.add(MeshPlan::SUM, MeshPlan::ROW);
        ASSERT_NO_FATAL_FAILURE(load_plan(plan));
        line_up();
        if (rank == 0) raise(SIGKILL);
        ASSERT_OK(launch());
        EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ASSERT);
        give_back();
        EXPECT_EQ(nccl.aborted, 3);
        at_the_end = [] {};
    });
    EXPECT_EQ(killed, 1);
}

TEST_F(Groups, WhatCantRunHereIsRefusedAndBreaksNothing) {
    run(2, [this] {
        const auto load_with = [this](const std::function<void(Collective &)> &edit,
                                      const std::vector<Field> &fields = {}) {
            Recipe recipe = {++plans};
            recipe.more_fields = fields;
            recipe.edit = [&](Plan &plan) {
                Node &node = plan.graphs[1].nodes[1];
                Collective sum;
                ASSERT_OK(collective_from_node(&pool, &node, &sum));
                sum.group = {"pair", 2, 1, {{2, 1}}};
                sum.ranks = 2;
                edit(sum);
                node = node_of(sum);
            };
            store(recipe);
            ask(recipe);
            return load();
        };
#define WITH(edit) load_with([&](Collective &it) { (edit); })
        join();
        EXPECT_FAILURE(WITH(it.group.mesh_ranks = 4), MEGAAOT_INVALID,
                       "it is for 4 ranks in 'world', and there are 2");
        plans += rank ? 100 : 0; // or both would run rank 0's bundle
        EXPECT_FAILURE(WITH(it.group.name = rank ? "pair" : "other"), MEGAAOT_INVALID,
                       "on 'pair' (2 ranks 1 apart, of 2) in 'world'` where rank 0 has");
        EXPECT_FAILURE(WITH((it.ranks = it.group.axes[0].size = 1, it.factor.value = 2,
                             it.reduction = REDUCE_PREMULTIPLIED_SUM)),
                       MEGAAOT_INVALID, "premultiplied_sum over just one rank");
        EXPECT_FAILURE(load_with([](Collective &) {}, {{FIELD_DIM, "world_rank", value_int(0)}}),
                       MEGAAOT_INVALID, "world_rank is 0, and this is rank 1 of 'world'");
        nccl.version = 22105;
        EXPECT_FAILURE(WITH(it.type = TYPE_F8E4M3), MEGAAOT_ENVIRONMENT,
                       "needs NCCL 2.24 and sm_90, and these are 2.21 and sm_90");
        for (int i = 0; i < RANK_GROUPS_MAX; i++)
            ASSERT_OK(WITH(it.group.name = pool_format(&pool, "group%d", i)));
        EXPECT_FAILURE(WITH(it.group.name = "last"), MEGAAOT_INVALID, "'last' is one more");
        ASSERT_OK(WITH(it.group.name = "group7"));
        expect_sum();
    });
}

TEST_F(Groups, OnlyShardedRanksMayDifferInTheirState) {
    run(2, [this] {
        const auto load_with = [this](bool has_group) {
            Recipe recipe = {++plans};
            const char *layout = rank ? "this" : "that";
            recipe.more_fields = {{FIELD_CONFIG, LAYOUT_FIELD, value_string(layout)}};
            MeshPlan plan(&pool, 1, 2, 0);
            plan.add(MeshPlan::SUM, has_group ? MeshPlan::ROW : MeshPlan::ALL);
            recipe.edit = plan.recipe(*this).edit;
            store(recipe);
            ask({plans});
            megaaot_request_string(request, LAYOUT_FIELD, layout);
            return load();
        };
        join();
        EXPECT_FAILURE(load_with(false), MEGAAOT_INVALID, "has `config arena.layout \"this\"`");
        EXPECT_OK(load_with(true));
    });
}
