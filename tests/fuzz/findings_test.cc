// What fuzzing has found, each as the smallest input that shows it.
#include "tests/support/support.h"

extern "C" {
#include "aot/manifest/read/profile.h"
#include "bundle/key.h"
}

using Findings = PoolTest;

TEST_F(Findings, AKeyCannotNameAValueTwice) {
    const std::string start =
        "format 1\nname k\nrevision " + std::string(32, '0') + "\ntarget sm_90\n";
    Identity identity;
    EXPECT_OK(key_parse(&pool, (start + "dim a 1\nconfig b 1\n").c_str(), &identity));
    for (const char *fields :
         {"dim a 1\ndim a 1\n", "config a 1\nconfig a 1\n", "dim a 1\ndim b 1\nconfig a 2\n"})
        EXPECT_FAILURE(key_parse(&pool, (start + fields).c_str(), &identity), STATUS_CORRUPT,
                       "the key's text is malformed");
}

TEST_F(Findings, AProfileCannotHoldATimeThatOverflowsEstimates) {
    const std::string starts[] = {
        "format: 1\ncollectives:\n- kind: all_reduce\n  ranks: 2\n  bytes: 100\n  us: ",
        "# nThread 1 minBytes 8\n# Rank 1\n# size count time\n100 25 "};
    for (const std::string &start : starts) {
        Profile profile = {};
        EXPECT_OK(profile_read(&pool, write("all_reduce", start + "86400e6").c_str(), &profile));
        EXPECT_EQ(profile_read(&pool, write("all_reduce", start + "1e308").c_str(), &profile),
                  STATUS_INVALID);
    }
}
