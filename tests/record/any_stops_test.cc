// Assumptions, undoing and pauses, on the fake driver in CI and on a real one in a GPU pack.
#include "tests/record/stops_fixture.h"

TEST_F(Stops, AMissLeavesNoTraceAndTheBundleCanBeLaunchedAgain) {
    alone([this] {
        ASSERT_OK(record([this] { assuming(), updating(); }, [this] { undo_stats(); }));
        for (const char *mode : {"whole", "off"}) {
            SCOPED_TRACE(mode);
            megaaot_graph *graph = ready(mode);
            EXPECT_EQ(megaaot_failed_assumption(graph), -1);
            put("out", all(0));
            put("b", {2, 2, 4.5, 2});
            EXPECT_FAILURE(
                megaaot_launch(graph, stream), MEGAAOT_MISS,
                "at model.py:2 it assumes that element 2 of 'seen_b' is 2, and it is 4.5");
            EXPECT_EQ(megaaot_failed_assumption(graph), 1);
            EXPECT_EQ(get("seen_b"), (Floats{2, 2, 4.5, 2}));
            EXPECT_EQ(get("out"), all(0));
            expect_state(7, 8, 100);

            put("a", all(0));
            EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_MISS, "at model.py:1 it");
            EXPECT_EQ(megaaot_failed_assumption(graph), 0);
            expect_state(7, 8, 100);

            feed(1, 2, 3);
            ASSERT_OK(megaaot_launch(graph, stream));
            EXPECT_EQ(megaaot_failed_assumption(graph), -1);
            EXPECT_EQ(get("out"), all(7));
            expect_state(3, 3, 112);
        }
    });
}

TEST_F(Stops, CheckingChangesNothingAndPassesAPauseBeforeTheFirstNode) {
    alone([this] {
        ASSERT_OK(
            record([this] { pause("a coin"), assuming(), pause("the optimizer"), updating(); },
                   [this] { undo_stats(); }));
        megaaot_graph *graph = ready();
        ASSERT_OK(megaaot_check_assumptions(graph, stream));
        expect_state(7, 8, 100);
        EXPECT_FAILURE(megaaot_launch_part(graph, 2, stream), MEGAAOT_INVALID, "start with part 0");

        put("b", all(9));
        EXPECT_FAILURE(megaaot_check_assumptions(graph, stream), MEGAAOT_MISS, "model.py:2");
        EXPECT_EQ(megaaot_failed_assumption(graph), 1);
        expect_state(7, 8, 100);

        ASSERT_OK(megaaot_launch_part(graph, 0, stream));
        EXPECT_EQ(megaaot_random_offset(bundle), 112U) << "part 0 draws for all";
        EXPECT_FAILURE(megaaot_launch_part(graph, 1, stream), MEGAAOT_MISS, "model.py:2");
        EXPECT_EQ(megaaot_failed_assumption(graph), 1);
        expect_state(7, 8, 100);

        ASSERT_OK(megaaot_launch_part(graph, 0, stream));
        put("b", all(2));
        for (const size_t part : {1, 2}) ASSERT_OK(megaaot_launch_part(graph, part, stream));
        expect_state(3, 3, 112);
    });
}

TEST_F(Stops, TheTrainersWorkComesBetweenThePartsWhereverThePausesAre) {
    alone([this] {
        ASSERT_OK(record([this] {
            pause("first");
            copy("stats", "x");
            pause("the optimizer");
            pause("the scheduler");
            copy("out", "w");
            pause("last");
        }));
        for (const char *mode : {"whole", "off"}) {
            megaaot_graph *graph = ready(mode);
            EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_INVALID,
                           "it pauses for first, which the trainer must do on the host; launch it "
                           "with megaaot_launch_part");
            expect_state(7, 8, 100);
            std::string seen;
            for (size_t i = 0;; i++) {
                ASSERT_OK(megaaot_launch_part(graph, i, stream));
                const char *name = megaaot_pause_name(graph, i);
                if (!name) break;
                seen += name + (" " + std::to_string(static_cast<int>(get("stats")[0])) + ", ");
                put("w", all(static_cast<float>(20 + i)));
            }
            EXPECT_EQ(seen, "first 8, the optimizer 3, the scheduler 3, last 3, ");
            EXPECT_EQ(get("out"), all(22));
            expect_state(23, 3, 112);
        }
    });
}

// The output is written at the end of a long branch, which is not joined until after the mark.
TEST_F(Stops, AStopWaitsForEveryBranchThatWasCapturedBeforeIt) {
    alone([this] {
        ASSERT_OK(record([this] {
            const Driver &driver = device.driver;
            CUstreamCaptureStatus state;
            const CUgraphNode *tail;
            const CUgraphEdgeData *edges;
            CUgraphNode branch = nullptr;
            size_t count;
            for (int i = 0; i < 200; i++) copy("busy", "x");
            copy("seen_a", "a");
            if (is_capturing) {
                driver.cuStreamGetCaptureInfo(stream, &state, nullptr, nullptr, &tail, &edges,
                                              &count);
                branch = *tail;
                driver.cuStreamUpdateCaptureDependencies(stream, nullptr, nullptr, 0,
                                                         CU_STREAM_SET_CAPTURE_DEPENDENCIES);
            }
            copy("out", "w");
            assume("seen_a", 1, "model.py:1");
            if (is_capturing)
                driver.cuStreamUpdateCaptureDependencies(stream, &branch, nullptr, 1,
                                                         CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
            copy("w", "seen_a");
        }));
        megaaot_graph *graph = ready();
        for (int i = 0; i < 20; i++) {
            put("a", all(static_cast<float>(i % 2)));
            ASSERT_EQ(megaaot_launch(graph, stream), i % 2 ? MEGAAOT_OK : MEGAAOT_MISS) << i;
        }
        expect_state(1, 8, 220);
    });
}

TEST_F(Stops, AGraphThatChangesTheStateBeforeAnAssumptionIsRefused) {
    alone([this] {
        EXPECT_FAILURE(record([this] { assuming(), updating(); }), MEGAAOT_INVALID,
                       "it changes 'stats' before the assumption at model.py:2");
        EXPECT_EQ(load(), MEGAAOT_MISS);
    });
}

TEST_F(Stops, APauseJoinsTheCollectivesBeforeItAndOneRanksMissHoldsNoOtherUp) {
    in_ranks(2, [this] {
        join();
        ASSERT_OK(record(
            [this] {
                assuming();
                average("stats");
                pause("the optimizer");
                updating();
                average("w");
            },
            [this] { undo_stats(); }));
        megaaot_graph *graph = ready();
        if (rank == 1) {
            put("a", all(0));
            EXPECT_EQ(megaaot_launch_part(graph, 0, stream), MEGAAOT_MISS);
            expect_state(7, 8, 100);
        }
        feed(1, 2, rank ? 10 : 20);
        ASSERT_OK(megaaot_launch_part(graph, 0, stream));
        expect_state(7, 15, 112);
        put("x", all(rank ? 2 : 4));
        ASSERT_OK(megaaot_launch_part(graph, 1, stream));
        expect_state(3, 15, 112);
        EXPECT_OK(megaaot_meet(world, nullptr, 0));
    });
}
