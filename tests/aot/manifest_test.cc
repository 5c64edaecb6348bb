#include "tests/support/support.h"

extern "C" {
#include "aot/manifest/read/read.h"
#include "aot/manifest/read/scope.h"
#include "aot/manifest/read/values.h"
#include "aot/manifest/unroll/unroll.h"
}

class Expressions : public PoolTest {
protected:
    // The value, or "line:column: mistake".
    std::string evaluate(const std::string &text, bool exact = false) {
        Field fields[] = {{FIELD_DIM, "n", value_int(10)},
                          {FIELD_CONFIG, "rate", value_float(0.5)},
                          {FIELD_CONFIG, "type", value_string("float")}};
        Manifest manifest = {};
        manifest.fields = fields;
        manifest.field_count = LENGTH(fields);
        Item item = {};
        item.text = text.c_str();
        item.place = {"f", 1, 1};
        item.text_column = 1;
        const Expression *expression;
        Value value;
        const Scope scope = scope_of(&pool, &manifest);
        if (scope_expression(&scope, &item, "it", &expression) ||
            expression_evaluate(expression, fields, exact, &value))
            return failure_message() + 2;
        return value_show(&pool, value);
    }
};

TEST_F(Expressions, FollowCsRules) {
    const char *cases[][2] = {
        {"2 + 3 * 4", "14"},       {"(2 + 3) * 4", "20"},
        {"n - 3 - 2", "5"},        {"100 / n / 5", "2"},
        {"7 * 3 % 4", "1"},        {"-7 / 2", "-3"},
        {"-7 % 2", "-1"},          {"- -n + +1", "11"},
        {"ceil_div(n, 3)", "4"},   {"ceil_div(n, 5)", "2"},
        {"ceil_div(-7, 2)", "-3"}, {"ceil_div(-7, -2)", "4"},
        {"min(n, 3, 7)", "3"},     {"max(1, rate)", "1.0"},
        {"1.0 / 4", "0.25"},       {"1e-1*n-1", "0.0"},
        {"0x1e+1", "31"},          {"type", "\"float\""},
        {"true", "true"},          {"ceil_div(9223372036854775807, 2)", "4611686018427387904"},
    };
    for (auto [text, value] : cases) EXPECT_EQ(evaluate(text), value) << text;
}

TEST_F(Expressions, CompareAndDecide) {
    for (const char *text :
         {"n == 10", "n != 9", "n <= 10", "n >= 10", "rate < 1", "n > rate", "type == 'float'",
          "type != \"half\"", "not n < 10", "true or false and false", "(n > 1) == true",
          "n == 10 or 1 / 0 == 0", "9007199254740993 > 9007199254740992"})
        EXPECT_EQ(evaluate(text), "true") << text;
    for (const char *text : {"n == 9", "n != 10", "n <= 9", "n >= 11", "n < 10", "n > 10",
                             "not true and false", "false and 1 / 0 == 0"})
        EXPECT_EQ(evaluate(text), "false") << text;
    const char *cases[][2] = {
        {"n = 10", "1:3: expected ==, `and` or `or`, and found '= 10'"},
        {"n > 1 && n < 5", "1:7: expected nothing more, and found '&& n < 5'"},
        {"1 < n < 20", "1:7: expected nothing more, and found '< 20'"},
        {"type == 1", "1:6: this compares a string with an integer; give both one type"},
        {"type < 'z'", "1:6: this compares a string with a string; only numbers have an order"},
        {"not n", "1:5: a condition must be true or false, and this is an integer"},
        {"type == 'float", "1:9: this string has no closing quote"},
    };
    for (auto [text, message] : cases) EXPECT_EQ(evaluate(text), message) << text;
}

TEST_F(Expressions, RefuseWhatHasNoValue) {
    const char *cases[][2] = {
        {"9223372036854775807 + 1", "1:21: this overflows a 64-bit integer"},
        {"-9223372036854775807 - 2", "1:22: this overflows a 64-bit integer"},
        {"4294967296 * 4294967296", "1:12: this overflows a 64-bit integer"},
        {"(-9223372036854775807 - 1) / -1", "1:28: this overflows a 64-bit integer"},
        {"-(-9223372036854775807 - 1)", "1:1: this overflows a 64-bit integer"},
        {"1e308 * n", "1:7: this overflows a float"},
        {"1 / (n - 10)", "1:3: this divides by zero"},
        {"1 % 0", "1:3: this divides by zero"},
        {"ceil_div(n, 0)", "1:1: this divides by zero"},
        {"rate / 0", "1:6: this divides by zero"},
        {"rate % 2", "1:6: % and ceil_div take integers, not floats"},
        {"1 + type", "1:5: this is a string, and arithmetic takes numbers"},
        {"2 * rat", "1:5: there is no dim or config value 'rat'; did you mean 'rate'?"},
        {"ceildiv(n, 2)", "1:1: there is no function 'ceildiv'; did you mean 'ceil_div'?"},
        {"ceil_div(n, 2, 3)", "1:14: expected ')', and found ', 3)'"},
        {"n ** 2", "1:4: expected a number or a name, and found '* 2'"},
        {"n 2", "1:3: expected nothing more, and found '2'"},
        {"0.5f", "1:1: '0.5f' is not a number; write one like 12, 0.5 or 1e-4, with no suffix"},
    };
    for (auto [text, message] : cases) EXPECT_EQ(evaluate(text), message) << text;
    EXPECT_EQ(evaluate(std::string(100000, '(')),
              "1:257: an expression can have at most 256 terms");
    EXPECT_EQ(evaluate("1 / n", true),
              "1:3: 1 / 10 would drop its remainder; make one side a float, as in 1.0 * a / b");
}

static const char valid[] = R"(name: demo
dims:
  batch: [8, 16]
config:
  rate: 0.5
arch: sm_90
kernels:
  scale:
    source: k.cu
    entry: scale<{batch}>
    defines: {N: batch}
    options: [--use_fast_math]
buffers:
  input:
    x: f32[batch, 4]
  output:
    total: f32[]
graphs:
  step:
    - zero: total
    - launch: scale(in x, inout total, f32 rate)
      grid: batch
      block: 32
)";

class Manifests : public PoolTest {
protected:
    Status read(const std::string &from = "", const std::string &to = "") {
        std::string text = valid;
        file = write("m.yaml", text.replace(text.find(from), from.size(), to));
        return manifest_read(&pool, file.c_str(), &manifest);
    }
    std::string combinations() {
        Identity *identities = nullptr;
        size_t count = 0;
        EXPECT_OK(manifest_combinations(&pool, &manifest, &identities, &count));
        std::string text;
        for (const Identity *one = identities; one < identities + count; one++)
            text += pool_format(&pool, "%s %s; ", target_name(one->target).text,
                                fields_show(&pool, one->fields, one->field_count));
        return text;
    }
    std::string file;
    Manifest manifest = {};
};

TEST_F(Manifests, ReportEachMistakeWithItsPlaceAndCause) {
    ASSERT_OK(read());
    // What is replaced, by what, and how the message starts.
    const char *cases[][3] = {
        {"name: demo\n", "", "1:1: a manifest needs 'name'"},
        {"demo", "a/b", "1:7: 'a/b' can't name a program"},
        {"kernels", "kernals", "7:1: a manifest has no key 'kernals'; did you mean 'kernels'?"},
        {"[8, 16]", "[8, 1.5]", "3:14: dim 'batch' must be an integer or a list of them"},
        {"[8, 16]", "8, 16", "3:10: dim 'batch' must be an integer or a list of them"},
        {"[8, 16]", "[]", "3:3: 'batch' must have from 1 to 10000 values"},
        {"[8, 16]", "010", "3:10: 010 may be octal or decimal"},
        {"[8, 16]", "[1,024]", "3:13: 024 may be octal or decimal"},
        {"0.5", "[0.5, a]", "5:3: the values of 'rate' must be of one type"},
        {"0.5", "0,5", "5:9: '0,5' is not a number; write one like 0.5, or a list like [1, 2]"},
        {"0.5", "1e-3, 1e-4", "5:9: '1e-3, 1e-4' is not a number"},
        {"0.5", ".inf", "5:9: '.inf' is not a number"},
        {"rate:", "batch:", "5:3: 'batch' is both a dim and a config value"},
        {"rate:", "learning-rate:", "5:3: 'learning-rate' can't name a config value"},
        {"sm_90", "[sm_90, sm_75]", "6:15: 'sm_75' is not a target; the choices are sm_80, "},
        {"sm_90", "[]", "6:7: arch is empty"},
        {"arch: sm_90", "include: /dev/null", "6:10: /dev/null is not a directory"},
        {"source", "src", "9:5: a kernel has no key 'src'; the choices are source, entry,"},
        {"    source: k.cu\n", "", "9:5: a kernel needs 'source'"},
        {"{batch}>", "{bach}>",
         "10:19: there is no dim or config value 'bach'; did you mean 'batch'?"},
        {"{batch}>", "{batch>", "10:24: expected '}', and found '>'"},
        {"scale<{batch}>", "''", "10:12: entry is empty"},
        {"{N: batch}", "{N: float}", "11:18: there is no dim or config value 'float'"},
        {"--use_fast_math", "-O3 -G", "12:15: '-O3 -G' is not one option"},
        {"--use_fast_math", "-DA=1 -DB=2", "12:15: '-DA=1 -DB=2' is not one option"},
        {"--use_fast_math", "-Ilib", "12:15: the option -Ilib can't be used: list directories"},
        {"--use_fast_math", "-arch=sm_80", "12:15: the option -arch=sm_80 can't be used"},
        {"input", "inputs", "14:3: buffers has no key 'inputs'; did you mean 'input'?"},
        {"f32[batch", "fp32[batch", "15:8: there is no type 'fp32'; did you mean 'f32'?"},
        {"batch, 4]", "batch 4]", "15:18: expected ']', and found '4]'"},
        {"total: f32", "x: f32", "17:5: there is already a tensor 'x', on line 15"},
        {"zero: total", "zero: totl", "20:13: there is no tensor 'totl'; did you mean 'total'?"},
        {"- launch", "  launch", "20:7: a zero step has no other keys"},
        {"scale(", "scael(", "21:15: there is no kernel 'scael'; did you mean 'scale'?"},
        {"in x,", "x,", "21:21: an argument starts with how its tensor is used"},
        {"in x,", "in x", "21:26: expected ')', and found 'inout total"},
        {"f32 rate", "f32 rte",
         "21:44: there is no dim or config value 'rte'; did you mean 'rate'?"},
        {"grid: batch", "grid: 1, 2, 3, 4", "22:22: a grid has at most three sizes"},
        {"grid: batch", "grid: [min(1, 2)]", "22:19: expected ',', but 'min(1' ends here"},
        {"      block: 32\n", "", "21:7: a launch needs 'block'"},
        {"block:", "blocks:", "23:7: a step has no key 'blocks'; did you mean 'block'?"},
    };
    for (auto [from, to, start] : cases) {
        EXPECT_EQ(read(from, to), STATUS_INVALID) << to;
        EXPECT_EQ(std::string(failure_message()).rfind(file + ":" + start, 0), 0U)
            << failure_message() << "\nshould start with " << start;
    }
}

TEST_F(Manifests, GiveConfigValuesTheTypeThatYamlDoes) {
    const char *cases[][2] = {{"1e-4", "0.0001"},     {"3", "3"},
                              {"off", "false"},       {"True", "true"},
                              {"half", "\"half\""},   {"'1.10'", "\"1.10\""},
                              {"\"007\"", "\"007\""}, {"'no'", "\"no\""},
                              {"'true'", "\"true\""}, {"7b", "\"7b\""},
                              {"'0,5'", "\"0,5\""},   {"1.2.3", "\"1.2.3\""},
                              {"!!str 1", "\"1\""},   {"!!float '1e-4'", "0.0001"}};
    for (auto [written, value] : cases) {
        ASSERT_OK(read("0.5", written));
        EXPECT_STREQ(value_show(&pool, manifest.fields[1].value), value);
    }
}

TEST_F(Manifests, ListEachCombinationOnce) {
    ASSERT_OK(read("0.5", "[1, 0.5, 1.0]"));
    EXPECT_EQ(combinations(), "sm_90 batch=8 rate=1.0; sm_90 batch=8 rate=0.5; "
                              "sm_90 batch=16 rate=1.0; sm_90 batch=16 rate=0.5; ");
    ASSERT_OK(manifest_set(&pool, &manifest, "batch", "4, 4"));
    ASSERT_OK(manifest_set(&pool, &manifest, "rate", "2"));
    ASSERT_OK(manifest_set_targets(&pool, &manifest, "8.0,sm_90a,sm_80"));
    EXPECT_EQ(combinations(), "sm_80 batch=4 rate=2.0; sm_90a batch=4 rate=2.0; ");
    EXPECT_FAILURE(manifest_set(&pool, &manifest, "bacth", "1"), STATUS_INVALID, "mean 'batch'?");
    EXPECT_FAILURE(manifest_set(&pool, &manifest, "batch", "x"), STATUS_INVALID, "an integer");
}

TEST_F(Manifests, LimitTheirCombinations) {
    std::string dims = "dims:\n";
    for (int i = 0; i < 70; i++) dims += "  d" + std::to_string(i) + ": [1, 2]\n";
    ASSERT_OK(read("dims:\n", dims));
    Identity *identities;
    size_t count;
    EXPECT_FAILURE(manifest_combinations(&pool, &manifest, &identities, &count), STATUS_INVALID,
                   "more than 100000 bundles");
}
