// Mistakes in a manifest's collectives, gradients and schedule that show before it is compiled.
#include "tests/support/support.h"

extern "C" {
#include "aot/manifest/model/schedule.h"
#include "aot/manifest/read/read.h"
#include "aot/manifest/unroll/no_sync.h"
#include "aot/manifest/unroll/unroll.h"
}

static const char valid[] = R"yaml(name: demo
dims: {world_size: 2}
kernels:
  k: {source: k.cu}
buffers:
  parameter: {w: "f32[4]"}
  state: {dw: "f32[4]", db: "f32[4]", half: "f16[4]", count: "i32[4]"}
  scratch: {s: "f32[2]"}
gradients:
  model:
    tensors: dw, db
    hook: sum
graphs:
  step:
    - {launch: "k(inout dw, inout db)", grid: 1, block: 1}
    - sync: model
      no_sync: add
    - reduce_scatter: in dw, out s
      reduction: max
    - broadcast: inout w
schedule:
  recheck: yes
)yaml";

class Gradients : public PoolTest {
protected:
    Status read(const std::string &from = "", const std::string &to = "") {
        std::string text = valid;
        file = write("m.yaml", text.replace(text.find(from), from.size(), to));
        Unrolled program;
        TRY(manifest_read(&pool, file.c_str(), &manifest));
        TRY(manifest_unroll(&pool, &manifest, manifest.fields, &program));
        return no_sync_check(&pool, &program);
    }
    std::string file;
    Manifest manifest = {};
};

TEST_F(Gradients, ReportEachMistakeWithItsPlaceAndCause) {
    ASSERT_OK(read());
    const auto hook = [](const std::string &key, const std::string &arguments) {
        return key + ": {launch: \"k(" + arguments + ")\", grid: 1, block: 1}";
    };
    // What is replaced, by what, and how the message starts.
    const std::string cases[][3] = {
        {"broadcast", "brodcast", "20:7: a step has no key 'brodcast'; did you mean 'broadcast'?"},
        {"inout w", "", "20:17: broadcast is empty; give `inout a` or `in a, out b`"},
        {"inout w", "w", "20:18: an argument starts with how its tensor is used"},
        {"inout w", "in w", "20:18: broadcast takes `inout a` or `in a, out b`"},
        {"inout w", "inout w, inout dw", "20:18: broadcast takes `inout a` or"},
        {"inout w", "in w, out w", "20:24: 'w' is on both sides"},
        {"inout w", "in w, out half", "20:24: 'w' is f32 and 'half' is f16"},
        {"in dw, out s", "inout dw", "18:23: reduce_scatter takes `in a, out b`"},
        {"max", "mean", "19:18: there is no reduction 'mean'"},
        {"reduction: max", "root: 0", "19:7: 'root' doesn't go with reduce_scatter, which takes"},
        {"reduction: max", "communicator: a-b", "19:21: 'a-b' can't name a communicator"},
        {"reduction: max", "communicator: row",
         "18:23: the shapes of reduce_scatter depend on the number of ranks; add the dim "
         "row_size"},
        {"dims", "config", "11:5: 'world_size' is the size of communicator 'world'; move it"},
        {"  model:\n    tensors: dw, db\n    hook: sum", "  w: dw",
         "10:3: `gradients` holds named groups"},
        {"dw, db\n", "dw, dc\n", "11:18: there is no tensor 'dc'"},
        {"dw, db\n", "dw, dw\n", "11:18: 'dw' is already in the group 'model'"},
        {"dw, db\n", "w\n", "11:14: 'w' is under `parameter`; list its gradient"},
        {"dw, db\n", "[]\n", "11:14: tensors is empty"},
        {"hook: sum", "hook: fp16", "12:11: there is no hook 'fp16'"},
        {"hook: sum", "close: later", "12:12: there is no close 'later'"},
        {"db\n    hook: sum", "count\n    hook: bf16", "11:18: the bf16 hook takes f32, f16 and"},
        {"db\n    hook: sum", "half\n    " + hook("after", "in bucket"),
         "11:18: 'dw' is f32 and 'half' is f16, and a hook's kernel can't tell"},
        {"hook: sum", hook("after", "in dw"), "12:24: 'dw' is a gradient, and a hook sees those"},
        {"hook: sum", hook("after", "in wire"), "12:24: this group has no wire"},
        {"hook: sum", hook("after", "in buckets"), "12:27: there is no tensor 'buckets'; did you"},
        {"hook: sum", "after: {zero: w}", "12:13: a hook's step has no key 'zero'"},
        {"hook: sum", "wire: f16", "12:11: the wire is reduced in the bucket's place"},
        {"hook: sum", "wire: f16\n    hook: bf16", "12:11: the bf16 hook has a wire of its own"},
        {"{s: \"f32[2]\"}\ngradients:\n  model:\n",
         "{bucket: \"f32[2]\"}\ngradients:\n  model:\n    " + hook("after", "in bucket") + "\n",
         "11:24: 'bucket' has its own meaning in a hook"},
        {"inout dw, inout db", "in bucket", "15:22: there is no tensor 'bucket'"},
        {"sync: model", "sync: modl", "16:13: there is no group of gradients 'modl'; did you"},
        {"sync: model", "sync: model, model", "16:20: this graph has already synced 'model'"},
        {"    - sync: model\n      no_sync: add\n", "", "10:3: no graph syncs these gradients"},
        {"no_sync: add", "no_sync: step", "17:16: there is already a graph 'step'"},
        {"no_sync: add", "no_sync: true", "17:16: no_sync takes a name for the new graph"},
        {"- sync: model", "- sync: model\n    - sync: model", "18:16: no_sync goes on a graph's"},
        {"k(inout dw", "k(out dw", "15:19: this overwrites what graph 'add' has accumulated"},
        {"state: {dw: \"f32[4]\", db: \"f32[4]\", half: \"f16[4]\", count: \"i32[4]\"}\n  "
         "scratch: {",
         "scratch: {dw: \"f32[4]\", db: \"f32[4]\", ", "7:13: graph 'add' accumulates 'dw', and"},
        {"\n  recheck: yes", " off", "21:11: schedule holds options"},
        {"recheck", "rechek", "22:3: schedule has no key 'rechek'; did you mean 'recheck'?"},
        {"recheck: yes", "memory_budget: 20%", "22:21: expected a number or a name"},
        {"recheck: yes", "profile: none.json", "22:12: cannot"},
    };
    for (const auto &[from, to, start] : cases) {
        EXPECT_EQ(read(from, to), STATUS_INVALID) << to;
        EXPECT_EQ(std::string(failure_message()).rfind(file + ":" + start, 0), 0U)
            << failure_message() << "\nshould start with " << start;
    }
    write("old.yaml", "format: 1\nkernels: {name: kk, us: 1}");
    EXPECT_FAILURE(read("recheck: yes", "profile: old.yaml"), STATUS_INVALID,
                   "old.yaml:2:17: there is no kernel 'kk'");
}

TEST_F(Gradients, OptionsHaveTheirDefaultsAndTakeExpressions) {
    ScheduleOptions options;
    ASSERT_OK(read("recheck: yes", "recheck: yes\n  sink_limit: world_size + 1"));
    ASSERT_OK(schedule_evaluate(&manifest, manifest.fields, &options));
    const OverlapOptions overlap = options.overlap;
    EXPECT_TRUE(options.enabled && overlap.recheck);
    EXPECT_FALSE(overlap.reorder_collectives || overlap.group_collectives ||
                 overlap.sink_past_collectives);
    EXPECT_EQ(overlap.sink_limit, 3);
    EXPECT_EQ(overlap.memory_budget, 0.2);
    EXPECT_EQ(overlap.extra_cover, 0.5);
    EXPECT_EQ(options.costs.collective_multiplier, 2);
    EXPECT_EQ(options.costs.compute_multiplier, 1);
}
