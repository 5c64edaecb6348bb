// A trainer may exit without freeing its communicator, whose watchdog then runs to the very end.
#include <unistd.h>

#include "tests/ranks/fake_fixture.h"

namespace {

megaaot_communicator *left_open;

// This runs after the destructors of all statics, and reads the pinned memory as the watchdog does.
[[gnu::destructor]] void look_last() {
    if (left_open) _exit(megaaot_communicator_check(left_open));
}

} // namespace

using Exit = FakeRanksTest;

TEST_F(Exit, TheFakeDriversMemoryOutlastsTheWatchdog) {
    run(2, [this] {
        join();
        line_up();
        left_open = world;
        exit(1);
    });
}
