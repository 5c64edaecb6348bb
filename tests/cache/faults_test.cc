// The local tier when the machine fails it: errors, kills, stopped processes, no room, no rights.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/cache/fixture.h"

struct Injection {
    int error, times;
    bool fires() { return times-- > 0; }
};
static Injection reading, committing;

// The names that the linker's --wrap uses are reserved ones, so they are given as labels.
ssize_t real_read(int, void *, size_t, off_t) asm("__real_pread");
ssize_t failing_read(int, void *, size_t, off_t) asm("__wrap_pread");
int real_commit(MDB_txn *) asm("__real_mdb_txn_commit");
int failing_commit(MDB_txn *) asm("__wrap_mdb_txn_commit");

// Only whole pages, which lookups read. A failed read of the stamp just costs a check.
ssize_t failing_read(int descriptor, void *to, size_t size, off_t at) {
    if (size != 4096 || !reading.fires()) return real_read(descriptor, to, size, at);
    errno = reading.error;
    return -1;
}

int failing_commit(MDB_txn *txn) {
    if (!committing.fires()) return real_commit(txn);
    mdb_txn_abort(txn);
    return committing.error;
}

class Faults : public CacheTest {
protected:
    ~Faults() override { reading = committing = {}; }

    // Starts a process that stops itself inside a transaction, and waits until it has.
    pid_t stopped_holder(bool writing) {
        const pid_t child = spawn([&] {
            const Database database = cache_local(&cache);
            return (writing ? database_write : database_read)(
                &database,
                [](MDB_txn *txn, void *) {
                    row_delete(txn, row_of(ROW_RECORD, digest_of_id(1)));
                    raise(SIGSTOP);
                    return STATUS_OK;
                },
                nullptr);
        });
        int status = 0;
        EXPECT_EQ(waitpid(child, &status, WUNTRACED), child);
        EXPECT_TRUE(WIFSTOPPED(status));
        return child;
    }

    // Runs `body` in a child, with the cache on a tmpfs that no other process sees.
    void on_own_disk(const char *options, const std::function<void()> &body) {
        const int cannot_mount = 77;
        const std::string user = "0 " + std::to_string(geteuid()) + " 1",
                          group = "0 " + std::to_string(getegid()) + " 1";
        const int code = finish(spawn([&] {
            if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return cannot_mount;
            const std::pair<const char *, std::string> maps[] = {{"/proc/self/setgroups", "deny"},
                                                                 {"/proc/self/uid_map", user},
                                                                 {"/proc/self/gid_map", group}};
            for (const auto &[file, text] : maps) {
                const int descriptor = open(file, O_WRONLY);
                if (::write(descriptor, text.data(), text.size()) < 0) return cannot_mount;
                close(descriptor);
            }
            if (mount("none", directory.c_str(), "tmpfs", 0, options) != 0) return cannot_mount;
            body();
            fflush(stdout);
            return static_cast<int>(HasFailure());
        }));
        if (code == cannot_mount) GTEST_SKIP() << "this user can't mount in a namespace of its own";
        EXPECT_EQ(code, 0);
    }

    void make_read_only() {
        ASSERT_EQ(mount(nullptr, directory.c_str(), nullptr, MS_REMOUNT | MS_RDONLY, nullptr), 0);
    }

    uint64_t free_bytes() const {
        struct statvfs disk = {};
        statvfs(directory.c_str(), &disk);
        return disk.f_bavail * disk.f_frsize;
    }
};

TEST_F(Faults, PassingErrorsAreRetriedWithEvents) {
    for (const int error : {EIO, EINTR, EAGAIN, ESTALE}) {
        log.clear();
        committing = {error, 2};
        EXPECT_OK(store(error));
        reading = {error, 3};
        EXPECT_OK(find(error));
        EXPECT_EQ(event_count("aot_retry", "write local"), 2U);
        EXPECT_EQ(event_count("aot_retry", "read local"), 3U);
        EXPECT_EQ(event_count("aot_retry", strerror(error)), 5U);
        EXPECT_EQ(log.size(), 5U);
    }
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 4U);
}

TEST_F(Faults, RetriesEndAtTheirLimitOrTheDeadline) {
    ASSERT_OK(store(1));
    reading = committing = {EIO, 1000};
    EXPECT_FAILURE(find(1), STATUS_ENVIRONMENT, "tried 9 times");
    EXPECT_EQ(event_count("aot_retry"), 8U);
    log.clear();
    cache.timeout = 0.05;
    EXPECT_FAILURE(store(2), STATUS_ENVIRONMENT, "Input/output error");
    EXPECT_LT(event_count("aot_retry"), 8U);
    reading = {};
    EXPECT_OK(find(1));
}

TEST_F(Faults, ALastingErrorIsNotRetriedAndLosesNoCount) {
    ASSERT_OK(store(1));
    ASSERT_OK(find(1));
    committing = {EDQUOT, 1};
    EXPECT_FAILURE(store(2), STATUS_ENVIRONMENT, "free some of the quota");
    EXPECT_TRUE(log.empty());
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 1U);
    EXPECT_EQ(find(2), STATUS_MISS);
}

// LMDB's own lock table would be full after 126.
TEST_F(Faults, HundredsKilledInsideATransactionLeaveNoTrace) {
    ASSERT_OK(store(1));
    for (int i = 0; i < 400; i++) {
        const pid_t child = stopped_holder(i % 2);
        kill(child, SIGKILL);
        ASSERT_EQ(finish(child), -SIGKILL);
    }
    EXPECT_OK(find(1));
    EXPECT_OK(store(2));
    EXPECT_TRUE(log.empty());
}

TEST_F(Faults, WritersKilledAtAnyMomentLoseNothingAcknowledged) {
    void *shared = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(shared, MAP_FAILED);
    volatile int &acknowledged = *static_cast<int *>(shared);
    ASSERT_OK(store(0));
    Random random{1};
    for (int round = 0; round < 200; round++) {
        const int before = acknowledged;
        const pid_t child = spawn([&]() -> Status {
            for (int id = before + 1;; id++) {
                TRY(store(id));
                acknowledged = id;
                if (id % 16 == 0) TRY(compact());
            }
        });
        // Every other child gets as far as one store, however busy the machine is.
        const double patience = clock_now() + 20;
        while (round % 2 && acknowledged == before && clock_now() < patience) usleep(200);
        usleep(random.below(4000));
        kill(child, SIGKILL);
        ASSERT_EQ(finish(child), -SIGKILL);
        ASSERT_OK(find(acknowledged));
        const Status unacknowledged = find(acknowledged + 1);
        ASSERT_TRUE(unacknowledged == STATUS_OK || unacknowledged == STATUS_MISS);
    }
    EXPECT_GE(acknowledged, 100);
    for (int id = 0; id <= acknowledged; id++) ASSERT_OK(find(id));
    EXPECT_TRUE(log.empty());
    munmap(shared, 4096);
}

TEST_F(Faults, AStoppedHolderEndsInTheDeadline) {
    ASSERT_OK(store(1));
    for (const bool writing : {false, true}) {
        const pid_t child = stopped_holder(writing);
        cache.timeout = 0.2;
        const double start = clock_now();
        EXPECT_FAILURE(store(2), STATUS_ENVIRONMENT, "look for a stopped process");
        EXPECT_GE(clock_now() - start, cache.timeout);
        if (writing)
            EXPECT_FAILURE(find(1), STATUS_ENVIRONMENT, "raise MEGAAOT_TIMEOUT");
        else
            EXPECT_OK(find(1));
        kill(child, SIGKILL);
        finish(child);
        EXPECT_OK(find(1));
    }
}

TEST_F(Faults, AReadOnlyDirectoryServesHits) {
    on_own_disk("size=4m", [&] {
        ASSERT_OK(store(1));
        make_read_only();
        EXPECT_OK(find(1));
        EXPECT_EQ(find(2), STATUS_MISS);
        EXPECT_FAILURE(store(2), STATUS_ENVIRONMENT, "choose a writable place");
        EXPECT_OK(verify());
        EXPECT_TRUE(log.empty());
    });
}

TEST_F(Faults, AnImageLayerNeedsOnlyTheDataFile) {
    ASSERT_OK(store(1));
    const std::string data = read_file(cache.local.path);
    on_own_disk("size=4m", [&] {
        write("cache/data.mdb", data);
        make_read_only();
        EXPECT_OK(find(1));
        EXPECT_TRUE(log.empty());
    });
}

TEST_F(Faults, DamageInAReadOnlyDirectoryIsRefused) {
    on_own_disk("size=4m", [&] {
        write("cache/gate", "");
        write("cache/data.mdb", noise(1, 20000));
        make_read_only();
        EXPECT_FAILURE(find(1), STATUS_CORRUPT, "remove it or choose another directory");
    });
}

TEST_F(Faults, AFullDiskFailsClearlyAndLosesNothing) {
    on_own_disk("size=1m", [&] {
        const Parts large = {"plan", noise(1, 2 << 20)};
        EXPECT_FAILURE(store(0, large), STATUS_ENVIRONMENT, "free some space");
        ASSERT_OK(store(0));
        const uint64_t room = free_bytes();
        EXPECT_FAILURE(store(1, large), STATUS_ENVIRONMENT, "free some space");
        EXPECT_GE(free_bytes(), room) << "the failed write keeps the disk full";
        int stored = 1;
        while (stored < 1000 && store(stored) == STATUS_OK) stored++;
        EXPECT_FAILURE(store(stored), STATUS_ENVIRONMENT, "No space left on device");
        EXPECT_GT(stored, 50);
        EXPECT_OK(compact());
        EXPECT_NE(access(path("cache/data.mdb.compact").c_str(), F_OK), 0);
        write("ballast", large[1]);
        ASSERT_EQ(free_bytes(), 0U);
        for (int id = 0; id < stored; id++) EXPECT_OK(find(id));
        ASSERT_EQ(mount(nullptr, directory.c_str(), nullptr, MS_REMOUNT, "size=2m"), 0);
        EXPECT_OK(store(stored));
        EXPECT_OK(verify());
        EXPECT_TRUE(log.empty());
    });
}

TEST_F(Faults, CollectingFreesAFullDiskAndKeepsTheRest) {
    on_own_disk("size=1m", [&] {
        int stored = 0;
        while (stored < 1000 && store(stored) == STATUS_OK) stored++;
        const auto is_doomed = [](Digest key) { return key.bytes[0] % 4 == 0; };
        write("ballast", noise(1, 1 << 20));
        ASSERT_EQ(free_bytes(), 0U);
        ASSERT_OK(remove(is_doomed));
        EXPECT_GT(free_bytes(), 50000U);
        for (int id = 0; id < stored; id++)
            EXPECT_EQ(find(id), is_doomed(digest_of_id(id)) ? STATUS_MISS : STATUS_OK);
        EXPECT_OK(verify());
        EXPECT_OK(store(stored));
        EXPECT_TRUE(log.empty());
    });
}
