// What fuzzing has found, each as the smallest input that shows it.
#include "tests/support/support.h"

extern "C" {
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
