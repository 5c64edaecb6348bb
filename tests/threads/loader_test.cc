// The trainer's threads in the loader and the recorder. The fake driver maps nothing at the arena's
// addresses, which are TSan's own. Its one lock orders the threads at each driver call, so TSan
// sees only the races that lie between two such calls.
#include <set>

#include "megaaot_aot.h"
#include "tests/loader/fake_fixture.h"
#include "tests/threads/race.h"

extern "C" {
#include "aot/record/allocator.h"
#include "aot/record/verify/transfer.h"
}

class LoaderThreads : public FakeLoadingTest {
protected:
    void enter() const { ASSERT_EQ(cuCtxSetCurrent(device.context), CUDA_SUCCESS); }

    Arena *join(int slot, bool must_be_new) {
        Arena *arena = nullptr;
        EXPECT_OK(arena_join(&device, {slot, {{1}}, ARENA_PAGE_BYTES, 0, must_be_new}, &arena));
        return arena;
    }

    static void load_and_launch(const megaaot_request *asked) {
        megaaot_bundle *own;
        megaaot_graph *graph;
        ASSERT_OK(megaaot_load(asked, &own));
        ASSERT_OK(megaaot_find_graph(own, "step", &graph));
        EXPECT_OK(megaaot_launch(graph, nullptr));
        megaaot_unload(own);
    }
};

// All start from an empty local tier, and so race to make it and to fill it from the shared one.
TEST_F(LoaderThreads, LoadOneRequestAndTheirOwnIntoOneCache) {
    ask_regression();
    megaaot_request_option(request, "events", path("events").c_str());
    race(6, [&](int thread) {
        enter();
        megaaot_request *own;
        ASSERT_OK(megaaot_request_from_lock(BUNDLES "/regression.lock", &own));
        megaaot_request_option(own, "cache", path("cache").c_str());
        megaaot_request_option(own, "shared", BUNDLES "/shared");
        megaaot_request_dim(own, "batch", 1797);
        for (int round = 0; round < 4; round++)
            load_and_launch((thread + round) % 2 ? own : request);
        megaaot_request_dim(own, "batch", 1000 + thread);
        megaaot_bundle *missed;
        EXPECT_FAILURE(megaaot_load(own, &missed), MEGAAOT_MISS, std::to_string(1000 + thread));
        megaaot_request_free(own);
    });
    EXPECT_EQ(fake.launches.size(), 6U * 4);
}

TEST_F(LoaderThreads, JoinAndLeaveArenasAndTheirPages) {
    race(4, [&](int thread) {
        enter();
        for (uint64_t round = 1; round <= 6; round++) {
            Arena *shared = join(5, false), *own = join(ARENA_ANY_SLOT, true);
            ASSERT_TRUE(shared && own);
            EXPECT_NE(own, shared);
            EXPECT_OK(
                arena_need(shared, &shared->scratch, (round + thread) % 3 * ARENA_PAGE_BYTES));
            EXPECT_OK(arena_join_pages(&device, ARENA_CONSTANTS, ARENA_PAGE_BYTES));
            arena_leave(own);
            arena_leave(shared);
            arena_leave_pages(ARENA_CONSTANTS, ARENA_PAGE_BYTES);
        }
    });
}

// As PyTorch's threads for the forward and the backward do.
TEST_F(LoaderThreads, TheRecordersAllocatorGivesEachItsOwnMemory) {
    constexpr size_t THREADS = 4, ROUNDS = 50, BYTES = 512;
    Arena *arena = join(ARENA_ANY_SLOT, true);
    ASSERT_OK(allocator_begin(arena));
    std::vector<void *> given(THREADS * ROUNDS);
    race(THREADS, [&](int thread) {
        enter();
        for (size_t round = 0; round < ROUNDS; round++) {
            given[thread * ROUNDS + round] = megaaot_scratch_alloc(BYTES, 0, nullptr);
            EXPECT_GE(allocator_scratch_used(), (round + 1) * BYTES);
            if (round % 25) continue;
            void *constant = megaaot_constant_alloc(BYTES, 0, nullptr);
            EXPECT_NE(constant, nullptr);
            megaaot_alloc_free(constant, BYTES, 0, nullptr);
        }
    });
    EXPECT_EQ(std::set<void *>(given.begin(), given.end()).size(), given.size());
    EXPECT_EQ(allocator_scratch_used(), given.size() * BYTES);
    allocator_end();
    arena_leave(arena);
}

// Python's collector frees the last recording's tensors on whichever thread it happens to run.
TEST_F(LoaderThreads, MemoryIsFreedWhileTheNextRecordingBegins) {
    Arena *arena = join(ARENA_ANY_SLOT, true);
    ASSERT_OK(allocator_begin(arena));
    void *scratch = megaaot_scratch_alloc(1, 0, nullptr),
         *constant = megaaot_constant_alloc(1, 0, nullptr);
    allocator_end();
    race(2, [&](int thread) {
        enter();
        for (int round = 0; round < 20; round++) {
            if (thread == 0) {
                megaaot_alloc_free(round == 10 ? constant : scratch, 1, 0, nullptr);
                continue;
            }
            EXPECT_OK(allocator_begin(arena));
            allocator_end();
        }
    });
    arena_leave(arena);
}

TEST_F(LoaderThreads, ATransferDoesEachPieceOnceAndKeepsTheFirstFailure) {
    std::vector<int> counts(200);
    Transfers transfers = {&device, nullptr};
    transfers_pin(&transfers);
    ASSERT_NE(transfers.pinned, nullptr);
    ASSERT_OK(transfer_each(
        &transfers, counts.size(),
        [](void *context, size_t index, uint8_t *buffer) {
            buffer[0] = static_cast<uint8_t>(index);
            std::this_thread::yield();
            static_cast<int *>(context)[index] += buffer[0] == index;
            return STATUS_OK;
        },
        counts.data()));
    EXPECT_EQ(counts, std::vector<int>(200, 1)) << "each thread has a buffer of its own";
    transfers_unpin(&transfers);
    const auto fail = [](void *, size_t index, uint8_t *) {
        std::this_thread::yield();
        return FAILURE(STATUS_MISS, "piece %zu failed", index);
    };
    EXPECT_FAILURE(transfer_each(&transfers, 200, fail, nullptr), STATUS_MISS, " failed");
}
