// Recordings with a saved area, on the fake driver.
#include <cstring>
#include <utility>

#include "tests/record/watching_fixture.h"

namespace {

constexpr int64_t FOUR[] = {4};
constexpr size_t BYTES = 16;
using Floats = std::vector<float>;

} // namespace

// The forward graph returns its input and saves it. The backward graph returns what was saved.
class Saved : public Watching {
protected:
    void SetUp() override {
        ASSERT_NO_FATAL_FAILURE(Watching::SetUp());
        ASSERT_OK(megaaot_arena_create(MEGAAOT_ANY_SLOT, nullptr, 0, sizeof x, &arena));
    }

    void TearDown() override {
        EXPECT_OK(megaaot_record_free(recording));
        for (megaaot_bundle *layer : layers) megaaot_unload(layer);
        megaaot_arena_free(arena);
        Watching::TearDown();
    }

    float *floats(const void *data) {
        return reinterpret_cast<float *>(fake.bytes_at(reinterpret_cast<CUdeviceptr>(data), BYTES));
    }

    static void add_copy(CUgraph_st *graph, const void *to, const void *from) {
        CUDA_MEMCPY3D copy = {};
        copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = reinterpret_cast<CUdeviceptr>(from);
        copy.dstDevice = reinterpret_cast<CUdeviceptr>(to);
        copy.WidthInBytes = BYTES;
        copy.Height = copy.Depth = 1;
        CUgraphNode node;
        ASSERT_EQ(cuGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy, nullptr), 0);
    }

    megaaot_status begin(int area, const std::string &source = "layer") {
        megaaot_record_free(std::exchange(recording, nullptr));
        megaaot_request_free(request);
        megaaot_request_from_arena("layer", source.data(), source.size(), arena, &request);
        if (area != NO_AREA) megaaot_request_saved_area(request, area);
        return megaaot_record_begin(request, arena, &recording);
    }

    megaaot_status finish() {
        x = {"x", "input", "f32", 1, FOUR, nullptr, nullptr, 0};
        if (saves_input) x.data = megaaot_saved_alloc(BYTES, 0, nullptr);
        y = {"y", "output", "f32", 1, FOUR, nullptr, megaaot_saved_alloc(BYTES, 0, nullptr), 0};
        back = {"back", "output", "f32", 1, FOUR, nullptr, nullptr, 0};
        for (megaaot_tensor *one : {&x, &y, &back})
            megaaot_record_tensor(recording, one, sizeof *one);
        void *kept = allocate_kept(BYTES, 0, nullptr);
        CUgraph_st forward, backward;
        add_copy(&forward, y.data, x.data);
        CUstream_st capturing = {&forward, {}};
        if (pauses) megaaot_mark_pause(recording, "the host", &capturing);
        add_copy(&forward, kept, x.data);
        if (spoils_input) add_copy(&forward, x.data, back.data);
        add_copy(&backward, back.data, saves_input ? x.data : kept);
        megaaot_record_graph(recording, "forward", &forward);
        megaaot_record_graph(recording, second_name, &backward);
        const auto make_inputs = [](const megaaot_call *call, void *user) {
            auto *self = static_cast<Saved *>(user);
            for (int i = 0; i < 4 && std::string(call->graph) == "forward"; i++)
                self->floats(self->x.data)[i] = static_cast<float>(10 * call->round + i);
            return 0;
        };
        const auto run_plain = [](const megaaot_call *call, void *user) {
            auto *self = static_cast<Saved *>(user);
            const bool is_forward = std::string(call->graph) == "forward";
            std::memcpy(self->floats((is_forward ? self->y : self->back).data),
                        self->floats((is_forward ? self->x : self->y).data), BYTES);
            return 0;
        };
        SavedFailure saved;
        failure_save(&saved, static_cast<Status>(
                                 megaaot_record_finish(recording, make_inputs, run_plain, this)));
        EXPECT_OK(megaaot_record_free(std::exchange(recording, nullptr)));
        return static_cast<megaaot_status>(failure_restore(&saved));
    }

    megaaot_bundle *layer(int area, const std::string &source = "layer") {
        EXPECT_OK(begin(area, source));
        EXPECT_OK(finish());
        EXPECT_OK(megaaot_load(request, &layers.emplace_back()));
        return layers.back();
    }

    static megaaot_status run(megaaot_bundle *layer, const char *name, float input = 0) {
        megaaot_graph *graph = nullptr;
        EXPECT_OK(megaaot_write_tensor(layer, "x", Floats(4, input).data(), BYTES, nullptr));
        EXPECT_OK(megaaot_find_graph(layer, name, &graph));
        return megaaot_launch(graph, nullptr);
    }

    static constexpr int NO_AREA = -100;
    megaaot_tensor x = {}, y = {}, back = {};
    megaaot_arena *arena = nullptr;
    megaaot_recording *recording = nullptr;
    std::list<megaaot_bundle *> layers;
    decltype(&megaaot_saved_alloc) allocate_kept = megaaot_saved_alloc;
    bool saves_input = false, spoils_input = false, pauses = false;
    const char *second_name = "backward";
};

TEST_F(Saved, EachLayerKeepsItsOwnValuesWhileOthersRunAndAreRecorded) {
    megaaot_bundle *first = layer(0);
    ASSERT_OK(run(first, "forward", 1));
    megaaot_bundle *second = layer(ARENA_SAVED_AREAS - 1);
    EXPECT_STRNE(megaaot_bundle_key(first), megaaot_bundle_key(second));
    ASSERT_OK(run(second, "forward", 2));
    ASSERT_OK(megaaot_arena_release_scratch(arena));
    ASSERT_OK(run(second, "backward"));
    EXPECT_EQ(floats(back.data)[3], 2);
    ASSERT_OK(run(first, "backward"));
    EXPECT_EQ(floats(back.data)[3], 1);
}

TEST_F(Saved, ABackwardGraphRunsOnlyOnWhatItsOwnForwardGraphHasJustSaved) {
    const char *cause = "it reads what 'forward' saves";
    megaaot_bundle *first = layer(3);
    EXPECT_FAILURE(run(first, "backward"), MEGAAOT_INVALID, cause);
    ASSERT_OK(run(first, "forward"));
    megaaot_bundle *rival = layer(3, "another shape");
    EXPECT_FAILURE(run(first, "backward"), MEGAAOT_INVALID, cause);
    ASSERT_OK(run(first, "forward"));
    ASSERT_OK(run(rival, "forward"));
    EXPECT_FAILURE(run(first, "backward"), MEGAAOT_INVALID, cause);
    EXPECT_OK(run(rival, "backward"));
    EXPECT_FAILURE(run(rival, "backward"), MEGAAOT_INVALID, cause);
}

TEST_F(Saved, AnInputInTheAreaLastsUntilAnotherBundleWritesThere) {
    saves_input = true;
    megaaot_bundle *other = layer(1), *rival = layer(0, "another shape"), *first = layer(0);
    const auto backward = [&] {
        megaaot_graph *graph = nullptr;
        EXPECT_OK(megaaot_write_tensor(first, "x", x.data, BYTES, nullptr));
        EXPECT_OK(megaaot_find_graph(first, "backward", &graph));
        return megaaot_launch(graph, nullptr);
    };
    ASSERT_OK(run(first, "forward", 1));
    ASSERT_OK(run(other, "forward", 2));
    ASSERT_OK(backward());
    EXPECT_EQ(floats(back.data)[3], 1);
    ASSERT_OK(run(first, "forward", 3));
    ASSERT_OK(megaaot_write_tensor(rival, "x", Floats(4, 4).data(), BYTES, nullptr));
    EXPECT_FAILURE(backward(), MEGAAOT_INVALID, "it reads what 'forward' saves");
    ASSERT_OK(run(first, "forward", 5));
    EXPECT_FAILURE(run(first, "backward", 6), MEGAAOT_INVALID, "it reads what 'forward' saves");
}

TEST_F(Saved, AnInputIsLostToABundleOfAnotherSlotToo) {
    saves_input = true;
    megaaot_bundle *first = layer(0);
    megaaot_arena_free(arena);
    ASSERT_OK(megaaot_arena_create(1, nullptr, 0, sizeof x, &arena));
    megaaot_bundle *rival = layer(0);
    megaaot_graph *graph = nullptr;
    ASSERT_OK(megaaot_write_tensor(first, "x", Floats(4, 1).data(), BYTES, nullptr));
    ASSERT_OK(run(rival, "forward", 2));
    ASSERT_OK(megaaot_find_graph(first, "forward", &graph));
    EXPECT_FAILURE(megaaot_launch(graph, nullptr), MEGAAOT_INVALID, "'x' has not been written");
}

TEST_F(Saved, AForwardGraphThatPausesMustFinishWithItsAreaUntouched) {
    pauses = true;
    megaaot_bundle *first = layer(0);
    megaaot_graph *forward = nullptr;
    ASSERT_OK(megaaot_find_graph(first, "forward", &forward));
    const auto part = [&](size_t index) {
        EXPECT_OK(megaaot_write_tensor(first, "x", Floats(4, 1).data(), BYTES, nullptr));
        return megaaot_launch_part(forward, index, nullptr);
    };
    ASSERT_OK(part(0));
    EXPECT_FAILURE(run(first, "backward"), MEGAAOT_INVALID, "it reads what 'forward' saves");
    EXPECT_FAILURE(part(1), MEGAAOT_INVALID, "start with part 0");
    for (const size_t index : {0, 1}) ASSERT_OK(part(index));
    EXPECT_OK(run(first, "backward"));

    pauses = false;
    megaaot_arena_free(arena);
    ASSERT_OK(megaaot_arena_create(1, nullptr, 0, sizeof x, &arena));
    megaaot_bundle *rival = layer(0);
    ASSERT_OK(part(0));
    ASSERT_OK(run(rival, "forward"));
    EXPECT_FAILURE(part(1), MEGAAOT_INVALID, "another bundle has used its memory");
}

TEST_F(Saved, AForwardGraphThatSpoilsItsInputIsRefused) {
    saves_input = spoils_input = true;
    ASSERT_OK(begin(0));
    EXPECT_FAILURE(finish(), MEGAAOT_INVALID, "output 'back' of call 2 has a NaN");
}

TEST_F(Saved, WhatIsLeftInScratchIsRefused) {
    allocate_kept = megaaot_scratch_alloc;
    ASSERT_OK(begin(0));
    EXPECT_FAILURE(finish(), MEGAAOT_INVALID, "output 'back' of call 2 has a NaN");
    EXPECT_EQ(load(), MEGAAOT_MISS);
}

TEST_F(Saved, MistakesInTheCallsAreNamed) {
    for (const int area : {-1, int{ARENA_SAVED_AREAS}})
        EXPECT_FAILURE(begin(area), MEGAAOT_INVALID, "saved areas go from 0 to 255");
    ASSERT_OK(begin(NO_AREA));
    EXPECT_EQ(megaaot_saved_alloc(BYTES, 0, nullptr), nullptr);
    EXPECT_NE(std::strstr(megaaot_last_error(), "megaaot_request_saved_area"), nullptr);
    ASSERT_OK(begin(0));
    EXPECT_EQ(megaaot_saved_alloc(SIZE_MAX, 0, nullptr), nullptr);
    EXPECT_NE(std::strstr(megaaot_last_error(), "can save at most 16 GiB"), nullptr);
    second_name = "gradients";
    EXPECT_FAILURE(finish(), MEGAAOT_INVALID, "needs just the graphs 'forward' and 'backward'");
}

TEST_F(Saved, AnAreaWhoseAddressesAreTakenFailsTheLoadAndLeaksNothing) {
    ASSERT_OK(begin(7));
    ASSERT_OK(finish());
    fake.reserved.insert(ARENA_SAVED(7));
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "something else in this process has the addresses");
    fake.reserved.erase(ARENA_SAVED(7));
    EXPECT_OK(load());
}
