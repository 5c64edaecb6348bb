// Verifying a step that marks a cut before its update.
#include <cmath>
#include <set>

#include "tests/record/recorder_fixture.h"

// The step's gradient is a copy of its input, and its update makes that the weights.
class CutRecorder : public Recorder {
protected:
    void SetUp() override {
        Recorder::SetUp();
        ASSERT_EQ(cuStreamCreate(&stream, 0), 0);
        own = allocate(BYTES);
        after_plain = [this] {
            std::memcpy(floats(own), floats(x.data), BYTES);
            before_cut(floats(own));
            if (cuts_plainly) cut(own);
            std::memcpy(floats(w.data), floats(own), BYTES);
            after_cut(floats(w.data));
            calls++;
        };
    }

    void TearDown() override {
        cuStreamDestroy(stream);
        Recorder::TearDown();
    }

    megaaot_status cut(void *gradient) {
        const megaaot_tensor tensor = vector_of("w.grad", nullptr, gradient);
        return megaaot_mark_cut(recording, &tensor, 1, sizeof tensor, stream);
    }

    // The graph's gradient lies in scratch, and the plain step's in memory of its own.
    void capture(const std::function<void(void *)> &at_cut) {
        ASSERT_OK(begin());
        graph = {};
        void *gradient = megaaot_scratch_alloc(BYTES, 0, nullptr);
        CUgraph captured;
        cuStreamBeginCaptureToGraph(stream, &graph, nullptr, nullptr, 0, {});
        cuMemcpyAsync(at(out.data), at(w.data), BYTES, stream);
        cuMemcpyAsync(at(gradient), at(x.data), BYTES, stream);
        at_cut(gradient);
        cuMemcpyAsync(at(w.data), at(gradient), BYTES, stream);
        cuStreamEndCapture(stream, &captured);
    }

    void capture() {
        capture([this](void *gradient) { EXPECT_OK(cut(gradient)); });
    }

    // The gradient's last bits go one way in one trial, and the other way in the next.
    void make_gradients_vary() {
        before_cut = [this](float *gradient) { gradient[3] += calls % 6 < 3 ? 4e-6F : -4e-6F; };
    }

    CUstream stream = nullptr;
    void *own = nullptr;
    int calls = 0;
    bool cuts_plainly = true;
    std::function<void(float *)> before_cut = [](float *) {}, after_cut = [](float *) {};
};

TEST_F(CutRecorder, TheUpdateGetsTheSameNoiseInEveryTrialAndTheBundleHasNoTraceOfIt) {
    std::set<std::vector<float>> updates;
    make_gradients_vary();
    after_cut = [&](float *weights) { updates.emplace(weights, weights + 4); };
    capture();
    ASSERT_OK(finish());
    EXPECT_EQ(calls, 6);
    EXPECT_EQ(updates.size(), 3U) << "one for each round";

    ASSERT_OK(load());
    ASSERT_EQ(fake.executables.size(), 1U);
    EXPECT_EQ(fake.executables.front().graph.nodes.size(), 3U);
    EXPECT_EQ(fake.executables.front().graph.edges.size(), 2U);
    const float input[] = {1, 2, 3, 4};
    ASSERT_OK(megaaot_write_tensor(bundle, "x", input, BYTES, nullptr));
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("w"), (std::vector<float>{1, 2, 3, 4}));
}

TEST_F(CutRecorder, AWrongGradientIsRefusedThoughNoiseReplacesIt) {
    before_cut = [](float *gradient) { gradient[1] *= 1.0001F; };
    capture();
    expect_refused("'w.grad' of call 1 differs by 0.0001, though the plain step repeats");
}

TEST_F(CutRecorder, ACounterOnTheHostIsRefusedThoughItReachesOnlyTheGradient) {
    before_cut = [this](float *gradient) { gradient[3] *= 1 + 1e-4F * static_cast<float>(calls); };
    capture();
    expect_refused("'w.grad' differs between runs of the plain step far more than between replays");
}

TEST_F(CutRecorder, AnUpdateIsJudgedBitForBitThoughItsGradientsVary) {
    make_gradients_vary();
    after_cut = [&](float *weights) {
        if (calls % 3 == 2) weights[0] = std::nextafter(weights[0], INFINITY);
    };
    capture();
    expect_refused("though the plain step repeats bit for bit there");
}

TEST_F(CutRecorder, AGradientThatIsNotFiniteReachesTheUpdate) {
    before_cut = [](float *gradient) { gradient[0] = NAN; };
    capture();
    expect_refused("'w' has NaNs after the plain step");
}

TEST_F(CutRecorder, MemoryThatATrialDoesNotPutBackGetsNoNoise) {
    std::memcpy(floats(own), start, BYTES);
    capture([&](void *) { EXPECT_OK(cut(own)); });
    after_plain = [&] { cut(own); };
    ASSERT_OK(finish());
    EXPECT_TRUE(same_bytes(floats(own), start));
}

TEST_F(CutRecorder, BothSidesMustMakeTheSameCuts) {
    capture([](void *) {});
    expect_refused("in call 1, the plain step has a cut before the update of 'w.grad'");
    cuts_plainly = false;
    capture();
    expect_refused("in call 1, the graph has a cut before the update of 'w.grad'");
}

TEST_F(CutRecorder, OnlyFloatsWithNoGapsCanBeCut) {
    const int64_t apart[] = {2};
    const megaaot_tensor integers = {"a", nullptr, "i32", 1, FOUR, nullptr, own, 0},
                         strided = {"a", nullptr, "f32", 1, FOUR, apart, own, 0};
    for (const megaaot_tensor &tensor : {integers, strided}) {
        ASSERT_OK(begin());
        EXPECT_FAILURE(megaaot_mark_cut(recording, &tensor, 1, sizeof tensor, stream),
                       MEGAAOT_INVALID, "'a' can't be replaced with noise");
    }
}
