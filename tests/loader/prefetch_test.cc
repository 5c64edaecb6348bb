// Reading a bundle ahead of its load.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>
#include <utility>

#include "tests/loader/fake_fixture.h"

namespace {

using Names = std::vector<std::string>;

class Prefetching : public FakeLoadingTest {
protected:
    // A fork waits for every prefetch.
    void prefetch_and_wait(const char *arch = nullptr) {
        ASSERT_OK(megaaot_prefetch(request, arch));
        ASSERT_EQ(in_child([] { return 0; }), 0);
    }

    void listen() {
        const auto callback = [](const char *name, const char *json, void *user) {
            auto *self = static_cast<Prefetching *>(user);
            EXPECT_EQ(std::this_thread::get_id(), self->own_thread) << name;
            self->events.emplace_back(name);
            if (self->events.back() == "aot_cache_hit") self->hit = json;
        };
        events.clear();
        megaaot_request_on_event(request, callback, this);
    }

    // A prefetch copies its bundle to the local cache, so only a load that used it says this.
    bool came_from_shared() const { return hit.find("/shared/v1/") != std::string::npos; }

    long allocations_of_load() {
        fail_allocation(0);
        EXPECT_OK(load());
        return allocations_made();
    }

    const std::thread::id own_thread = std::this_thread::get_id();
    Names events;
    std::string hit;
};

TEST_F(Prefetching, ItMakesNoDriverCallAndServesOneLoad) {
    ask_regression();
    listen();
    const long calls = fake.calls;
    prefetch_and_wait();
    EXPECT_EQ(fake.calls, calls);
    EXPECT_EQ(events, Names{});
    const long with = allocations_of_load();
    EXPECT_EQ(events, (Names{"aot_cache_hit", "after_load"}));
    EXPECT_TRUE(came_from_shared()) << hit;
    const std::string key = megaaot_bundle_key(bundle);
    megaaot_request_free(std::exchange(request, nullptr));
    EXPECT_OK(launch("step"));

    ask_regression();
    listen();
    EXPECT_GT(allocations_of_load(), with + 20);
    EXPECT_FALSE(came_from_shared());
    EXPECT_EQ(megaaot_bundle_key(bundle), key);
}

TEST_F(Prefetching, ItReturnsWhileTheCacheIsBusyAndTheLoadWaitsForIt) {
    std::filesystem::create_directories(path("cache"));
    const int locked = open(path("cache").c_str(), O_RDONLY | O_CLOEXEC);
    ASSERT_EQ(flock(locked, LOCK_EX), 0);
    ask_regression();
    listen();
    ASSERT_OK(megaaot_prefetch(request, nullptr));
    close(locked);
    ASSERT_OK(load());
    EXPECT_EQ(events, (Names{"aot_cache_hit", "after_load"}));
    EXPECT_TRUE(came_from_shared());
}

TEST_F(Prefetching, EachArchitectureOfTheLockIsReadUnlessOneIsNamed) {
    for (const char *arch : {static_cast<const char *>(nullptr), "sm_89"}) {
        std::filesystem::remove_all(path("cache"));
        ask("features");
        prefetch_and_wait(arch);
        megaaot_request_option(request, "shared", "");
        listen();
        for (const int sm : {89, 90, 120}) {
            fake.sm = sm;
            const bool was_read = !arch || sm == 89;
            EXPECT_EQ(load(), was_read ? MEGAAOT_OK : MEGAAOT_MISS) << sm;
            // A GPU that the lock doesn't name gets the key of an older one.
            EXPECT_TRUE(came_from_shared() || !was_read) << sm;
        }
    }
}

TEST_F(Prefetching, ARequestThatHasChangedGetsWhatItNowAsksFor) {
    ask_regression();
    listen();
    ASSERT_OK(megaaot_prefetch(request, nullptr));
    megaaot_request_dim(request, "batch", 1797);
    ASSERT_OK(load());
    EXPECT_EQ(tensor("x").shape[0], 1797);
    megaaot_request_dim(request, "batch", 256);
    ASSERT_OK(load());
    EXPECT_EQ(tensor("x").shape[0], 256);
    EXPECT_TRUE(came_from_shared());
    ASSERT_OK(load());
    EXPECT_FALSE(came_from_shared());
}

TEST_F(Prefetching, ALoadThatWouldFailWithoutItStillDoes) {
    const std::string stranger = "ed25519-" + std::string(64, '1');
    const std::tuple<std::function<void()>, int, const char *> cases[] = {
        {[&] { megaaot_request_option(request, "trusted_keys", stranger.c_str()); },
         MEGAAOT_CORRUPT, "is refused"},
        {[&] { megaaot_request_option(request, "cache", path("other").c_str()); }, MEGAAOT_MISS,
         "there is no bundle"},
        {[&] { std::filesystem::remove_all(path("cache")); }, MEGAAOT_MISS, "there is no bundle"},
    };
    for (const auto &[change, status, cause] : cases) {
        ask_regression();
        prefetch_and_wait();
        megaaot_request_option(request, "shared", "");
        change();
        EXPECT_FAILURE(load(), status, cause);
    }
}

TEST_F(Prefetching, ABundleThatCameAfterAMissIsFound) {
    ask_regression();
    megaaot_request_option(request, "shared", path("shared").c_str());
    listen();
    prefetch_and_wait();
    std::filesystem::create_directory_symlink(std::filesystem::absolute(BUNDLES "/shared"),
                                              path("shared"));
    ASSERT_OK(load());
    EXPECT_EQ(events, (Names{"aot_cache_hit", "after_load"}));
}

TEST_F(Prefetching, TheTroubleThatItMetIsReportedByTheLoad) {
    Names seen[2];
    for (const bool prefetches : {false, true}) {
        write("cache/gate", "");
        write("cache/data.mdb", std::string(20000, 'x'));
        ask_regression();
        megaaot_request_option(request, "events", path("events").c_str());
        listen();
        if (prefetches) prefetch_and_wait();
        ASSERT_OK(load());
        seen[prefetches] = events;
        const std::string lines = read_file(path("events"));
        EXPECT_EQ(std::count(lines.begin(), lines.end(), '\n'), events.size());
        EXPECT_NE(lines.find("the local cache starts afresh"), std::string::npos);
        std::filesystem::remove(path("events"));
    }
    EXPECT_EQ(seen[0], (Names{"aot_cache_fault", "aot_cache_hit", "after_load"}));
    EXPECT_EQ(seen[1], seen[0]);
}

TEST_F(Prefetching, AChildThatIsForkedAtOnceCanUseIt) {
    for (int round = 0; round < 5; round++) {
        std::filesystem::remove_all(path("cache"));
        ask_regression();
        listen();
        ASSERT_OK(megaaot_prefetch(request, nullptr));
        const auto use_and_go_on = [this] {
            if (load() || !came_from_shared() || megaaot_prefetch(request, nullptr)) return 1;
            megaaot_request_free(request);
            return 0;
        };
        EXPECT_EQ(in_child(use_and_go_on), 0);
        ASSERT_OK(load());
        megaaot_unload(std::exchange(bundle, nullptr));
    }
}

TEST_F(Prefetching, ThreadsLoadAPrefetchedRequestTogether) {
    ask_regression();
    ASSERT_OK(megaaot_prefetch(request, nullptr));
    std::vector<std::thread> threads(4);
    for (std::thread &thread : threads) {
        thread = std::thread([this] {
            megaaot_bundle *own;
            ASSERT_EQ(cuCtxSetCurrent(device.context), CUDA_SUCCESS);
            EXPECT_OK(megaaot_load(request, &own));
            megaaot_unload(own);
        });
    }
    for (std::thread &thread : threads) thread.join();
}

TEST_F(Prefetching, AMistakeIsReportedAndLeavesTheRequestUsable) {
    EXPECT_FAILURE(megaaot_prefetch(nullptr, nullptr), MEGAAOT_INVALID, "NULL");
    ask("regression");
    EXPECT_FAILURE(megaaot_prefetch(request, nullptr), MEGAAOT_INVALID, "values of 'batch'");
    megaaot_request_dim(request, "batch", 256);
    EXPECT_FAILURE(megaaot_prefetch(request, "hopper"), MEGAAOT_INVALID, "is not a target");
    EXPECT_OK(load());
    ask_edited("regression", [](Plan &) {});
    EXPECT_FAILURE(megaaot_prefetch(request, nullptr), MEGAAOT_INVALID, "the GPU's architecture");
    const long without = allocations_of_load();
    prefetch_and_wait("9.0");
    EXPECT_LT(allocations_of_load() + 20, without);
}

TEST_F(Prefetching, EachAllocationFailsInTurnWhetherItIsLoadedOrOnlyFreed) {
    ask_regression();
    ASSERT_OK(load());
    megaaot_unload(std::exchange(bundle, nullptr));
    megaaot_request_free(std::exchange(request, nullptr));
    const long live = allocations_live();
    for (const bool loads : {false, true}) {
        long number = 1;
        for (bool has_failed = true; has_failed && !HasFailure(); number++) {
            ask_regression();
            fail_allocation(number);
            megaaot_prefetch(request, nullptr);
            const int status = loads ? load() : 0;
            EXPECT_TRUE(!status ||
                        std::string(failure_message()).find("memory") != std::string::npos)
                << failure_message();
            megaaot_unload(std::exchange(bundle, nullptr));
            megaaot_request_free(std::exchange(request, nullptr));
            has_failed = allocation_has_failed();
            fail_allocation(0);
            EXPECT_EQ(allocations_live(), live) << number;
        }
        EXPECT_GT(number, 50);
    }
}

} // namespace
