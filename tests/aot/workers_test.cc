#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <map>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "aot/compile/workers.h"
#include "base/clock.h"
}

class Workers : public PoolTest {
protected:
    struct Shared {
        std::atomic<int> running, most, arrived, pid;
    };

    ~Workers() override {
        EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a worker is left";
        munmap(shared, sizeof *shared);
    }

    static Workers &self(void *context) { return *static_cast<Workers *>(context); }

    Status run(size_t jobs, WorkerLimits limits) {
        const WorkerCalls calls = {
            this,
            [](void *context, size_t job, Pool *, Bytes *result) {
                Workers &test = self(context);
                const Status status = test.work(job, test.starts[job].size());
                *result = bytes_of(test.output);
                return status;
            },
            [](void *context, size_t job, int) {
                self(context).starts[job].push_back(clock_now());
            },
            [](void *context, size_t, int attempt, int is_last) {
                self(context).failures.push_back(std::to_string(attempt) +
                                                 (is_last ? " last: " : ": ") + failure_message());
            },
            [](void *context, size_t job, int, Bytes result) {
                self(context).results[job] = string_of(result);
                return self(context).verdict;
            },
            [](void *) {}};
        return workers_run(&pool, jobs, limits, &calls);
    }

    [[noreturn]] static void hang() {
        for (;;) pause();
    }

    // Runs in the worker, which returns `output`.
    std::function<Status(size_t job, size_t attempt)> work;
    std::string output;
    Status verdict = STATUS_OK;
    std::map<size_t, std::vector<double>> starts;
    std::map<size_t, std::string> results;
    std::vector<std::string> failures;
    Shared *shared = static_cast<Shared *>(
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

TEST_F(Workers, ReturnEachJobsResultWhateverItsSize) {
    work = [&](size_t job, size_t) {
        output.assign(job * 300000, static_cast<char>(job));
        return STATUS_OK;
    };
    ASSERT_OK(run(0, {2, 0, 60}));
    ASSERT_OK(run(5, {2, 0, 60}));
    ASSERT_EQ(results.size(), 5U);
    for (auto &[job, result] : results)
        EXPECT_TRUE(result == std::string(job * 300000, static_cast<char>(job))) << job;
}

TEST_F(Workers, RunAsManyAtOnceAsAskedAndNoMore) {
    work = [&](size_t, size_t) {
        const int now = ++shared->running;
        for (int most = shared->most; now > most;) shared->most.compare_exchange_weak(most, now);
        for (shared->arrived++; shared->arrived < 3;) clock_sleep(0.001);
        clock_sleep(0.02);
        shared->running--;
        return STATUS_OK;
    };
    ASSERT_OK(run(9, {3, 0, 60}));
    EXPECT_EQ(shared->most, 3);
}

TEST_F(Workers, RetryEveryWayOfFailingAndBackOff) {
    work = [&](size_t, size_t attempt) {
        if (attempt == 1) abort();
        if (attempt == 2) raise(SIGKILL);
        if (attempt == 3) _exit(0);
        output = "done";
        return STATUS_OK;
    };
    ASSERT_OK(run(1, {1, 3, 60}));
    EXPECT_EQ(results[0], "done");
    EXPECT_EQ(failures,
              (std::vector<std::string>{
                  "1: the compiler died of signal 6 (Aborted)",
                  "2: the compiler died of signal 9 (Killed); if memory ran out, lower -j",
                  "3: the compiler exited with code 0 and no result"}));
    ASSERT_EQ(starts[0].size(), 4U);
    for (size_t i = 0; i < 3; i++) EXPECT_GE(starts[0][i + 1] - starts[0][i], 0.125 * (1 << i));
}

TEST_F(Workers, GiveUpAfterTheLastAttemptAndStopTheRest) {
    work = [&](size_t job, size_t) {
        if (job == 0) hang();
        return FAILURE(STATUS_ENVIRONMENT, "no luck");
    };
    EXPECT_FAILURE(run(3, {2, 1, 60}), STATUS_COMPILE, "no luck");
    EXPECT_EQ(failures, (std::vector<std::string>{"1: no luck", "2 last: no luck"}));
    EXPECT_EQ(starts.count(2), 0U);
}

TEST_F(Workers, AreKilledAtTheTimeLimit) {
    work = [&](size_t, size_t) -> Status { hang(); };
    EXPECT_FAILURE(run(1, {1, 1, 0.05}), STATUS_COMPILE, "time limit of 0.05 s");
    EXPECT_EQ(failures.size(), 2U);
}

TEST_F(Workers, StopWhenAResultIsRefused) {
    verdict = STATUS_CORRUPT;
    work = [&](size_t job, size_t) {
        if (job) hang();
        return STATUS_OK;
    };
    EXPECT_EQ(run(4, {2, 2, 60}), STATUS_CORRUPT);
    EXPECT_TRUE(failures.empty());
}

TEST_F(Workers, WorkWhenChildSignalsAreIgnored) {
    work = [&](size_t, size_t attempt) {
        if (attempt == 1) raise(SIGKILL);
        return STATUS_OK;
    };
    signal(SIGCHLD, SIG_IGN);
    EXPECT_OK(run(1, {1, 1, 60}));
    signal(SIGCHLD, SIG_DFL);
    EXPECT_EQ(failures.size(), 1U);
}

TEST_F(Workers, DieWithTheirParent) {
    work = [&](size_t, size_t) -> Status {
        shared->pid = getpid();
        alarm(60);
        hang();
    };
    ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    const pid_t parent = fork();
    ASSERT_GE(parent, 0);
    if (parent == 0) _exit(run(1, {1, 0, 60}));
    while (!shared->pid) clock_sleep(0.001);
    kill(parent, SIGKILL);
    waitpid(parent, nullptr, 0);
    int status = 0;
    ASSERT_EQ(waitpid(shared->pid, &status, 0), shared->pid);
    EXPECT_EQ(WTERMSIG(status), SIGKILL);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
}
