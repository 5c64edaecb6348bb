// Layers, repeats, conditions and slices, as they are unrolled before anything is compiled.
#include "tests/support/support.h"

extern "C" {
#include "aot/manifest/model/describe.h"
#include "aot/manifest/read/read.h"
#include "aot/manifest/unroll/unroll.h"
}

static const char valid[] = R"yaml(name: demo
dims: {depth: 2}
config: {mode: fast}
derived: {wide: 2 * narrow, narrow: depth + 1}
kernels:
  k: {source: k.cu}
layers:
  unit:
    parameters: size
    buffers:
      state: {w: "f32[size]"}
      saved: {kept: "f32[size]"}
      scratch: {t: "f32[size]"}
    routines:
      go(in a, out b, n):
        - {launch: "k(in a[n:], out t, out kept, out b)", grid: n + 1, block: size}
      clear(n):
        - zero: w[n]
  pair:
    parts: {first: unit(narrow), second: unit(wide)}
    routines:
      go(i):
        - run: first.go(in x[i], out x[i + 1], i)
        - run: second.go(in first.kept, null, 0)
parts:
  pairs: pair[depth]
buffers:
  state:
    x: f32[depth + 1, 4]
graphs:
  step:
    - repeat: depth
      as: i
      backwards: yes
      steps:
        - run: pairs[i].go(i)
    - if: mode == 'fast'
      each: clear(n)
      as: n
    - copy: in x[0, 1:3], out x[1:, 3]
)yaml";

class Layers : public PoolTest {
protected:
    Status unroll(const std::string &from = "", const std::string &to = "") {
        std::string text = valid;
        file = write("m.yaml", text.replace(text.find(from), from.size(), to));
        TRY(manifest_read(&pool, file.c_str(), &manifest));
        return manifest_unroll(&pool, &manifest, manifest.fields, &program);
    }
    // A line for each: its block, and each argument's tensor, first element and count.
    std::string steps() {
        std::string text;
        for (size_t i = 0; i < program.graphs[0].step_count; i++) {
            const Step &step = program.graphs[0].steps[i];
            text += pool_format(&pool, "%s:", step.block ? step.block : "");
            for (size_t a = 0; a < step.argument_count; a++) {
                const Argument &argument = step.arguments[a];
                text +=
                    !is_tensor(&argument)
                        ? " null"
                        : pool_format(&pool, " %s %zu+%zu", program.tensors[argument.tensor].name,
                                      argument.view.offset, view_count(argument.view));
            }
            text += "\n";
        }
        return text;
    }
    std::string described() {
        Text text = {};
        text.pool = &pool;
        manifest_describe(&text, &manifest);
        return text_string(&text);
    }
    std::string file;
    Manifest manifest = {};
    Unrolled program = {};
};

TEST_F(Layers, AreWrittenOutWithTensorsOfTheirOwn) {
    ASSERT_OK(unroll());
    EXPECT_EQ(
        steps(),
        "pairs.1.go: x 5+3 pairs.1.first.t@1 0+3 pairs.1.first.kept 0+3 x 8+4\n"
        "pairs.1.go: pairs.1.first.kept 0+3 pairs.1.second.t@1 0+6 pairs.1.second.kept 0+6 null\n"
        "pairs.0.go: x 0+4 pairs.0.first.t@1 0+3 pairs.0.first.kept 0+3 x 4+4\n"
        "pairs.0.go: pairs.0.first.kept 0+3 pairs.0.second.t@1 0+6 pairs.0.second.kept 0+6 null\n"
        "each clear: pairs.0.first.w 0+1\n"
        "each clear: pairs.0.second.w 1+1\n"
        "each clear: pairs.1.first.w 2+1\n"
        "each clear: pairs.1.second.w 3+1\n"
        ": x 1+2 x 7+2\n");
    const Step &first = program.graphs[0].steps[0];
    int64_t grid, block;
    ASSERT_OK(expression_integer(first.launch->grid.sizes[0], first.fields, "", 0, 9, &grid));
    ASSERT_OK(expression_integer(first.launch->block.sizes[0], first.fields, "", 0, 9, &block));
    EXPECT_EQ(grid, 2);
    EXPECT_EQ(block, 3);
}

TEST_F(Layers, HaveFreshScratchInEachRunAndOneSavedTensor) {
    ASSERT_OK(unroll("pairs[i].go", "pairs[0].go"));
    EXPECT_NE(steps().find("pairs.0.first.t@2 0+3 pairs.0.first.kept "), std::string::npos);
    size_t index;
    EXPECT_FAILURE(named_find(NAMED(program.tensors, program.tensor_count), "tensor",
                              "pairs.1.first.kept", &index),
                   STATUS_INVALID, "there is no");
}

TEST_F(Layers, LeaveOutWhatAConditionOrAnEmptyRepeatDoes) {
    ASSERT_OK(unroll("fast}", "slow}"));
    EXPECT_EQ(program.graphs[0].step_count, 5U);
    ASSERT_OK(unroll("repeat: depth", "repeat: 0"));
    EXPECT_EQ(program.graphs[0].step_count, 5U);
}

TEST_F(Layers, PutEveryPartOfThemselvesInTheRevision) {
    ASSERT_OK(unroll());
    const std::string usual = described();
    const char *changes[][2] = {
        {"2 * narrow", "3 * narrow"},
        {"unit(wide)", "unit(narrow * 3)"},
        {"pair[depth]", "pair[depth * 1]"},
        {"state: {w", "output: {w"},
        {"saved: {kept: \"f32[size]\"}\n      scratch: {", "saved: {kept: \"f32[size]\", "},
        {"a[n:]", "a[n]"},
        {"a[n:]", "a[n:2]"},
        {"in first.kept", "in second.kept"},
        {"null, 0", "out x, 0"},
        {"null, 0", "null, 1"},
        {"repeat: depth", "repeat: 1"},
        {"backwards: yes", "backwards: no"},
        {"pairs[i]", "pairs[0]"},
        {"== 'fast'", "!= 'fast'"},
        {"'fast'", "'slow'"},
        {"each: clear(n)", "each: clear(0)"},
        {"x[1:, 3]", "x[1:, 2]"},
        {"block: size", "block: size, cluster: 2"},
        {"block: size", "block: size, cooperative: true"},
        {"block: size", "block: size, programmatic: true"},
    };
    for (auto [from, to] : changes) {
        ASSERT_OK(unroll(from, to));
        EXPECT_NE(described(), usual) << to;
    }
    ASSERT_OK(unroll("x[i + 1], i", "x[ (i)+1 ] , i"));
    EXPECT_EQ(described(), usual);
}

TEST_F(Layers, ReportEachMistakeWithItsCause) {
    // What is replaced, by what, and part of the message.
    const char *cases[][3] = {
        {"depth + 1}", "wide}", "'narrow' is derived from itself"},
        {"wide: 2", "depth: 2, wide: 2", "4:11: there is already a value 'depth'"},
        {"parameters: size", "parameters: wide", "9:17: there is already a value 'wide'"},
        {"as: i", "as: depth", "33:11: there is already a value 'depth'"},
        {"unit(narrow)", "unti(narrow)", "20:20: there is no layer 'unti'; did you mean 'unit'?"},
        {"unit(narrow)", "unit", "20:20: 'unit' has 1 parameter, and this gives 0"},
        {"unit(narrow)", "unit(narrow / 2)", "3 / 2 would drop its remainder"},
        {"unit(narrow)", "unit(0)",
         "a tensor's size is 0; it must be from 1 to 17592186044416 (in pairs.0.first)"},
        {"unit(wide)", "unit(wide), third: pair", "is 'pair' a part of itself?"},
        {"pair[depth]", "pair[200000]", "a program can have at most 262144 parts"},
        {"  pairs: pair", "  x: pair", "26:3: there is already a tensor 'x' here"},
        {"go(in a,", "go(in w,", "15:10: there is already a tensor 'w' here"},
        {"go(in a,", "go(i32 a,",
         "15:10: a routine takes `in x`, `out x` or `inout x`, or a value"},
        {"clear(n):", "go(n):", "there is already a routine 'go'"},
        {"in a[n:]", "inout a[n:]", "16:23: this writes 'a', which 'go' takes as `in`"},
        {"in a[n:]", "in a[n, 0]", "16:31: 'a' has only 1 dimension here (in pairs.1.first.go)"},
        {"in a[n:]", "in a[n:1]", "16:30: the end is 1; it must be from 2 to 4, to slice 'a'"},
        {"x[i + 1]", "x[i + 2]",
         "the index is 3; it must be from 0 to 2, to slice 'x' (in pairs.1.go)"},
        {"x[0, 1:3]", "x[-1]", "the index is -1"},
        {"in first.kept", "in first.t", "24:35: 't' lasts for one run of its layer"},
        {"in first.kept", "in frist.kept",
         "24:29: there is no part 'frist'; did you mean 'first'?"},
        {"in first.kept", "in first.x", "24:35: there is no tensor 'x'"},
        {"in first.kept", "in first", "24:29: 'first' is a part; follow it with '.'"},
        {"in first.kept", "out first.kept",
         "24:26: expected `in` and a tensor (the routine is go(in a, out b, n), on line 15)"},
        {"null, 0", "null", "'n' is missing"},
        {"pairs[i].go", "pairs.go", "36:16: 'pairs' is a row of parts"},
        {"pairs[i].go", "pairs[i + 1].go", "36:22: the part's index is 2; it must be from 0 to 1"},
        {"pairs[i].go", "pairs[i].goo", "there is no routine 'goo'; did you mean 'go'?"},
        {"second.go(in first.kept, null, 0)", "go(i)", "does 'go' run itself?"},
        {"{launch: \"k(in a[n:], out t, out kept, out b)\", grid: n + 1, block: size}",
         "zero: kept, b", "'b' is null here"},
        {"each: clear", "each: claer", "no part has a routine 'claer'; did you mean 'clear'?"},
        {"  pairs: pair[depth]",
         "  pairs: pair[depth]\n  one: unit(1)\nroutines: {all: [each: go(0)]}",
         "take different arguments"},
        {"mode == 'fast'", "depth", "37:11: if must be true or false, and this is an integer"},
        {"mode == 'fast'", "mode == fast", "there is no dim or config value 'fast'"},
        {"x[0, 1:3]", "x[i]", "there is no dim or config value 'i'"},
        {"out x[1:, 3]", "x[1]", "(copy takes `in a, out b`)"},
        {"repeat: depth", "repeat: -1", "repeat is -1"},
        {"  step:", "  idle: [{repeat: 1000000, steps: [{repeat: 1000000, steps: []}]}]\n  step:",
         "at most 33554432 steps, arguments and values"},
        {"  step:", "  idle: [{if: false, zero: x}]\n  step:", "a graph must have from 1 to"},
        {"graphs:", "gradients: {g: {tensors: unit.t}}\ngraphs:", "'t' lasts for one run"},
    };
    for (auto [from, to, part] : cases) {
        SCOPED_TRACE(to);
        EXPECT_FAILURE(unroll(from, to), STATUS_INVALID, part);
    }
}
