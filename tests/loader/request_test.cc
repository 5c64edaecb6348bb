// Asking for a bundle, and being told why there is none.
#include <cmath>

#include "tests/loader/fake_fixture.h"

class Requests : public FakeLoadingTest {
protected:
    std::string revision() {
        ask("regression");
        return digest_hex(request->identity.revision).text;
    }

    void ask_without_lock(const std::string &revision, int64_t batch) {
        ask_revision("regression", revision.c_str());
        megaaot_request_dim(request, "batch", batch);
        megaaot_request_dim(request, "features", 64);
        megaaot_request_dim(request, "classes", 10);
        megaaot_request_float(request, "weight_decay", 1e-4);
    }

    void listen() {
        megaaot_request_on_event(
            request,
            [](const char *name, const char *json, void *user) {
                static_cast<Requests *>(user)->events.emplace_back(name, json);
            },
            this);
    }

    std::vector<std::pair<std::string, std::string>> events;
};

TEST_F(Requests, ALockAndANameWithARevisionGiveTheSameBundle) {
    ask_regression();
    ASSERT_OK(load());
    const std::string key = megaaot_bundle_key(bundle);
    ask_without_lock(revision(), 256);
    ASSERT_OK(load());
    EXPECT_EQ(megaaot_bundle_key(bundle), key);
}

TEST_F(Requests, ADimWithSeveralValuesHasNoDefault) {
    ask("regression");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID,
                   "several values of 'batch'; set it to one of 256, 1797");
}

TEST_F(Requests, AMissNamesTheFieldThatDiffersFromTheNearestBundle) {
    const std::string right = revision();
    ask_without_lock(right, 1800);
    EXPECT_FAILURE(load(), MEGAAOT_MISS,
                   "The nearest stored one differs in batch (wanted 1800, found 1797).");
    ask_without_lock(std::string(32, 'f'), 256);
    EXPECT_FAILURE(load(), MEGAAOT_MISS,
                   "differs in revision (wanted " + std::string(32, 'f') + ", found " + right +
                       ").");
    ask_without_lock(right, 256);
    megaaot_request_bool(request, "extra", 1);
    EXPECT_FAILURE(load(), MEGAAOT_MISS, "differs in extra (wanted true, found none).");
    ask_regression();
    megaaot_request_float(request, "weight_decay", 0.0001F);
    EXPECT_FAILURE(load(), MEGAAOT_MISS,
                   "differs in weight_decay (wanted 9.999999747378752e-05, found 0.0001).");
    ask_regression();
    megaaot_request_option(request, "shared", "");
    EXPECT_FAILURE(load(), MEGAAOT_MISS, "regression.lock lists it, so build it into this cache");
}

TEST_F(Requests, ALookUpFindsWhatALoadWouldAndNeedsNoMemory) {
    fake.total_memory = 8;
    ask_without_lock(revision(), 256);
    EXPECT_OK(megaaot_look_up(request));
    ask_without_lock(revision(), 1800);
    EXPECT_EQ(megaaot_look_up(request), MEGAAOT_MISS);
    ask("regression");
    EXPECT_FAILURE(megaaot_look_up(request), MEGAAOT_INVALID, "several values");
    EXPECT_EQ(megaaot_look_up(nullptr), MEGAAOT_INVALID);
}

TEST_F(Requests, AFailureSaysWhetherRecordingMayHelp) {
    ask_without_lock(revision(), 1800);
    EXPECT_FAILURE(load(), MEGAAOT_MISS, "there is no bundle");
    EXPECT_TRUE(megaaot_last_error_is_from_cache());
    ask("regression");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "several values");
    EXPECT_FALSE(megaaot_last_error_is_from_cache());
    // These two have one status.
    ask_regression();
    megaaot_request_option(request, "cache", "/dev/null/cache");
    megaaot_request_option(request, "shared", "");
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "/dev/null/cache");
    EXPECT_TRUE(megaaot_last_error_is_from_cache());
    ask_regression();
    fake.total_memory = 8;
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "of GPU memory");
    EXPECT_FALSE(megaaot_last_error_is_from_cache());
}

TEST_F(Requests, EveryTypeOfConfigValueSelects) {
    ask("features");
    megaaot_request_bool(request, "flag", 42);
    megaaot_request_int(request, "repeats", 3);
    megaaot_request_string(request, "precision", "__half");
    EXPECT_OK(load());
    megaaot_request_int(request, "scale", 2);
    megaaot_request_string(request, "precision", "a \"b\"\n");
    EXPECT_FAILURE(
        load(), MEGAAOT_MISS,
        R"(precision (wanted "a \"b\"\n", found "__half"), scale (wanted 2.0, found 2.5))");
}

TEST_F(Requests, AMistakeThatWasIgnoredStillStopsTheLoad) {
    const std::pair<std::function<int()>, const char *> cases[] = {
        {[&] { return megaaot_request_dim(request, "featurs", 64); }, "did you mean 'features'?"},
        {[&] { return megaaot_request_int(request, "features", 64); }, "'features' is a dim"},
        {[&] { return megaaot_request_dim(request, "weight_decay", 1); },
         "a config value, not a dim"},
        {[&] { return megaaot_request_string(request, "weight_decay", "x"); },
         "takes a float, not a string"},
        {[&] { return megaaot_request_float(request, "weight_decay", NAN); }, "must be finite"},
        {[&] { return megaaot_request_dim(request, nullptr, 1); }, "is NULL"},
        {[&] { return megaaot_request_option(request, "chache", "x"); }, "did you mean 'cache'?"},
    };
    for (const auto &[mistake, cause] : cases) {
        ask_regression();
        EXPECT_FAILURE(mistake(), MEGAAOT_INVALID, cause);
        megaaot_request_dim(request, "batch", 1797);
        EXPECT_FAILURE(load(), MEGAAOT_INVALID, cause);
    }
    ask("absent");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "cannot open " BUNDLES "/absent.lock");
    ask_revision("../escape", revision().c_str());
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "can't name a program");
    ask_revision("regression", "abc");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "'abc' is not a revision");
    ask_regression();
    megaaot_request_option(request, "timeout", "soon");
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "timeout: 'soon' is not a duration");
}

TEST_F(Requests, ABundleThatIsNotWhatTheLockKnowsIsRefused) {
    std::string text = read_file(BUNDLES "/regression.lock");
    text.replace(text.find("\"digest\": \"") + 11, 32, std::string(32, '0'));
    ask_regression();
    ASSERT_OK(lock_read(&request->pool, write("other.lock", text).c_str(), request->lock));
    EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "other.lock expects " + std::string(32, '0'));
}

TEST_F(Requests, NullIsAnErrorAndNotACrash) {
    megaaot_graph *graph;
    const megaaot_tensor *found;
    EXPECT_FAILURE(megaaot_load(nullptr, &bundle), MEGAAOT_INVALID, "NULL");
    EXPECT_FAILURE(megaaot_request_from_lock("x", nullptr), MEGAAOT_INVALID, "NULL");
    EXPECT_FAILURE(megaaot_request_dim(nullptr, "x", 1), MEGAAOT_INVALID, "NULL");
    EXPECT_FAILURE(megaaot_find_graph(nullptr, "step", &graph), MEGAAOT_INVALID, "NULL");
    EXPECT_FAILURE(megaaot_find_tensor(nullptr, "w", &found), MEGAAOT_INVALID, "NULL");
    EXPECT_FAILURE(megaaot_launch(nullptr, nullptr), MEGAAOT_INVALID, "NULL");
    EXPECT_EQ(megaaot_tensor_at(nullptr, 0), nullptr);
}

TEST_F(Requests, TensorsAndGraphsAreFoundByName) {
    ask_regression();
    ASSERT_OK(load());
    const megaaot_tensor &x = tensor("x");
    EXPECT_EQ(std::string(x.role) + " " + x.type, "input f32");
    EXPECT_EQ(std::vector<int64_t>(x.shape, x.shape + x.rank), (std::vector<int64_t>{256, 64}));
    EXPECT_EQ(std::vector<int64_t>(x.strides, x.strides + x.rank), (std::vector<int64_t>{64, 1}));
    EXPECT_FAILURE(launch("stpe"), MEGAAOT_INVALID, "did you mean 'step'?");
    ask("features");
    ASSERT_OK(load());
    EXPECT_FAILURE(launch(nullptr), MEGAAOT_INVALID,
                   "several graphs; name one of branches, counting");
}

TEST_F(Requests, TheCallbackAndTheFileGetTheSameEvents) {
    ask_regression();
    listen();
    megaaot_request_option(request, "events", path("events.%r").c_str());
    ASSERT_OK(load());
    const std::string scope = std::string(R"("program": "regression", "key": ")") +
                              megaaot_bundle_key(bundle) + R"(", "rank": 0)";
    megaaot_request_dim(request, "batch", 5);
    ASSERT_EQ(load(), MEGAAOT_MISS);
    std::string names, lines;
    for (const auto &[name, json] : events) {
        names += name + " ";
        lines += json + "\n";
    }
    ASSERT_EQ(names, "aot_cache_hit after_load aot_cache_miss ");
    EXPECT_EQ(read_file(path("events.0")), lines);
    EXPECT_NE(events[0].second.find(scope + R"(, "aot_path": ")" BUNDLES), std::string::npos)
        << lines;
    EXPECT_NE(events[1].second.find("\"instantiate_ms\": "), std::string::npos) << lines;
    EXPECT_NE(events[2].second.find(R"("reason": "absent", "fields": ["batch"])"),
              std::string::npos)
        << lines;
}
