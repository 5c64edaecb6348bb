#include <array>
#include <regex>

#include "tests/support/support.h"

extern "C" {
#include "aot/manifest/read/profile.h"
}

// The layout of nccl-tests' output, with times made up for the test.
static const char table[] = R"(# nThread 1 nGpus 2 minBytes 8 maxBytes 4096 step: 2(factor)
#
# Using devices
#  Rank  0 Group  0 Pid   11 on   node device  0 [0x8d] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid   11 on   node device  1 [0x91] NVIDIA H100 80GB HBM3
node:11:11 [0] NCCL INFO Connected all rings
#
#                                               out-of-place                       in-place
#  size     count   type  redop  root   time   algbw   busbw #wrong   time   algbw   busbw #wrong
#   (B) (elements)                      (us)  (GB/s)  (GB/s)          (us)  (GB/s)  (GB/s)
      0         0  float    sum    -1   0.30    0.00    0.00      0   0.29    0.00    0.00      0
   1024       256  float    sum    -1  10.50    0.10    0.10      0   9.00    0.11    0.11      0
   4096      1024  float    sum    -1     21    0.20    0.20    N/A   19.0    0.22    0.22    N/A
# Out of bounds values : 0 OK
)";

class Profiles : public PoolTest {
protected:
    Status read(const std::string &name, const std::string &text) {
        return profile_read(&pool, write(name, text).c_str(), &profile);
    }
    // -1 if the profile doesn't say.
    double time(uint32_t kind, uint32_t ranks, uint64_t bytes, const char *communicator = "world") {
        double found = -1;
        profile_collective(&profile, {communicator, kind, ranks, bytes, 0}, &found);
        return found;
    }
    double time(const char *kernel, std::array<uint32_t, 3> grid) {
        double found = -1;
        profile_kernel(&profile, kernel, grid.data(), &found);
        return found;
    }
    static std::string edited(const std::string &from, const std::string &to) {
        std::string text = table;
        return text.replace(text.find(from), from.size(), to);
    }
    // The table, as from a run whose ranks are in these groups.
    static std::string split(const std::vector<int> &groups) {
        std::string list, text = table;
        for (size_t rank = 0; rank < groups.size(); rank++)
            list += "#  Rank " + std::to_string(rank) + " Group " + std::to_string(groups[rank]) +
                    " Pid 11 on node device 0\n";
        const size_t first = text.find("#  Rank");
        return text.replace(first, text.find("node:11") - first, list);
    }
    Profile profile = {};
};

TEST_F(Profiles, InterpolateAndPreferTheClosestMatch) {
    ASSERT_OK(read("p.yaml", R"(format: 1
kernels: [{name: k, us: 5}, {name: k, grid: [2, 3], us: 6}, {name: j, grid: 2, us: 7}]
collectives:
  - {kind: all_gather, ranks: 8, bytes: 300, us: 30}
  - {kind: all_gather, ranks: 8, bytes: 100, us: 15}
  - {kind: all_gather, ranks: 8, bytes: 100, us: 20}
  - {kind: all_gather, ranks: 8, bytes: 100, us: 90, communicator: row}
)"));
    const double sizes[][2] = {{1, 20}, {100, 20}, {150, 22.5}, {300, 30}, {600, 60}};
    for (const auto &[bytes, expected] : sizes)
        EXPECT_EQ(time(COLLECTIVE_ALL_GATHER, 8, static_cast<uint64_t>(bytes)), expected);
    EXPECT_EQ(time(COLLECTIVE_ALL_GATHER, 8, 100, "row"), 90);
    EXPECT_EQ(time(COLLECTIVE_ALL_GATHER, 4, 100), -1);
    EXPECT_EQ(time(COLLECTIVE_ALL_REDUCE, 8, 100), -1);
    EXPECT_EQ(time("k", {2, 3, 1}), 6);
    EXPECT_EQ(time("k", {2, 1, 1}), 5);
    EXPECT_EQ(time("j", {2, 1, 1}), 7);
    EXPECT_EQ(time("j", {3, 1, 1}), -1);
}

TEST_F(Profiles, ReadWhatNcclTestsPrint) {
    ASSERT_OK(read("all_reduce_perf.log", table));
    EXPECT_EQ(time(COLLECTIVE_ALL_REDUCE, 2, 8), 10.5);
    EXPECT_EQ(time(COLLECTIVE_ALL_REDUCE, 2, 2048), 14);
    const std::string starting = "# Collective test starting: ";
    ASSERT_OK(read("both.txt", starting + "broadcast_perf\n" + table + starting +
                                   "all_gather_perf\n" + edited("Rank  1", "Rank  3")));
    EXPECT_EQ(time(COLLECTIVE_BROADCAST, 2, 4096), 21);
    EXPECT_EQ(time(COLLECTIVE_ALL_GATHER, 4, 4096), 21);
    EXPECT_EQ(time(COLLECTIVE_ALL_GATHER, 2, 4096), -1);
    // Old versions have fewer columns.
    ASSERT_OK(read("reduce_scatter", "# nThread 1 nGpus 1 minBytes 8\n# Rank 0 Pid 1\n"
                                     "# size count type time algbw\n64 16 float 3.5 0.02\n"));
    EXPECT_EQ(time(COLLECTIVE_REDUCE_SCATTER, 1, 64), 3.5);
}

TEST_F(Profiles, ReadALogWithATerminalsCodesAsThePlainOne) {
    const char *const styles[][3] = {
        {"[^\n]+", "\033[1;32m", "\033[0m"},
        {"[^ \n]+", "\033[01;31m\033[K", "\033[m\033[K"},
        {"1024|Thread|Rank  1", "\033[38:5:208m", "\033(B\033[m"},
        {"4096|10.50", "\033]0;a title\a\033[?25l", "\033]8;;\033\\\033[m\017"},
    };
    for (const auto &[pattern, before, after] : styles) {
        const std::string around = std::string(before) + "$&" + after;
        ASSERT_OK(
            read("all_reduce", std::regex_replace(table, std::regex(pattern), around) + "\033["));
        EXPECT_EQ(profile.collective_count, 2U) << pattern;
        EXPECT_EQ(time(COLLECTIVE_ALL_REDUCE, 2, 2048), 14) << pattern;
        profile = {};
    }
}

TEST_F(Profiles, TakeASplitRunForTheSizeOfItsGroups) {
    ASSERT_OK(read("all_reduce", split({0, 1, 2, 0, 1, 2}) + split({7, 7, 7, 7, 15, 15, 15, 15}) +
                                     split({1, 1, 1})));
    for (uint32_t ranks = 1; ranks <= 8; ranks++)
        EXPECT_EQ(time(COLLECTIVE_ALL_REDUCE, ranks, 4096), ranks >= 2 && ranks <= 4 ? 21 : -1);
}

TEST_F(Profiles, RefuseWhatTheyCannotBeSureOf) {
    const std::string whole = table, heading = whole.substr(0, whole.find("      0         0"));
    const std::string cases[][3] = {
        {"run.txt", table, "run.txt:11:1: this doesn't say which collective was timed"},
        {"run.txt", "# Collective test starting: alltoall_perf\n" + whole, "times no collective"},
        {"all_reduce", edited("10.50", "NCCL INFO 10.50"), ":12:1: this row doesn't match"},
        {"all_reduce", edited("10.50", "10,50"), ":12:1: this row doesn't match"},
        {"all_reduce", edited("#  size", "#"), "lacks the list of ranks or a heading"},
        {"all_reduce", split({0, 1, 0}), "groups of different sizes"},
        {"all_reduce", split({0, 1, 1, 1}), "groups of different sizes"},
        {"all_reduce", edited("Rank  1 Group  0", "Rank  7 Group  1"), "lists 2 of its 8 ranks"},
        {"all_reduce", heading, "has no row of timings"},
        {"all_reduce", heading + whole, "several processes ran alone"},
        {"p", "1024 256 float 10.5", "isn't the whole output of nccl-tests"},
        {"p", "kernels: []", "a profile needs 'format'"},
        {"p", "{format: 2, more: 1}", "upgrade"},
        {"p", "{format: 1, kernels: {name: k, us: -1}}", "1:36: us must be a positive number"},
        {"p", "{format: 1, kernels: {name: k, ms: 1}}", "has no key 'ms'"},
        {"p", "{format: 1, collectives: {kind: allreduce, ranks: 2, bytes: 1, us: 1}}",
         "did you mean 'all_reduce'?"},
        {"p", "{format: 1, collectives: {kind: all_reduce, ranks: 2, bytes: 1M, us: 1}}",
         "bytes must be an integer"},
    };
    for (const auto &[name, text, message] : cases)
        EXPECT_FAILURE(read(name, text), STATUS_INVALID, message);
}
