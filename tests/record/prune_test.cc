// Which modules a recording stores, and what verifying them costs.
#include <utility>

#include "tests/record/recorder_fixture.h"

extern "C" {
#include "aot/record/verify/summary.h"
}

class PrunedRecorder : public Recorder {
protected:
    void SetUp() override {
        Recorder::SetUp();
        setenv("MEGAAOT_EVENTS", path("events").c_str(), 1);
        replay_after("");
    }

    void TearDown() override {
        for (const char *name : {"MEGAAOT_EVENTS", "MEGAAOT_PRUNE", "FAKE_CUDA_VARIABLE"})
            unsetenv(name);
        Recorder::TearDown();
    }

    // Each verifying process first runs those commands, where `pruned` says what it was given.
    void replay_after(const std::string &commands) {
        const std::string command = std::filesystem::current_path() / "tools/command/megaaot";
        const std::string script =
            write("verifier", "#!/bin/sh\n"
                              "pruned() { ! grep -qF .text.mapped /proc/self/fd/3; }\n"
                              "replay() { '" +
                                  command +
                                  "' replay; }\n"
                                  "if pruned; then printf P; else printf W; fi >>\"$0.log\"\n" +
                                  commands + "\nreplay\n");
        std::filesystem::permissions(script, std::filesystem::perms::owner_all);
        setenv("MEGAAOT_COMMAND", script.c_str(), 1);
    }

    // A letter for each replay of the last recording: P for pruned modules, and W for whole ones.
    std::string replays() const { return read_file(path("verifier.log")); }

    megaaot_status record(const std::vector<std::string> &images) {
        write("events", "");
        write("verifier.log", "");
        source += "+";
        if (const megaaot_status status = begin()) return status;
        void *zero = nullptr;
        std::vector<void *> arguments(3, static_cast<void *>(&zero));
        for (const std::string &image : images) add_kernel(load_module(image), arguments.data());
        return finish();
    }

    std::string event() const {
        const std::string events = read_file(path("events"));
        const size_t start = events.find("after_prune");
        return start == std::string::npos ? ""
                                          : events.substr(start, events.find('\n', start) - start);
    }

    void expect_event(const std::string &status, size_t original, size_t kept,
                      const std::string &rest) const {
        const std::string attributes = R"("status": ")" + status + R"(", "original_bytes": )" +
                                       std::to_string(original) + R"(, "bytes": )" +
                                       std::to_string(kept) + ", " + rest;
        EXPECT_NE(event().find(attributes), std::string::npos) << event();
    }

    std::vector<std::string> stored() {
        std::vector<std::string> images;
        EXPECT_OK(load());
        for (const CUgraphNode_st &node : fake.executables.back().graph.nodes)
            if (node.type == CU_GRAPH_NODE_TYPE_KERNEL)
                images.push_back(node.kernel.func->module->image);
        return images;
    }

    void expect_fallback(const std::string &order, const std::string &cause) {
        ASSERT_OK(record({cubin}));
        EXPECT_EQ(replays(), order);
        expect_event("fallback", cubin.size(), cubin.size(), R"("skipped": [], "cause": ")");
        EXPECT_NE(event().find(cause), std::string::npos) << event();
        EXPECT_TRUE(stored() == std::vector{cubin});
    }
};

TEST_F(PrunedRecorder, WhatIsVerifiedAndStoredHasOnlyTheKernelsThatRun) {
    ASSERT_OK(record({cubin, cubin}));
    EXPECT_EQ(replays(), "P");
    expect_event("pruned", 2 * cubin.size(), 2 * pruned(cubin).size(), R"("skipped": []})");
    const std::vector<std::string> images = stored();
    EXPECT_TRUE(images == std::vector(2, pruned(cubin)));
    Cubin read;
    ASSERT_OK(cubin_open(bytes_of(images[0]), &read));
    EXPECT_EQ(cubin_kernel_count(&read), 1U);
}

TEST_F(PrunedRecorder, AModuleThatIsNotUnderstoodStaysWholeBesideOneThatIs) {
    std::string odd = cubin;
    odd.replace(odd.find(".nv.callgraph"), 13, ".nv.something");
    const std::string why = "its section '.nv.something', of type 0x70000001, is unknown\"]}";
    ASSERT_OK(record({cubin, odd}));
    expect_event("pruned", 2 * cubin.size(), cubin.size() + pruned(cubin).size(),
                 R"("skipped": ["module 1: )" + why);
    EXPECT_TRUE(stored() == (std::vector{pruned(cubin), odd}));

    ASSERT_OK(record({odd}));
    EXPECT_EQ(replays(), "W");
    expect_event("unchanged", odd.size(), odd.size(), R"("skipped": ["module 0: )" + why);
}

TEST_F(PrunedRecorder, TheSettingTurnsItOff) {
    setenv("MEGAAOT_PRUNE", "0", 1);
    ASSERT_OK(record({cubin}));
    EXPECT_EQ(replays(), "W");
    EXPECT_EQ(event(), "");
    EXPECT_TRUE(stored() == std::vector{cubin});
    setenv("MEGAAOT_PRUNE", "no", 1);
    EXPECT_FAILURE(begin(), MEGAAOT_INVALID, "MEGAAOT_PRUNE: it is 'no', and must be 0 or 1");
}

TEST_F(PrunedRecorder, ItFallsBackIfTheDriverRefuses) {
    CUdeviceptr table;
    size_t size;
    fake.variables["table"] = 8;
    ASSERT_EQ(cuModuleGetGlobal(&table, &size, load_module(cubin), "table"), 0);
    ASSERT_EQ(cuMemcpyHtoD(table, "changed", 8), 0);
    setenv("FAKE_CUDA_VARIABLE", "table", 1);
    replay_after("if pruned; then unset FAKE_CUDA_VARIABLE; fi");
    expect_fallback("PWP", "the fake driver said no");
}

TEST_F(PrunedRecorder, ItFallsBackIfTheVerifierDies) {
    replay_after("if pruned; then ulimit -c 0; kill -SEGV $$; fi");
    expect_fallback("PWP", "ended with signal 11");
}

TEST_F(PrunedRecorder, AVerifierThatDiesOnceCostsNoPruning) {
    replay_after("if [ $(cat \"$0.log\") = P ]; then ulimit -c 0; kill -SEGV $$; fi");
    ASSERT_OK(record({cubin}));
    EXPECT_EQ(replays(), "PWP");
    EXPECT_TRUE(stored() == std::vector{pruned(cubin)});
}

// What is stored stays, so a fallback would leave the key slow for good.
TEST_F(PrunedRecorder, NothingIsStoredIfTheVerifierIsStopped) {
    for (const std::string number : {"9", "15"}) {
        replay_after("if pruned; then kill -" + number + " $$; fi");
        EXPECT_FAILURE(record({cubin}), MEGAAOT_ENVIRONMENT, "was stopped by signal " + number);
        EXPECT_EQ(replays(), "P");
        EXPECT_EQ(load(), MEGAAOT_MISS);
    }
}

TEST_F(PrunedRecorder, ItFallsBackIfTheResultsDiffer) {
    // This changes the digest of the first of four summaries in each trial's result.
    replay_after("if pruned; then replay; for i in 0 4 8; do printf A | dd of=/proc/self/fd/7 bs=" +
                 std::to_string(sizeof(Summary)) +
                 " seek=$i conv=notrunc status=none; done; exit; fi");
    expect_fallback("PPPWPPP", "doesn't do what the plain step does: output 'out' of call 1");
}

// The first two plain trials agree by luck, so the first replay is judged too strictly.
TEST_F(PrunedRecorder, AGapThatShowsLateCostsNoPruning) {
    int calls = 0;
    after_plain = [&] {
        const int trial = calls++ / 3;
        floats(w.data)[3] += trial < 2 || trial % 2 ? 4e-6F : -4e-6F;
    };
    ASSERT_OK(record({cubin}));
    EXPECT_EQ(replays(), "PP");
    EXPECT_NE(read_file(path("events")).find(R"("operation": "verify", "cause": "output 'out')"),
              std::string::npos);
    EXPECT_TRUE(stored() == std::vector{pruned(cubin)});
}

TEST_F(PrunedRecorder, AWrongStepCostsOneAttemptMoreAndGetsTheSameMessage) {
    int calls = 0;
    const struct {
        std::function<void()> plain;
        const char *commands, *without, *with;
    } cases[] = {
        {[&] { calls++, floats(w.data)[3] += 1e-5F; }, "", "WWW", "PPPW"},
        {[&] { floats(out.data)[0] += static_cast<float>(++calls); }, "", "WWWWWW", "PPPPPPW"},
        {[&] { calls++; }, "exit 7", "W", "PW"},
    };
    for (const auto &[plain, commands, without, with] : cases) {
        after_plain = plain;
        replay_after(commands);
        setenv("MEGAAOT_PRUNE", "0", 1);
        calls = 0;
        const megaaot_status status = record({cubin});
        const std::string message = megaaot_last_error();
        const int plain_calls = std::exchange(calls, 0);
        EXPECT_NE(status, MEGAAOT_OK);
        EXPECT_EQ(replays(), without);

        unsetenv("MEGAAOT_PRUNE");
        EXPECT_EQ(record({cubin}), status);
        EXPECT_EQ(megaaot_last_error(), message);
        EXPECT_EQ(replays(), with);
        EXPECT_EQ(calls, plain_calls);
        EXPECT_EQ(event(), "");
        EXPECT_EQ(load(), MEGAAOT_MISS);
    }
}
