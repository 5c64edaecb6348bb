// Recordings whose ranks take roll calls: assumptions after collectives, pauses, and recording
// alone.
#include <csignal>

#include "tests/fake/driver.h"
#include "tests/fake/nccl.h"
#include "tests/record/stops_fixture.h"

class RollCallStops : public Stops {
protected:
    RollCallStops() {
        has_roll_call = true;
        at_the_end = [this] {
            EXPECT_EQ(fake.live_objects(), 0U);
            EXPECT_EQ(fake.misuses, 0);
            EXPECT_EQ(fake_nccl().mismatches, 0);
        };
    }

    void sum(const char *name) {
        const megaaot_collective total = {"sum", "f32", data(name), BYTES, nullptr, name};
        EXPECT_OK(megaaot_mark_collective(recording, &total, sizeof total, stream));
    }

    // It sums `stats`, assumes that `a` has this value and that `b` is 2, and makes the sum of `x`
    // the new weights. A sum that is not taken back, or is done twice, shows in `stats`.
    void summing(float a = 1) {
        copy("kept", "stats");
        sum("stats");
        copy("seen_a", "a");
        assume("seen_a", a, "model.py:1");
        copy("total", "x");
        sum("total");
        copy("seen_b", "b");
        assume("seen_b", 2, "model.py:2");
        copy("out", "w");
        copy("w", "total");
    }

    void record_or_throw(const std::function<void()> &step) {
        if (record(step, [this] { undo_stats(); })) throw std::runtime_error(megaaot_last_error());
    }

    megaaot_graph *enrolled(const std::function<void()> &step, const char *mode = "whole") {
        record_or_throw(step);
        megaaot_graph *graph = ready(mode);
        EXPECT_OK(megaaot_enroll(bundle, world));
        return graph;
    }

    // Nothing is left to check after a communicator has broken in the midst of a launch.
    [[noreturn]] static void end_rank() {
        fflush(nullptr);
        _exit(HasFailure());
    }

    FakeDriver &fake = fake_driver();
};

TEST_F(RollCallStops, OneRankMissesAndRecordsWhileTheOthersStartOver) {
    for (const char *mode : {"whole", "off"}) {
        in_ranks(3, [&] {
            setenv("MEGAAOT_CACHE", path(mode + std::to_string(rank)).c_str(), 1);
            join();
            megaaot_graph *graph = enrolled([this] { summing(); }, mode);
            if (rank == 1) {
                feed(1, 0, 3);
                EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_MISS, "model.py:2");
                EXPECT_EQ(megaaot_failed_assumption(graph), 1);
                expect_state(7, 8, 100);
                feed(5, 2, 3);
                EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_MISS, "model.py:1");
                EXPECT_EQ(megaaot_failed_assumption(graph), 0);
                expect_state(7, 8, 100);
                graph = enrolled([this] { summing(5); }, mode);
                feed(5, 2, 3);
            }
            ASSERT_OK(megaaot_launch(graph, stream));
            expect_state(9, 24, 112);
        });
    }
}

TEST_F(RollCallStops, RanksThatMissCanDeclineInstead) {
    in_ranks(3, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { summing(); });
        feed(rank ? 0 : 1, 2, 3);
        EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_MISS,
                       rank ? "model.py:1" : "another rank has declined it");
        EXPECT_EQ(megaaot_failed_assumption(graph), rank ? 0 : -1);
        if (rank) {
            EXPECT_OK(megaaot_decline(world, nullptr));
        }
        expect_state(7, 8, 100);
        feed(1, 2, 3);
        ASSERT_OK(megaaot_launch(graph, stream));
        expect_state(9, 24, 112);
    });
}

TEST_F(RollCallStops, ACheckIsMadeByAllAndChangesNothing) {
    in_ranks(2, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { summing(); });
        EXPECT_FAILURE(rank ? megaaot_check_assumptions(graph, stream)
                            : megaaot_launch(graph, stream),
                       MEGAAOT_INVALID, "has `a check of step");
        if (rank) {
            feed(1, 0, 3);
            EXPECT_EQ(megaaot_check_assumptions(graph, stream), MEGAAOT_MISS);
            feed(1, 2, 3);
        }
        EXPECT_OK(megaaot_check_assumptions(graph, stream));
        expect_state(7, 8, 100);
    });
}

TEST_F(RollCallStops, AMissAfterAFirstPauseRepeatsOnlyThePartThatFollows) {
    in_ranks(2, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { pause("the loader"), summing(); });
        if (rank) {
            feed(0, 2, 3);
            ASSERT_OK(megaaot_launch_part(graph, 0, stream));
            EXPECT_EQ(megaaot_launch_part(graph, 1, stream), MEGAAOT_MISS);
            feed(1, 2, 3);
        }
        ASSERT_OK(megaaot_launch_part(graph, 0, stream));
        ASSERT_OK(megaaot_launch_part(graph, 1, stream));
        expect_state(6, 16, 112);
    });
}

// A launch is confirmed at each stop, and those confirmations must pair up too.
TEST_F(RollCallStops, RanksMustHaveTheirStopsBetweenTheSameCollectives) {
    in_ranks(2, [this] {
        join();
        for (const std::string odd : {"an assumption", "a pause"}) {
            megaaot_graph *graph = enrolled([&] {
                copy("kept", "stats");
                copy("seen_a", "a");
                copy("seen_b", "b");
                sum("stats");
                if (rank && odd == "a pause") pause("the log");
                if (rank && odd != "a pause") assume("seen_a", 1, "model.py:1");
                updating();
                sum("w");
            });
            line_up();
            ASSERT_TRUE(fails_with(megaaot_launch_part(graph, 0, stream), MEGAAOT_INVALID, odd));
            expect_state(7, 8, 100);
        }
    });
}

TEST_F(RollCallStops, ARankThatStartsAgainAloneIsNotTakenForOneThatGoesOn) {
    for (const float a : {1.0F, 0.0F}) {
        in_ranks(2, [&] {
            setenv("MEGAAOT_CACHE", path(std::to_string(a) + std::to_string(rank)).c_str(), 1);
            join();
            megaaot_graph *graph = enrolled([this] {
                pause("the loader");
                assuming();
                updating();
                sum("w");
            });
            feed(a, 2, 3);
            line_up();
            ASSERT_OK(megaaot_launch_part(graph, 0, stream));
            ASSERT_TRUE(fails_with(megaaot_launch_part(graph, rank ? 0 : 1, stream),
                                   MEGAAOT_INVALID, "a launch of step, as it begins"));
            EXPECT_EQ(get("stats"), all(8));
        });
    }
}

TEST_F(RollCallStops, ALaunchThatOneRankRefusesFailsOnAll) {
    in_ranks(2, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { summing(); });
        if (rank) {
            ASSERT_OK(load());
            ASSERT_OK(megaaot_enroll(bundle, world));
            ASSERT_OK(megaaot_find_graph(bundle, "step", &graph));
            megaaot_set_random(bundle, 5, 100);
        }
        line_up();
        ASSERT_TRUE(fails_with(megaaot_launch(graph, stream), MEGAAOT_INVALID,
                               "rank 1 of 'world': the input 'a' has not been written"));
        expect_state(7, 8, 100);
        feed(1, 2, 3);
        ASSERT_OK(megaaot_launch(graph, stream));
        expect_state(6, 16, 112);
    });
}

// The others have gone on, so that rank's next launch would meet them in the midst of this one.
TEST_F(RollCallStops, AFailureRightAfterARollCallBreaksTheCommunicator) {
    in_ranks(2, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { assuming(), updating(), sum("w"); });
        line_up();
        if (rank) fake.failing_function = "cuGraphLaunch";
        EXPECT_EQ(megaaot_launch(graph, stream), MEGAAOT_ENVIRONMENT);
        EXPECT_EQ(megaaot_communicator_check(world), MEGAAOT_ENVIRONMENT);
        if (rank == 0) expect_state(7, 8, 100);
        end_rank();
    });
}

TEST_F(RollCallStops, ARankThatDiesAfterItsMissLeavesTheOthersTheirState) {
    in_ranks(2, [this] {
        join();
        megaaot_graph *graph = enrolled([this] { summing(); });
        feed(1, rank ? 0 : 2, 3);
        EXPECT_EQ(megaaot_launch(graph, stream), rank ? MEGAAOT_MISS : MEGAAOT_ENVIRONMENT);
        if (rank) raise(SIGKILL);
        expect_state(7, 8, 100);
        end_rank();
    });
}

// A stand-in for a collective that works in place changes nothing, so verification sees none of
// these.
TEST_F(RollCallStops, ACollectiveCannotChangeWhatAMissWouldNotPutBack) {
    alone([this] {
        EXPECT_FAILURE(
            record([this] { sum("w"), assuming(), updating(); }, [this] { undo_stats(); }),
            MEGAAOT_INVALID, "changes the state before the assumption at model.py:2");
        EXPECT_FAILURE(
            record([this] { sum("x"), assuming(), updating(); }, [this] { undo_stats(); }),
            MEGAAOT_INVALID, "changes the input 'x' before the assumption at model.py");
        EXPECT_OK(record([this] { assuming(), sum("x"), updating(); }, [this] { undo_stats(); }));

        const auto late = [this] {
            sum("stats");
            copy("kept", "stats");
            copy("seen_a", "a");
            copy("seen_b", "b");
            assume("seen_a", 1, "model.py:1");
            updating();
        };
        EXPECT_FAILURE(record(late, [this] { undo_stats(); }), MEGAAOT_INVALID,
                       "may change the state before its undo is copied");

        // On rank 1, NCCL writes the second half.
        const auto scatter = [this] {
            copy("kept", "w");
            megaaot_collective half = {"reduce_scatter", "f32", data("w"), BYTES / 2,
                                       nullptr,          "w",   data("w"), BYTES};
            half.ranks = 2;
            if (is_capturing) megaaot_record_for_any_rank(recording);
            EXPECT_OK(megaaot_mark_collective(recording, &half, sizeof half, stream));
            copy("seen_a", "a");
            copy("seen_b", "b");
            assume("seen_a", 1, "model.py:1");
            updating();
        };
        const auto undoing = [this](size_t bytes) {
            return [=] { megaaot_record_undo(recording, data("w"), data("kept"), bytes); };
        };
        EXPECT_FAILURE(record(scatter, undoing(BYTES / 2)), MEGAAOT_INVALID, "changes the state");
        EXPECT_OK(record(scatter, undoing(BYTES)));
    });
}

TEST_F(RollCallStops, RanksThatLoadTogetherRefuseAnAssumptionAfterACollective) {
    in_ranks(2, [this] {
        record_or_throw([this] { summing(); });
        join();
        megaaot_request_free(request);
        megaaot_request_from_arena("stops", "source", 6, arena, &request);
        megaaot_request_dim(request, "recording", rank);
        megaaot_request_communicator(request, nullptr, world);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "ask for a roll call");
    });
}

// The fake NCCL refuses a buffer that lies in two pieces of memory, where a real one may misread
// it.
TEST_F(RollCallStops, ScratchThatWasReleasedBeforeEnrollingComesBackInOnePiece) {
    in_ranks(2, [this] {
        join();
        record_or_throw([this] { assuming(), updating(); });
        ready();
        char *across = nullptr;
        record_or_throw([&] {
            assuming();
            updating();
            if (is_capturing)
                across = static_cast<char *>(megaaot_scratch_alloc(ARENA_PAGE_BYTES, 0, nullptr)) +
                         ARENA_PAGE_BYTES - (64 << 10);
            EXPECT_EQ(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(across), 0, 64 << 10, stream),
                      0);
            const megaaot_collective total = {"sum", "f32", across, 64 << 10, nullptr, "zeros"};
            EXPECT_OK(megaaot_mark_collective(recording, &total, sizeof total, stream));
        });
        megaaot_graph *graph = ready();
        ASSERT_OK(megaaot_arena_release_scratch(arena));
        ASSERT_OK(megaaot_enroll(bundle, world));
        ASSERT_OK(megaaot_arena_release_scratch(arena));
        // The smaller bundle takes its part of the scratch first.
        ASSERT_OK(megaaot_write_tensor(others.front(), "a", all(1).data(), BYTES, stream));
        feed(1, 2, 3);
        line_up();
        ASSERT_OK(megaaot_launch(graph, stream));
        expect_state(3, 3, 112);
    });
}

TEST_F(RollCallStops, WithoutTakingTurnsRanksRecordOneKeyAtOnce) {
    in_ranks(2, [this] {
        megaaot_request_from_arena("stops", "source", 6, arena, &request);
        megaaot_request_option(request, "cache", path("both").c_str());
        megaaot_request_option(request, "take_turns", "sometimes");
        EXPECT_FAILURE(megaaot_record_begin(request, arena, &recording), MEGAAOT_INVALID,
                       "'sometimes'");
        // Rank 0 holds the key's lease from before rank 1 begins until after it has ended.
        megaaot_request_option(request, "take_turns", rank ? "0" : "1");
        if (rank) line_up();
        EXPECT_OK(megaaot_record_begin(request, arena, &recording));
        EXPECT_NE(recording, nullptr);
        if (rank == 0) line_up(), line_up();
        EXPECT_OK(megaaot_record_free(recording));
        if (rank) line_up();
    });
}
