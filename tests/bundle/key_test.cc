#include <set>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "bundle/key.h"
}

class Keys : public PoolTest {
protected:
    Key make(std::vector<Field> fields, Target target = {90, TARGET_SPECIFIC}) {
        Identity identity = {"gpt-2.small", {}, target, fields.data(), fields.size()};
        Key key = {};
        EXPECT_TRUE(digest_parse("000102030405060708090a0b0c0d0e0f", &identity.revision));
        EXPECT_OK(key_make(&pool, &identity, &key));
        return key;
    }
};

TEST_F(Keys, TheTextIsCanonicalAndReadsBack) {
    const Key key = make({{FIELD_CONFIG, "rate", value_float(3e-5)},
                          {FIELD_DIM, "seq", value_int(-1)},
                          {FIELD_CONFIG, "act", value_string("a \"b\"\n")},
                          {FIELD_CONFIG, "bias", value_bool(true)},
                          {FIELD_DIM, "batch", value_int(8)},
                          {FIELD_CONFIG, "scale", value_float(2)}});
    EXPECT_STREQ(key.text, R"(format 1
name gpt-2.small
revision 000102030405060708090a0b0c0d0e0f
target sm_90a
dim batch 8
dim seq -1
config act "a \"b\"\n"
config bias true
config rate 3e-05
config scale 2.0
)");
    // What `xxhsum -H2` gives for that text.
    EXPECT_STREQ(digest_hex(key.digest).text, "323ca3bc9228bcbd8d798f6197e16dbf");
    Identity parsed;
    ASSERT_OK(key_parse(&pool, key.text, &parsed));
    EXPECT_STREQ(field_find(parsed.fields, parsed.field_count, "act")->value.string, "a \"b\"\n");
}

TEST_F(Keys, ValuesThatOnlyLookAlikeGiveDifferentKeys) {
    const Value values[] = {value_int(1),           value_float(1),
                            value_bool(true),       value_string("1"),
                            value_string("true"),   value_float(0.0),
                            value_float(-0.0),      value_float(0.3),
                            value_float(0.1 + 0.2), value_string("1\nconfig b 2")};
    std::set<std::string> keys;
    for (const Value &value : values)
        keys.insert(digest_hex(make({{FIELD_CONFIG, "a", value}}).digest).text);
    keys.insert(digest_hex(make({{FIELD_DIM, "a", value_int(1)}}).digest).text);
    EXPECT_EQ(keys.size(), LENGTH(values) + 1);
}

TEST_F(Keys, TextThatIsNotCanonicalIsRefused) {
    const std::string good = make({{FIELD_DIM, "b", value_int(1)}}).text;
    for (const std::string &text :
         {good + "dim a 1\n", good + "config c 1.50\n", good + "config c \"open\n",
          good + "other c 1\n", good + "dim c 1.5\n", good + "\n", good.substr(0, good.size() - 1),
          good.substr(9), std::string()}) {
        Identity parsed;
        EXPECT_FAILURE(key_parse(&pool, text.c_str(), &parsed), STATUS_CORRUPT, "malformed")
            << text;
    }
}

TEST(Targets, AreReadAsPeopleWriteThem) {
    Target target;
    for (const char *text : {"sm_90a", "SM_90A", "sm90a", "90a", "9.0a"}) {
        ASSERT_OK(target_parse(text, &target));
        EXPECT_STREQ(target_name(target).text, "sm_90a");
    }
    for (const char *text : {"", "sm_75", "sm_80a", "sm_90f", "sm_100af", "sm_91", "compute_90",
                             "sm_90ab", "9", "99999999999990"})
        EXPECT_FAILURE(target_parse(text, &target), STATUS_INVALID, "the choices are sm_80, ")
            << text;
}

TEST(Targets, CodeServesATargetOnlyIfItRunsWhereverThatIsChosen) {
    const std::tuple<const char *, const char *, bool> cases[] = {
        {"80", "89", true},      {"89", "80", false},     {"90a", "90", true},
        {"100a", "100a", true},  {"100a", "100", false},  {"100a", "100f", false},
        {"100a", "103a", false}, {"103a", "103", false},  {"100f", "103a", true},
        {"100f", "100", true},   {"100f", "120f", false}, {"110a", "110", true}};
    for (const auto &[made, wanted, serves] : cases) {
        Target code, target;
        ASSERT_OK(target_parse(made, &code));
        ASSERT_OK(target_parse(wanted, &target));
        EXPECT_EQ(target_serves(code, target), serves) << made << " for " << wanted;
    }
}

TEST(Targets, ADeviceRunsItsOwnAndEarlierOnesOfItsGeneration) {
    const std::pair<uint32_t, const char *> cases[] = {
        {80, "sm_80 "},
        {89, "sm_89 sm_86 sm_80 "},
        {87, "sm_87 "},
        {90, "sm_90a sm_90 "},
        {103, "sm_103a sm_103f sm_103 sm_100f sm_100 "},
        {107, "sm_103f sm_103 sm_100f sm_100 "},
        {110, "sm_110a sm_110f sm_110 "},
        {121, "sm_121a sm_121f sm_121 sm_120f sm_120 "},
        {75, ""}};
    for (const auto &[sm, expected] : cases) {
        Target choices[TARGET_CHOICES_MAX];
        std::string names;
        for (size_t i = 0, count = target_choices(sm, choices); i < count; i++)
            names += std::string(target_name(choices[i]).text) + " ";
        EXPECT_EQ(names, expected);
    }
}
