// Values and their spellings: text, JSON, binary records, units and near names.
#include <clocale>
#include <cmath>
#include <cstring>
#include <random>

#include "tests/support/support.h"

extern "C" {
#include "base/clock.h"
#include "base/codec.h"
#include "base/digest_map.h"
#include "base/json.h"
#include "base/settings.h"
#include "base/suggest.h"
}

class Values : public PoolTest {
protected:
    std::string canonical(const char *text) {
        Value value;
        return value_parse(text, &value) ? failure_message() : value_show(&pool, value);
    }
};

TEST_F(Values, HaveOneSpellingEach) {
    const char *cases[][2] = {
        {"0", "0"},
        {"+7", "7"},
        {"1_000", "1000"},
        {"0x1F", "31"},
        {"-0x10", "-16"},
        {"-9223372036854775808", "-9223372036854775808"},
        {"1.", "1.0"},
        {".5", "0.5"},
        {"1e-4", "0.0001"},
        {"1E3", "1000.0"},
        {"-0.0", "-0.0"},
        {"0.30000000000000004", "0.30000000000000004"},
        {"TRUE", "true"},
        {"False", "false"},
        {"float", "\"float\""},
        {"1e", "\"1e\""},
        {".", "\".\""},
        {"", "\"\""},
        {"a\"\\\n\t", R"("a\"\\\n\u0009")"},
    };
    for (auto [text, spelling] : cases) EXPECT_EQ(canonical(text), spelling) << text;
}

TEST_F(Values, RefuseNumbersThatWouldChange) {
    Value value;
    EXPECT_FAILURE(value_parse("010", &value), STATUS_INVALID, "octal or decimal");
    EXPECT_FAILURE(value_parse("9223372036854775808", &value), STATUS_INVALID, "overflows");
    EXPECT_FAILURE(value_parse("1e999", &value), STATUS_INVALID, "out of a float's range");
    EXPECT_FAILURE(value_parse("1e-999", &value), STATUS_INVALID, "out of a float's range");
    EXPECT_FAILURE(value_parse(std::string(200, '1').c_str(), &value), STATUS_INVALID, "too long");
}

TEST_F(Values, ReadBackExactly) {
    std::mt19937_64 random(1);
    for (int i = 0; i < 3000; i++) {
        const uint64_t bits = random();
        double real;
        char string[9] = {};
        memcpy(&real, &bits, sizeof real);
        memcpy(string, &bits, sizeof bits);
        for (Value value : {value_float(std::isfinite(real) ? real : 5e-324),
                            value_int(static_cast<int64_t>(bits)), value_string(string)}) {
            Value back;
            ASSERT_OK(value_read(&pool, value_show(&pool, value), &back));
            ASSERT_TRUE(value_equal(value, back)) << value_show(&pool, value);
        }
    }
}

TEST_F(Values, RefuseMalformedQuoting) {
    Value value;
    for (const char *text : {"\"", "\"a", "\"a\\", R"("\x")", R"("\u00")", R"("\u0000")", "\"a\"b"})
        EXPECT_FAILURE(value_read(&pool, text, &value), STATUS_INVALID, "not a quoted") << text;
}

TEST_F(Values, OfDifferentTypesOrSignsDiffer) {
    EXPECT_FALSE(value_equal(value_int(1), value_float(1)));
    EXPECT_FALSE(value_equal(value_int(1), value_bool(true)));
    EXPECT_FALSE(value_equal(value_float(0.0), value_float(-0.0)));
}

TEST_F(Values, IgnoreALocaleWithADecimalComma) {
    const std::string make = "localedef -i de_DE -f ISO-8859-1 '" + path("de") + "' 2>/dev/null";
    if (system(make.c_str()) == 0) setenv("LOCPATH", directory.c_str(), 1);
    const bool exists = setlocale(LC_NUMERIC, "de") || setlocale(LC_NUMERIC, "de_DE.UTF-8");
    unsetenv("LOCPATH");
    if (!exists) GTEST_SKIP() << "this machine has no German locale, and can't make one";
    double seconds = 0;
    EXPECT_EQ(canonical("0.25"), "0.25");
    EXPECT_OK(parse_duration("1.5m", &seconds));
    EXPECT_EQ(seconds, 90);
    EXPECT_STREQ(pool_format(&pool, "%.1f", 0.5), "0,5") << "the caller's locale must stay";
    setlocale(LC_NUMERIC, "C");
}

TEST_F(Values, MakeValidJson) {
    Json json = {};
    json.text.pool = &pool;
    json.expand = 1;
    json_begin_object(&json, nullptr);
    json_string(&json, "a\"", "caf\xc3\xa9 \xff\n");
    json_begin_array(&json, "list");
    json_string(&json, nullptr, nullptr);
    json_value(&json, nullptr, value_float(NAN));
    json_value(&json, nullptr, value_bool(true));
    json_count(&json, nullptr, UINT64_MAX);
    json_end_array(&json);
    json_begin_object(&json, "empty");
    json_end_object(&json);
    json_end_object(&json);
    EXPECT_STREQ(text_string(&json.text), "{\n"
                                          "  \"a\\\"\": \"caf\xc3\xa9 \xef\xbf\xbd\\n\",\n"
                                          "  \"list\": [null, null, true, 18446744073709551615],\n"
                                          "  \"empty\": {}\n"
                                          "}\n");
}

struct Record {
    uint64_t number;
    const char *name;
    uint32_t *items;
    size_t count;
};

static void code_record(Codec *codec, Record *record) {
    codec_u64(codec, &record->number);
    codec_string(codec, &record->name);
    record->items = static_cast<uint32_t *>(
        codec_array(codec, record->items, &record->count, sizeof *record->items));
    for (size_t i = 0; i < record->count; i++) codec_u32(codec, &record->items[i]);
}

class Codecs : public PoolTest {
protected:
    Status read(const std::string &bytes) {
        Codec codec = codec_reader(&pool, bytes_of(bytes));
        code_record(&codec, &record);
        return codec_read_all(&codec);
    }
    const std::string stored{"\2\1\0\0\0\0\0\0\2\0\0\0ab\1\0\0\0\7\0\0\0", 22};
    Record record = {};
};

TEST_F(Codecs, AreLittleEndianBothWays) {
    ASSERT_OK(read(stored));
    EXPECT_EQ(record.number, 0x102U);
    EXPECT_STREQ(record.name, "ab");
    ASSERT_EQ(record.count, 1U);
    EXPECT_EQ(record.items[0], 7U);
    Codec codec = codec_writer(&pool);
    Bytes bytes;
    code_record(&codec, &record);
    ASSERT_OK(codec_written(&codec, &bytes));
    EXPECT_EQ(string_of(bytes), stored);
}

TEST_F(Codecs, RefuseDamage) {
    for (size_t size = 0; size < stored.size(); size++)
        EXPECT_EQ(read(stored.substr(0, size)), STATUS_CORRUPT) << size;
    EXPECT_FAILURE(read(stored + "x"), STATUS_CORRUPT, "after its end");
    EXPECT_FAILURE(read(std::string(stored).replace(12, 1, 1, '\0')), STATUS_CORRUPT, "zero byte");
    EXPECT_FAILURE(read(std::string(stored).replace(14, 4, 4, '\xff')), STATUS_CORRUPT, "longer");
}

TEST_F(Values, DigestsAreXxh3AndCanBeLookedUp) {
    // xxHash's published value for no input.
    EXPECT_STREQ(digest_hex(digest_of(bytes_of(""))).text, "99aa06d3014798d86001c324468d497f");
    Digest parsed;
    ASSERT_TRUE(digest_parse("99AA06D3014798D86001C324468D497F", &parsed));
    EXPECT_TRUE(digest_equal(parsed, digest_of(bytes_of(""))));
    EXPECT_FALSE(digest_parse("99aa06d3014798d86001c324468d497", &parsed));
    EXPECT_FALSE(digest_parse("99aa06d3014798d86001c324468d497f0", &parsed));
    DigestMap map = {};
    map.pool = &pool;
    const auto key = [](size_t i) { return digest_of(bytes_of(std::to_string(i))); };
    for (size_t i = 0; i < 2000; i++) ASSERT_OK(digest_map_put(&map, key(i % 1000), i));
    EXPECT_EQ(map.count, 1000U);
    for (size_t i = 0; i < 1000; i++) ASSERT_EQ(*digest_map_find(&map, key(i)), i + 1000);
    EXPECT_EQ(digest_map_find(&map, key(1000)), nullptr);
}

TEST(Suggestions, GiveTheNearestNameOrElseTheChoices) {
    const char *const names[] = {"batch", "classes", "features", nullptr};
    const char *cases[][2] = {{"bacth", "; did you mean 'batch'?"},
                              {"CLASSES", "; did you mean 'classes'?"},
                              {"feature", "; did you mean 'features'?"},
                              {"zzz", "; the choices are batch, classes, features"}};
    for (auto [wanted, hint] : cases) {
        failure_set(0, "%s", "");
        suggest_from(wanted, names);
        EXPECT_STREQ(failure_message(), hint);
    }
    const NamedArray array = {static_cast<const void *>(names), 3, sizeof *names};
    size_t index;
    for (size_t i = 0; i < 3; i++) {
        ASSERT_OK(named_find(array, "dim", names[i], &index));
        EXPECT_EQ(index, i);
    }
    EXPECT_FAILURE(named_find(array, "dim", std::string(9000, 'x').c_str(), &index), STATUS_INVALID,
                   "there is no dim 'xxx");
}

TEST(Units, OfSize) {
    const std::pair<const char *, uint64_t> cases[] = {
        {"0", 0},        {"12B", 12},           {"2k", 2048},
        {"2KB", 2000},   {"1.5 GiB", 3U << 29}, {"1TB", 1000000000000},
        {"3Mi", 3 << 20}};
    uint64_t bytes;
    for (auto [text, expected] : cases) {
        ASSERT_OK(parse_size(text, &bytes));
        EXPECT_EQ(bytes, expected) << text;
    }
    for (const char *text : {"", "G", "-1", "1,5G", "1X", "1GBs", "99999999T"})
        EXPECT_FAILURE(parse_size(text, &bytes), STATUS_INVALID, "is not a size") << text;
}

TEST(Units, OfTime) {
    const std::pair<const char *, double> cases[] = {
        {"30", 30}, {"500ms", 0.5}, {"10m", 600}, {"1.5 h", 5400}, {"7d", 604800}, {"1w", 604800}};
    double seconds;
    for (auto [text, expected] : cases) {
        ASSERT_OK(parse_duration(text, &seconds));
        EXPECT_DOUBLE_EQ(seconds, expected) << text;
    }
    for (const char *text : {"", "s", "-1s", "1M", "1h30m", "9999999d"})
        EXPECT_FAILURE(parse_duration(text, &seconds), STATUS_INVALID, "not a duration") << text;
}

TEST(BackOff, DoublesUpToItsLimitLessAtMostHalf) {
    for (int attempt = 1; attempt < 200; attempt++) {
        const double whole = std::min(std::ldexp(0.25, attempt - 1), 8.0),
                     delay = clock_back_off(attempt, 0.25, 8);
        EXPECT_LE(delay, whole);
        EXPECT_GT(delay, whole / 2);
    }
}
