// A step with stops, made of copies. It is recorded and launched on the fake driver or a real one.
#pragma once

#include <dlfcn.h>

#include <list>
#include <map>
#include <utility>

#include "tests/ranks/fixture.h"

using Floats = std::vector<float>;

inline Floats all(float value) { return Floats(4, value); }

// Every tensor is four floats. The state is `w` and `stats`, the inputs are `a`, `b` and `x`, and
// the outputs are `seen_a`, `seen_b` and `out`. Any other name is a temporary in scratch.
class Stops : public RanksTest {
protected:
    static constexpr int64_t FOUR[] = {4};
    static constexpr size_t BYTES = 16;

    // Runs the body in each rank, with an arena.
    void in_ranks(int ranks, const std::function<void()> &body) {
        run(ranks, [&] {
            if (is_fake()) dlopen("tests/fake/libcupti.so.13", RTLD_NOW);
            ASSERT_OK(megaaot_watch_modules());
            megaaot_tensor state[] = {described("stats", "state"), described("w", "parameter")};
            ASSERT_OK(megaaot_arena_create(0, state, 2, sizeof *state, &arena));
            in_state = {{"stats", state[0].data}, {"w", state[1].data}};
            body();
            for (megaaot_bundle *other : others) megaaot_unload(other);
            give_back();
            megaaot_arena_free(arena);
            megaaot_stop_watching();
        });
    }

    void alone(const std::function<void()> &body) { in_ranks(1, body); }

    static megaaot_tensor described(const char *name, const char *role, void *data = nullptr) {
        return {name, role, "f32", 1, FOUR, nullptr, data, 0};
    }

    // These are for a step, which is run both in the capture and plainly.
    void *data(const std::string &name) {
        if (!places.count(name)) places[name] = megaaot_scratch_alloc(BYTES, 0, nullptr);
        return places[name];
    }

    CUdeviceptr at(const std::string &name) { return reinterpret_cast<CUdeviceptr>(data(name)); }

    void copy(const char *to, const char *from) {
        EXPECT_EQ(device.driver.cuMemcpyAsync(at(to), at(from), BYTES, stream), 0);
    }

    void assume(const char *output, float value, const char *what) const {
        megaaot_mark_assumption(recording, output, all(value).data(), BYTES, what, stream);
    }

    void pause(const char *what) const { megaaot_mark_pause(recording, what, stream); }

    void average(const char *name) {
        const megaaot_collective mean = {"average", "f32", data(name), BYTES, nullptr, name};
        megaaot_mark_ready(recording, &mean, sizeof mean, stream);
    }

    // It changes `stats`, which it can undo, and assumes that `a` is 1 and `b` is 2.
    void assuming() {
        copy("kept", "stats");
        copy("stats", "x");
        copy("seen_a", "a");
        assume("seen_a", 1, "model.py:1");
        copy("seen_b", "b");
        assume("seen_b", 2, "model.py:2");
    }

    // It returns the weights, and makes `x` the new ones.
    void updating() {
        copy("out", "w");
        copy("w", "x");
    }

    void undo_stats() { megaaot_record_undo(recording, data("stats"), data("kept"), BYTES); }

    // Records a step that draws 12 random numbers, under a key of its own. `after_graph` comes
    // between giving the graph and finishing.
    megaaot_status
    record(const std::function<void()> &given, const std::function<void()> &after_graph = [] {}) {
        step = given;
        megaaot_request_free(request);
        megaaot_request_from_arena("stops", "source", 6, arena, &request);
        megaaot_request_dim(request, "recording", 10 * recordings++ + rank);
        if (has_roll_call) megaaot_request_roll_call(request);
        if (world && !has_roll_call) megaaot_request_communicator(request, nullptr, world);
        megaaot_status status = megaaot_record_begin(request, arena, &recording);
        if (!status) status = capture_and_finish(after_graph);
        const SavedFailure saved = failure_saved(static_cast<Status>(status));
        EXPECT_OK(megaaot_record_free(std::exchange(recording, nullptr)));
        return static_cast<megaaot_status>(failure_restore(&saved));
    }

    // Loads the last recording, and keeps the bundle before it. The weights are 7, `stats` is 8,
    // the assumptions hold, and the random offset is 100.
    megaaot_graph *ready(const char *mode = "whole") {
        megaaot_graph *graph = nullptr;
        if (bundle) others.push_back(std::exchange(bundle, nullptr));
        megaaot_request_option(request, "graphs", mode);
        if (load() || megaaot_find_graph(bundle, "step", &graph))
            throw std::runtime_error(megaaot_last_error());
        put("w", all(7));
        put("stats", all(8));
        feed(1, 2, 3);
        megaaot_set_random(bundle, 5, 100);
        return graph;
    }

    void feed(float a, float b, float x) const {
        put("a", all(a));
        put("b", all(b));
        put("x", all(x));
    }

    void expect_state(float w, float stats, uint64_t offset) const {
        EXPECT_EQ(get("w"), all(w));
        EXPECT_EQ(get("stats"), all(stats));
        EXPECT_EQ(megaaot_random_offset(bundle), offset);
    }

    megaaot_arena *arena = nullptr;
    megaaot_recording *recording = nullptr;
    std::list<megaaot_bundle *> others;
    bool is_capturing = false, has_roll_call = false;

private:
    megaaot_status capture_and_finish(const std::function<void()> &after_graph) {
        const Driver &driver = device.driver;
        places = in_state;
        for (const char *name : {"a", "b", "x", "seen_a", "seen_b", "out"}) {
            megaaot_tensor tensor = described(name, name[1] ? "output" : "input", data(name));
            megaaot_record_tensor(recording, &tensor, sizeof tensor);
        }
        CUgraph graph;
        EXPECT_EQ(driver.cuGraphCreate(&graph, 0), 0);
        EXPECT_EQ(driver.cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0,
                                                     CU_STREAM_CAPTURE_MODE_RELAXED),
                  0);
        is_capturing = true;
        step();
        is_capturing = false;
        EXPECT_EQ(driver.cuStreamEndCapture(stream, &graph), 0);
        megaaot_record_graph(recording, "step", graph);
        driver.cuGraphDestroy(graph);
        megaaot_record_random(recording, data("seed"), data("offset"), 12);
        after_graph();
        // No assumption holds for these, and verification mustn't mind.
        const auto make_inputs = [](const megaaot_call *call, void *user) {
            auto *self = static_cast<Stops *>(user);
            auto value = static_cast<float>(10 * call->round + 10);
            int failed = 0;
            for (const char *name : {"a", "b", "x"})
                failed |=
                    self->device.driver.cuMemcpyHtoD(self->at(name), all(value++).data(), BYTES);
            return failed;
        };
        const auto run_plain = [](const megaaot_call *, void *user) {
            static_cast<Stops *>(user)->step();
            return 0;
        };
        return megaaot_record_finish(recording, make_inputs, run_plain, this);
    }

    std::function<void()> step;
    std::map<std::string, void *> in_state, places;
    int recordings = 0;
};
