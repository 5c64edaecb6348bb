// A driver that lacks a function is refused only for the work that needs it.
#include <cstring>

#include "tests/record/watching_fixture.h"

static const char *absent = "";

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void *__real_dlsym(void *handle, const char *name);
extern "C" void *__wrap_dlsym(void *handle, const char *name) {
    return std::strcmp(name, absent) == 0 ? nullptr : __real_dlsym(handle, name);
}
// NOLINTEND(bugprone-reserved-identifier)

class OldDriver : public Watching {
protected:
    void TearDown() override {
        absent = "";
        Watching::TearDown();
    }
};

TEST_F(OldDriver, OneThatLacksAFunctionOfTheLoadersCannotLoad) {
    absent = "cuGraphLaunch";
    ask_regression();
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "too old: it lacks cuGraphLaunch; upgrade it");
    EXPECT_FALSE(megaaot_last_error_is_from_cache());
}

TEST_F(OldDriver, OneThatCannotRecordStillLoads) {
    absent = "cuModuleEnumerateFunctions";
    ask_regression();
    ASSERT_OK(load());

    megaaot_tensor w = {"w", "parameter", "f32", 0, nullptr, nullptr, nullptr, 0};
    megaaot_arena *arena = nullptr;
    megaaot_request *wanted = nullptr;
    megaaot_recording *recording = nullptr;
    ASSERT_OK(megaaot_arena_create(0, &w, 1, sizeof w, &arena));
    megaaot_request_from_arena("step", "source", 6, arena, &wanted);
    EXPECT_FAILURE(megaaot_record_begin(wanted, arena, &recording), MEGAAOT_ENVIRONMENT,
                   "too old: it lacks cuModuleEnumerateFunctions; upgrade it");
    megaaot_request_free(wanted);
    megaaot_arena_free(arena);
}
