// Secret keys are taken out of any text, and the rest of it stays as it is.
#include "tests/support/support.h"

extern "C" {
#include "base/secret.h"
}

static const std::string PREFIX = SECRET_KEY_PREFIX, KEY = PREFIX + std::string(64, 'a'),
                         HIDDEN = PREFIX + SECRET_HIDDEN;

static std::string hide(std::string text) {
    secret_hide(text.data());
    return text.c_str();
}

TEST(Secret, EveryKeyIsHiddenWhereverItStands) {
    EXPECT_EQ(hide(KEY), HIDDEN);
    EXPECT_EQ(hide("'" + KEY + "':" + KEY + KEY + "\n"),
              "'" + HIDDEN + "':" + HIDDEN + HIDDEN + "\n");
    EXPECT_EQ(hide("mega" + KEY), "mega" + HIDDEN);
    EXPECT_EQ(hide(PREFIX + KEY), PREFIX + HIDDEN);
    EXPECT_EQ(hide(KEY.substr(0, 40) + "..."), HIDDEN + "...");
    EXPECT_EQ(hide("MEGAAOT-SECRET-KEY-" + std::string(64, 'F')), "MEGAAOT-SECRET-KEY-(hidden)");
}

TEST(Secret, OtherTextStays) {
    for (const std::string &text : {std::string(), PREFIX, PREFIX + "ci.key", PREFIX + "2031",
                                    "ed25519-" + std::string(64, 'a')})
        EXPECT_EQ(hide(text), text);
}

// A trainer gets this message from the library, with none of the command's output in between.
TEST(Secret, AFailureNeverHoldsOne) {
    failure_set(0, "cannot open %s", KEY.c_str());
    failure_prefix("%s: ", KEY.c_str());
    failure_append(" (%s)", KEY.c_str());
    EXPECT_EQ(failure_message(), HIDDEN + ": cannot open " + HIDDEN + " (" + HIDDEN + ")");
}
