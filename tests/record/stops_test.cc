// Stops on the fake driver: what is refused, what a launch asks of the driver, and its failures.
#include <thread>

#include "tests/fake/allocations.h"
#include "tests/fake/driver.h"
#include "tests/fake/nccl.h"
#include "tests/record/stops_fixture.h"

class FakeStops : public Stops {
protected:
    FakeStops() {
        at_the_end = [this] {
            EXPECT_EQ(fake.live_objects(), 0U);
            EXPECT_EQ(fake.misuses, 0);
            EXPECT_EQ(fake_nccl().mismatches, 0);
        };
    }

    void expect_refused(
        const std::string &cause, const std::function<void()> &step,
        const std::function<void()> &after_graph = [] {}) {
        EXPECT_FAILURE(record(step, after_graph), MEGAAOT_INVALID, cause);
    }

    void cut(const char *name) {
        const megaaot_tensor tensor = described(name, nullptr, data(name));
        EXPECT_OK(megaaot_mark_cut(recording, &tensor, 1, sizeof tensor, stream));
    }

    FakeDriver &fake = fake_driver();
};

TEST_F(FakeStops, AnAssumptionCannotFollowWhatAMissCouldNotTakeBack) {
    alone([this] {
        expect_refused("the assumption at model.py:1 follows a collective",
                       [this] { average("w"), assuming(); });
        expect_refused("the assumption at model.py:1 follows the pause for the optimizer",
                       [this] { copy("out", "w"), pause("the optimizer"), assuming(); });
        expect_refused("it changes 'x' before the assumption at model.py:1", [this] {
            copy("x", "w");
            copy("seen_a", "a");
            assume("seen_a", 1, "model.py:1");
        });
        expect_refused("it changes 'w' before the assumption at in between", [this] {
            copy("out", "w");
            copy("w", "x");
            copy("seen_a", "a");
            assume("seen_a", 1, "in between");
            copy("w", "out");
            assume("seen_a", 1, "when it is back");
        });
    });
}

// The state starts as zeros, so the first call's zeroing changes nothing.
TEST_F(FakeStops, AChangeThatShowsOnlyInALaterCallIsRefused) {
    alone([this] {
        expect_refused("it changes 'stats' before the assumption at model.py:1", [this] {
            device.driver.cuMemsetD32Async(at("stats"), 0, 4, stream);
            copy("seen_a", "a");
            assume("seen_a", 1, "model.py:1");
            copy("stats", "x");
        });
    });
}

TEST_F(FakeStops, AnUndoMustHoldAllThatChangesFromTheFirstAssumptionToTheLast) {
    alone([this] {
        const auto undo = [this] { undo_stats(); };
        const auto ask = [this](const char *what) {
            copy("seen_a", "a"), assume("seen_a", 1, what);
        };
        const std::string cause =
            "its undo copies would not put 'stats' back if the assumption at ";
        expect_refused(
            cause + "late", [&] { copy("stats", "x"), copy("kept", "stats"), ask("late"); }, undo);
        expect_refused(cause + "early", [&] { ask("early"), assuming(); }, undo);
        expect_refused(
            cause + "reused", [&] { assuming(), copy("kept", "x"), ask("reused"); }, undo);
        expect_refused(
            cause + "model.py:2", [this] { assuming(); },
            [this] { megaaot_record_undo(recording, data("stats"), data("kept"), 12); });
        EXPECT_OK(record([this] { assuming(); },
                         [this] {
                             for (const size_t offset : {0, 8})
                                 megaaot_record_undo(recording,
                                                     static_cast<char *>(data("stats")) + offset,
                                                     static_cast<char *>(data("kept")) + offset, 8);
                         }));
    });
}

TEST_F(FakeStops, NoiseAtACutIsNoChangeOfTheGraphs) {
    alone([this] {
        ASSERT_OK(record([this] { cut("w"), assuming(), cut("stats"), updating(), cut("w"); },
                         [this] { undo_stats(); }));
        ASSERT_OK(megaaot_launch(ready(), stream));
        expect_state(3, 3, 112);
    });
}

TEST_F(FakeStops, AnAssumedOutputIsVerifiedAndMustBeFinal) {
    alone([this] {
        expect_refused("it writes 'seen_a' after the assumption at model.py:1", [this] {
            copy("out", "w");
            assume("seen_a", 1, "model.py:1");
            copy("seen_a", "a");
        });
        expect_refused("output 'seen_a' of call 1 differs", [this] {
            copy("seen_a", is_capturing ? "a" : "b");
            assume("seen_a", 1, "model.py:1");
        });
    });
}

TEST_F(FakeStops, MistakesInTheCallsAreNamed) {
    alone([this] {
        const auto step = [this] { assuming(); };
        for (const char *name : {"absent", "a"})
            expect_refused("is about '" + std::string(name) + "', which is not an output",
                           [&] { updating(), assume(name, 1, "here"); });
        expect_refused("the assumption at here gives 4 bytes, and 'out' has 16", [this] {
            updating();
            megaaot_mark_assumption(recording, "out", "1234", 4, "here", stream);
        });
        expect_refused("was given NULL", [this] { updating(), pause(nullptr); });
        expect_refused("must all lie in the arena's state", step,
                       [this] { megaaot_record_undo(recording, data("x"), data("kept"), BYTES); });
        expect_refused("their copy in this recording's scratch", step,
                       [this] { megaaot_record_undo(recording, data("stats"), data("w"), BYTES); });
        expect_refused("give the graph before what it can undo",
                       [this] { assuming(), undo_stats(); });
        expect_refused(
            "the pause 'lost' was marked in a graph that was never given", [this] { updating(); },
            [this] {
                CUgraph_st other;
                CUstream_st capturing = {&other, {}};
                megaaot_mark_pause(recording, "lost", &capturing);
            });
    });
}

TEST_F(FakeStops, AssumptionsAtOnePlaceShareAWaitAndMayComeFromAnyThread) {
    alone([this] {
        const auto calls_of_launch = [this](int assumptions) {
            EXPECT_OK(record([&] {
                copy("seen_a", "a");
                copy("seen_b", "b");
                if (assumptions > 0) std::thread([this] { assume("seen_a", 1, "one"); }).join();
                if (assumptions > 1) assume("seen_b", 2, "two");
            }));
            megaaot_graph *graph = ready();
            fake.calls = 0;
            EXPECT_OK(megaaot_launch(graph, stream));
            return std::pair{fake.calls, graph};
        };
        const long plain = calls_of_launch(0).first;
        EXPECT_EQ(calls_of_launch(1).first, plain + 2) << "a copy and a wait";
        const auto [calls, graph] = calls_of_launch(2);
        EXPECT_EQ(calls, plain + 3);
        put("b", all(0));
        EXPECT_FAILURE(megaaot_launch(graph, stream), MEGAAOT_MISS, "at two it assumes");
        EXPECT_EQ(megaaot_failed_assumption(graph), 1);
    });
}

TEST_F(FakeStops, PartsGoInOrderOnOneStreamAndMayStartAgain) {
    alone([this] {
        ASSERT_OK(record([this] { copy("out", "w"), pause("one"), pause("two"), copy("w", "x"); }));
        megaaot_graph *graph = ready();
        const auto part = [&](size_t index) { return megaaot_launch_part(graph, index, stream); };
        EXPECT_FAILURE(part(1), MEGAAOT_INVALID, "part 1 is out of turn; start with part 0");
        ASSERT_OK(part(0));
        EXPECT_FAILURE(part(2), MEGAAOT_INVALID, "launch part 1, or start again with part 0");
        EXPECT_FAILURE(part(3), MEGAAOT_INVALID, "'step' has no part 3");
        EXPECT_FAILURE(megaaot_launch_part(graph, 1, nullptr), MEGAAOT_INVALID, "another stream");
        ASSERT_OK(part(1));
        for (const size_t index : {0, 1}) ASSERT_OK(part(index));
        expect_state(7, 8, 124);
        ASSERT_OK(part(2));
        expect_state(3, 8, 124);
        EXPECT_FAILURE(part(2), MEGAAOT_INVALID, "start with part 0");
    });
}

TEST_F(FakeStops, ScratchThatIsLostInAPauseIsNoticedThoughTheInputsAreWrittenAgain) {
    alone([this] {
        ASSERT_OK(record([this] { updating(); }));
        ready();
        ASSERT_OK(record([this] { copy("kept", "x"), pause("the optimizer"), copy("w", "kept"); }));
        megaaot_graph *graph = ready();
        const std::function<void()> intrusions[] = {
            [this] { megaaot_write_tensor(others.back(), "x", all(0).data(), BYTES, stream); },
            [this] { megaaot_arena_release_scratch(arena); }};
        for (const auto &intrude : intrusions) {
            for (const bool writes_again : {false, true}) {
                feed(1, 2, 3);
                ASSERT_OK(megaaot_launch_part(graph, 0, stream));
                intrude();
                if (writes_again) feed(1, 2, 3);
                EXPECT_FAILURE(megaaot_launch_part(graph, 1, stream), MEGAAOT_INVALID,
                               "or that was released, during the pause for the optimizer");
                EXPECT_EQ(get("w"), all(7));
            }
        }
        for (const size_t part : {0, 1}) ASSERT_OK(megaaot_launch_part(graph, part, stream));
        EXPECT_EQ(get("w"), all(3));
    });
}

TEST_F(FakeStops, AGraphWithNoStopIsOnePartAndWaitsForNothing) {
    alone([this] {
        ASSERT_OK(record([this] { updating(); }, [this] { undo_stats(); }));
        megaaot_graph *graph = ready();
        EXPECT_EQ(fake.executables.size(), 1U);
        EXPECT_TRUE(fake.pinned.empty());
        EXPECT_EQ(megaaot_pause_name(graph, 0), nullptr);
        fake.has_faulted = true;
        EXPECT_OK(megaaot_check_assumptions(graph, stream));
        EXPECT_OK(megaaot_launch_part(graph, 0, stream));
        fake.has_faulted = false;
        expect_state(3, 8, 112);
        EXPECT_FAILURE(megaaot_launch_part(graph, 1, stream), MEGAAOT_INVALID, "has no part 1");
    });
}

TEST_F(FakeStops, ARecordingIsOneBlockWhoseAssumptionsAreChecked) {
    alone([this] {
        ASSERT_OK(record([this] { assuming(), updating(); }, [this] { undo_stats(); }));
        megaaot_graph *graph = ready("off");
        EXPECT_STREQ(megaaot_block_name(graph, 0), "");
        EXPECT_EQ(megaaot_block_name(graph, 1), nullptr);
        put("b", all(0));
        EXPECT_EQ(megaaot_launch_block(graph, 0, stream), MEGAAOT_MISS);
        put("b", all(2));
        ASSERT_OK(megaaot_launch_block(graph, 0, stream));
        expect_state(3, 3, 112);
        megaaot_request_option(request, "graphs", "block");
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "it is a recording, which has no layers");
    });
}

TEST_F(FakeStops, RanksMustPauseBetweenTheSameCollectivesAndMayDifferInTheirAssumptions) {
    in_ranks(2, [this] {
        join();
        ASSERT_OK(record([this] {
            average("w");
            if (rank) pause("the optimizer");
            average("stats");
        }));
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, "collectives 0 to 0 of step in one block");
        ASSERT_OK(record([this] {
            copy("seen_a", "a");
            if (rank) assume("seen_a", 1, "model.py:1");
            average("w");
            average("stats");
        }));
        EXPECT_OK(megaaot_launch(ready(), stream));
        EXPECT_OK(megaaot_meet(world, nullptr, 0));
    });
}

// A failure must never pass for a miss, after which the trainer trusts its state.
TEST_F(FakeStops, EachDriverCallAndAllocationOfALoadAndAMissFailsInTurn) {
    alone([this] {
        ASSERT_OK(record([this] { assuming(), updating(); }, [this] { undo_stats(); }));
        for (const bool is_driver : {true, false}) {
            for (const bool is_load : {true, false}) {
                for (long number = 1;; number++) {
                    megaaot_graph *graph = ready();
                    put("b", all(0));
                    fake.calls = 0;
                    fake.failing_call = is_driver ? number : 0;
                    fail_allocation(is_driver ? 0 : number);
                    const megaaot_status status = is_load ? load() : megaaot_launch(graph, stream);
                    const bool failed = is_driver ? fake.calls >= number : allocation_has_failed();
                    fail_allocation(fake.failing_call = 0);
                    EXPECT_TRUE(status == (is_load ? MEGAAOT_OK : MEGAAOT_MISS) ||
                                (failed && status == MEGAAOT_ENVIRONMENT))
                        << megaaot_last_error();
                    if (status == MEGAAOT_MISS) expect_state(7, 8, 100);
                    megaaot_unload(std::exchange(bundle, nullptr));
                    if (!failed) break;
                }
            }
        }
    });
}
