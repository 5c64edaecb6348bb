// What is past a limit of docs/reference/limits.md is refused by name.
#include <unistd.h>

#include <functional>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "aot/compile/fatbin.h"
#include "aot/compile/sources.h"
#include "aot/manifest/lower/lower.h"
#include "aot/manifest/lower/sync.h"
#include "aot/manifest/read/profile.h"
#include "aot/manifest/read/read.h"
#include "aot/manifest/unroll/unroll.h"
#include "cache/entry/entry.h"
#include "loader/lock.h"
}

using namespace std::string_literals;

// The pattern that many times, with its number for each '@'.
static std::string times(size_t count, const std::string &pattern) {
    std::string text;
    for (size_t i = 0; i < count; i++)
        for (size_t from = 0, at = 0; at != std::string::npos; from = at + 1) {
            at = pattern.find('@', from);
            text += pattern.substr(from, at - from);
            if (at != std::string::npos) text += std::to_string(i);
        }
    return text;
}

constexpr const char *BUFFERS = "buffers: {state: {x: 'f32[4]'}}\n",
                     *GRAPHS = "graphs: {g: [zero: x]}\n";

class Limits : public PoolTest {
protected:
    Status parse(const std::string &text) {
        return document_parse(&pool, "f", text.c_str(), &root);
    }

    Status read(const std::string &text) {
        file = write("m.yaml", "name: m\n" + text);
        return manifest_read(&pool, file.c_str(), &manifest);
    }

    Status unroll(const std::string &text) {
        TRY(read(text));
        return manifest_unroll(&pool, &manifest, manifest.fields, &program);
    }

    // `make` gives a manifest for a count.
    void expect_limit(size_t limit, const std::function<std::string(size_t)> &make,
                      const char *message) {
        EXPECT_OK(unroll(make(limit)));
        EXPECT_FAILURE(unroll(make(limit + 1)), STATUS_INVALID, message);
    }

    // A file of that size which takes no room.
    std::string sparse(const char *name, size_t size) {
        const std::string made = write(name, "");
        EXPECT_EQ(truncate(made.c_str(), static_cast<off_t>(size)), 0);
        return made;
    }

    Status read_source(const std::string &source) {
        const Toolkit toolkit = {};
        SourceReader reader = {};
        reader.pool = &pool;
        reader.toolkit = &toolkit;
        const Sources *sources;
        return sources_read(&reader, {source.c_str(), nullptr, 0, nullptr}, &sources);
    }

    const Item *root = nullptr;
    std::string file;
    Manifest manifest = {};
    Unrolled program = {};
};

TEST_F(Limits, OnTheSizesOfFiles) {
    Lock lock;
    const std::string large = sparse("large", (16 << 20) + 1);
    for (const char *path : {large.c_str(), "/dev/zero"}) {
        EXPECT_FAILURE(manifest_read(&pool, path, &manifest), STATUS_INVALID, "limit of 16 MiB");
        EXPECT_FAILURE(lock_read(&pool, path, &lock), STATUS_INVALID, "limit of 16 MiB");
        EXPECT_FAILURE(profile_read(&pool, path, &manifest.profile), STATUS_INVALID,
                       "limit of 16 MiB");
    }
    EXPECT_FAILURE(read_source(sparse("k.cu", (64 << 20) + 1)), STATUS_INVALID, "limit of 64 MiB");
    for (const char *name : {"k.cubin", "k.fatbin", "k.ptx", "k.py"})
        EXPECT_FAILURE(read_source(sparse(name, (1 << 30) + 1)), STATUS_INVALID,
                       "limit of 1024 MiB");
}

TEST_F(Limits, OnWhatAliasesStandFor) {
    const std::string mebibyte = "- &a " + std::string(1 << 20, 'x') + "\n";
    EXPECT_OK(parse(mebibyte + times(63, "- *a\n")));
    EXPECT_FAILURE(parse(mebibyte + times(64, "- *a\n")), STATUS_INVALID,
                   "more than 64 MiB of text");
    EXPECT_OK(parse("- &a x\n" + times(63, "- &a [*a]\n")));
    EXPECT_FAILURE(parse("- &a x\n" + times(64, "- &a [*a]\n")), STATUS_INVALID,
                   "f:65:7: this is nested more than 64 deep once aliases are expanded");
}

TEST_F(Limits, LeaveRoomForManyMerges) {
    ASSERT_OK(parse("k7: own\n<<:\n" + times(20000, "- {k@: @, first: @}\n")));
    EXPECT_EQ(root->count, 20001U);
    EXPECT_STREQ(item_member(root, "k7")->text, "own");
    EXPECT_STREQ(item_member(root, "first")->text, "0");
}

TEST_F(Limits, OnWhatDerivedValuesStandFor) {
    const std::string derived = "derived:\n  a: 1" + std::string(1 << 20, ' ') + "+ 1\n  b: a\n";
    expect_limit(
        61,
        [&](size_t n) {
            return derived + BUFFERS + "graphs:\n  g:\n" + times(n, "  - zero: x[b]\n");
        },
        "derived values can stand for at most 64 MiB");
}

TEST_F(Limits, OnWhatAManifestNames) {
    const std::string usual = BUFFERS + std::string(GRAPHS);
    expect_limit(
        1024, [&](size_t n) { return usual + "dims:\n" + times(n, "  d@: 1\n"); },
        "at most 1024 dims, config values, parameters and counters");
    expect_limit(
        24,
        [&](size_t n) {
            return usual + "dims:\n" + times(1000, "  d@: 1\n") +
                   "layers:\n  l:\n    parameters:\n" + times(n, "    - p@\n");
        },
        "at most 1024 dims, config values, parameters and counters");
    expect_limit(
        1024, [](size_t n) { return BUFFERS + "graphs:\n"s + times(n, "  g@: [zero: x]\n"); },
        "at most 1024 graphs");
    expect_limit(
        1024,
        [&](size_t n) {
            return usual + "routines:\n  ? r(" + times(n - 1, "in t@, ") + "n)\n  : []\n";
        },
        "at most 1024 arguments");
    expect_limit(
        100, [&](size_t n) { return usual + "routines: {" + std::string(n, 'r') + ": []}\n"; },
        "can't name a routine; use up to 100");
    expect_limit(
        16,
        [](size_t n) {
            return "buffers: {state: {x: 'f32[1" + times(n - 1, ", 1") + "]'}}\n" + GRAPHS;
        },
        "at most 16 dimensions");
    expect_limit(
        16,
        [](size_t n) {
            return BUFFERS +
                   "kernels: {k: {source: k.cu}}\ngraphs: {g: [{grid: 1, block: 1, launch: 'k("s +
                   std::string(n, '{') + "null" + std::string(n, '}') + ")'}]}";
        },
        "nested only 16 deep");
    EXPECT_FAILURE(read(usual + "gradients:\n" + times(1025, "  g@: {}\n")), STATUS_INVALID,
                   "at most 1024 groups");
    EXPECT_FAILURE(read(usual + "dims: {d: [" + times(10001, "@, ") + "]}"), STATUS_INVALID,
                   "from 1 to 10000 values");
}

TEST_F(Limits, OnAProgramOnceItIsWrittenOut) {
    EXPECT_FAILURE(unroll(BUFFERS + "graphs: {g: [{repeat: 1048577, steps: [zero: x]}]}"s),
                   STATUS_INVALID, "repeat is 1048577; it must be from 0 to 1048576");
    EXPECT_FAILURE(unroll(BUFFERS + "gradients: {m: {tensors: x}}\n"s +
                          "graphs: {g: [{repeat: 1048576, steps: [sync: m]}, zero: x]}"),
                   STATUS_INVALID, "a graph must have from 1 to 1048576 steps");
    const std::string layer = BUFFERS + "layers:\n  l:\n    buffers:\n"s;
    EXPECT_FAILURE(unroll(layer + "      scratch:\n" + times(200, "        t@: f32[]\n") +
                          "parts:\n  p: l[200000]\n" + GRAPHS),
                   STATUS_INVALID, "at most 33554432 steps, arguments and values");
    EXPECT_FAILURE(
        unroll(layer + "      state:\n        t: f32[]\nparts:\n  p: l[16384]\ngraphs:\n" +
               times(1024, "  g@: [zero: x]\n")),
        STATUS_INVALID, "1024 graphs and 16385 tensors, and their product can be at most 16777216");
    EXPECT_FAILURE(unroll(layer + "      state:\n" + times(1024, "        t@: f32[]\n") +
                          "parts:\n  p: l[1024]\n" + GRAPHS),
                   STATUS_INVALID, "at most 1048576 tensors");
}

TEST_F(Limits, LeaveRoomForManyRunsBesideManyTensors) {
    ASSERT_OK(unroll("buffers:\n  state:\n" + times(6000, "    t@: f32[]\n") +
                     "routines: {r: [zero: t0]}\ngraphs: {g: [{repeat: 6000, steps: [run: r]}]}"));
    EXPECT_EQ(program.graphs[0].step_count, 6000U);
}

TEST_F(Limits, OnUsesOfTheSlicesOfATensor) {
    ASSERT_OK(unroll("buffers: {state: {x: 'f32[6000]'}}\n"
                     "graphs: {g: [{repeat: 6000, as: i, steps: [zero: 'x[i]', zero: x]}]}"));
    Identity identity = {};
    Plan plan = {};
    Lowered lowered;
    EXPECT_FAILURE(manifest_lower(&pool, &manifest, &program, &identity, nullptr, &plan, &lowered),
                   STATUS_INVALID, "at most 33554432 times");
}

TEST_F(Limits, OnTheStepsThatBucketsAndTheirHooksAdd) {
    ASSERT_OK(unroll("kernels: {k: {source: k.cu}}\nlayers: {l: {buffers: {state: {t: 'f32[]'}}}}\n"
                     "parts: {p: 'l[1024]'}\ngraphs: {g: [sync: m]}\n"
                     "gradients:\n  m:\n    tensors: l.t\n    bucket_bytes: 1\n    after:\n" +
                     times(1024, "    - {launch: k(inout bucket), grid: 1, block: 1}\n")));
    Plan plan = {};
    plan.tensors = program.tensors;
    plan.tensor_count = program.tensor_count;
    PlacedGradients *groups;
    BoundStep *steps;
    size_t count;
    ASSERT_OK(sync_place(&pool, &program, nullptr, &plan, &groups));
    EXPECT_FAILURE(sync_expand(&pool, &program, groups, program.graphs, &steps, &count),
                   STATUS_INVALID, "their hooks, a graph can have at most 1048576 steps");
}

TEST_F(Limits, KeepALockFileSmallEnoughToRead) {
    Identity *identities;
    size_t count;
    const std::string list = "[" + times(100, "@, ") + "]";
    ASSERT_OK(read(BUFFERS + "dims: {a: "s + list + ", b: " + list +
                   "}\nconfig: {c: " + std::string(2000, 'c') + "}\n" + GRAPHS));
    EXPECT_FAILURE(manifest_combinations(&pool, &manifest, &identities, &count), STATUS_INVALID,
                   "its 10000 bundles take more than the 16 MiB that a lock file can have");
    const std::string text(1 << 20, 'c'), path = write("m.lock", "old");
    Field fields[] = {{FIELD_CONFIG, "c", value_string(text.c_str())}};
    std::vector<LockedBundle> bundles(15,
                                      {{"m", {}, {90, TARGET_PLAIN}, fields, 1}, {}, false, {}});
    Lock lock = {path.c_str(), "m", {}, nullptr, 0, bundles.data(), bundles.size(), {}};
    EXPECT_FAILURE(lock_check_size(&lock), STATUS_INVALID, "larger than the 16 MiB");
    EXPECT_FAILURE(lock_write(&lock), STATUS_INVALID, "larger than the 16 MiB");
    EXPECT_EQ(read_file(path), "old");
}

TEST_F(Limits, OnTheNamesThatMacrosCouldGiveAHeader) {
    const std::string use = "#define H <A/A/A/A>\n#include H\n";
    EXPECT_OK(read_source(write("k.cu", times(5, "#define A d@\n") + use)));
    EXPECT_FAILURE(read_source(write("k.cu", times(200, "#define A d@\n") + use)), STATUS_INVALID,
                   "could make more than 65536 names");
}

TEST_F(Limits, OnWhatIsUnpacked) {
    uint32_t fatbin[4 + 16] = {0xba55ed50, 1 | 16 << 16, 64, 0, 2, 64};
    fatbin[4 + 7] = 90;
    fatbin[4 + 10] = 0x8000;
    fatbin[4 + 14] = (1 << 30) + 1;
    Bytes cubin;
    EXPECT_FAILURE(fatbin_extract(&pool, {reinterpret_cast<uint8_t *>(fatbin), sizeof fatbin},
                                  {90, TARGET_PLAIN}, &cubin),
                   STATUS_INVALID, "unpack to 1073741825 bytes, and the limit is 1 GiB");

    const Key key = {digest_of(bytes_of_string("key")), "key"};
    const std::string mebibyte(1 << 20, 'x');
    const std::vector<Bytes> parts(4097, bytes_of(mebibyte));
    Entry entry;
    EXPECT_FAILURE(entry_pack(&pool, key, parts.data(), parts.size(), &entry), STATUS_INVALID,
                   "at most 4 GiB");
    ASSERT_OK(entry_pack(&pool, key, parts.data(), 1, &entry));
    // A record ends with its last part's two sizes, and its checksum.
    std::string record = string_of(entry.record).substr(0, entry.record.size - sizeof(Digest));
    record[record.size() - 12] = 1;
    const Digest checksum = digest_of(bytes_of(record));
    record.append(reinterpret_cast<const char *>(checksum.bytes), sizeof checksum);
    EXPECT_FAILURE(entry_parse(&pool, key.digest, bytes_of(record), &entry), STATUS_CORRUPT,
                   "unpacks to at most 4 GiB");
}
