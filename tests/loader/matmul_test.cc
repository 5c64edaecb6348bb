// What the loader asks of cuBLASLt.
#include "tests/fake/cublaslt.h"
#include "tests/loader/fake_fixture.h"
#include "tests/loader/matmul_fixture.h"

namespace {

const Matmul plain = {8, 8, 8, 1, TYPE_BF16, TYPE_BF16, {false, true}, ACTIVATION_NONE, 1, {}};

class Matmuls : public FakeLoadingTest {
protected:
    void SetUp() override {
        FakeLoadingTest::SetUp();
        lt = {};
    }

    void TearDown() override {
        FakeLoadingTest::TearDown();
        EXPECT_EQ(lt.live_objects, 0);
    }

    void ask_for(const std::vector<Matmul> &matmuls, const std::vector<Edge> &edges = {}) {
        ask_edited("regression",
                   [&](Plan &plan) { fill_with_matmuls(&pool, plan, matmuls, edges); });
    }

    bool is_before(size_t first, size_t second) const {
        std::set<size_t> reached = {lt.matmuls[first].last_node};
        for (size_t count = 0; count != reached.size();) {
            count = reached.size();
            for (const FakeEdge &edge : fake.executables.back().graph.edges)
                if (reached.count(edge.from)) reached.insert(edge.to);
        }
        return reached.count(lt.matmuls[second].first_node);
    }

    size_t workspace_count() const {
        std::set<CUdeviceptr> distinct;
        for (const FakeMatmul &matmul : lt.matmuls) distinct.insert(matmul.workspace);
        return distinct.size();
    }

    FakeCublasLt &lt = fake_cublaslt();
};

TEST_F(Matmuls, APlanWithNoneMakesNoHandle) {
    ask_regression();
    ASSERT_OK(load());
    EXPECT_EQ(lt.handles, 0);
}

TEST_F(Matmuls, AChainSharesAHandleAWorkspaceAndEachDistinctChoice) {
    std::vector<Matmul> chain;
    std::vector<Edge> edges;
    for (uint32_t i = 0; i < 150; i++) {
        chain.push_back(with_parts(plain, {}, i % 2 * 8, i * 128));
        if (i) edges.push_back({i - 1, i, EDGE_PLAIN});
    }
    ask_for(chain, edges);
    ASSERT_OK(load());
    EXPECT_EQ(lt.handles, 1);
    EXPECT_EQ(lt.choices, 2);
    EXPECT_EQ(workspace_count(), 1U);
    EXPECT_EQ(fake.executables.back().graph.nodes.size(), 300U);
    EXPECT_EQ(fake.executables.back().graph.edges.size(), 299U);
}

TEST_F(Matmuls, ThoseThatShareAWorkspaceAreInOrder) {
    for (unsigned seed = 0; seed < 12; seed++) {
        std::vector<Edge> edges;
        unsigned state = seed;
        for (uint32_t to = 0; to < 12; to++)
            for (uint32_t from = 0; from < to; from++)
                if (rand_r(&state) % 24U < seed) edges.push_back({from, to, EDGE_PLAIN});
        lt.matmuls.clear();
        ask_for(std::vector<Matmul>(12, with_parts(plain, {})), edges);
        ASSERT_OK(load());
        EXPECT_LE(workspace_count(), 4U);
        for (const Edge &edge : edges) EXPECT_TRUE(is_before(edge.from, edge.to));
        for (size_t second = 0; second < 12; second++)
            for (size_t first = 0; first < second; first++)
                EXPECT_TRUE(lt.matmuls[first].workspace != lt.matmuls[second].workspace ||
                            is_before(first, second))
                    << "seed " << seed << ": " << first << " and " << second;
    }
}

TEST_F(Matmuls, BranchesStayParallelWhileThereAreWorkspacesOrTheyNeedNone) {
    for (const auto &[count, bytes] : {std::pair{4U, 1024U}, std::pair{9U, 0U}}) {
        lt.workspace_bytes = bytes;
        ask_for(std::vector<Matmul>(count, with_parts(plain, {})));
        ASSERT_OK(load());
        EXPECT_EQ(fake.executables.back().graph.edges.size(), count);
    }
}

TEST_F(Matmuls, ItIsToldEachPointersTrueAlignment) {
    Matmul shifted = with_parts(plain, {MATMUL_BIAS, MATMUL_ADDEND});
    shifted.operands[MATMUL_B].address.offset = 2;
    shifted.operands[MATMUL_A].address.offset = 48;
    shifted.operands[MATMUL_BIAS].address.offset = 8;
    ask_for({with_parts(plain, {MATMUL_BIAS, MATMUL_ADDEND}), shifted});
    ASSERT_OK(load());
    EXPECT_EQ(lt.matmuls[0].alignments, (std::array<uint32_t, 4>{256, 256, 256, 256}));
    EXPECT_EQ(lt.matmuls[1].alignments, (std::array<uint32_t, 4>{2, 16, 256, 8}));
}

TEST_F(Matmuls, OneWithNoAlgorithmIsNamed) {
    lt.has_algorithm = false;
    ask_for({with_parts(plain, {MATMUL_BIAS})});
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT,
                   "bf16[8, 8] @ bf16[8, 8]^T to bf16 with bias: cuBLASLt has no algorithm");
}

TEST_F(Matmuls, OneThatReachesPastItsTensorIsCorrupt) {
    for (MatmulPart part : {MATMUL_A, MATMUL_B, MATMUL_RESULT, MATMUL_ADDEND, MATMUL_BIAS}) {
        Matmul matmul = with_parts(plain, {MATMUL_BIAS, MATMUL_ADDEND}, 3);
        matmul.operands[part].address.offset = matmul_tensor_bytes - matmul_bytes(&matmul, part);
        ask_for({matmul});
        ASSERT_OK(load());
        ASSERT_OK(launch("step"));
        matmul.operands[part].address.offset += 2;
        ask_for({matmul});
        EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "reaches past");
    }
}

TEST_F(Matmuls, AStoredArgumentThatIsWrongIsRefused) {
    const std::tuple<size_t, const char *, const char *> cases[] = {
        {0, "-1", "'m' is missing or malformed"}, {1, "0", "sizes are from 1"},
        {4, "\"i8\"", "can't make bf16 from i8"}, {5, "\"?\"", "lacks a matrix, a type"},
        {6, "1", "'transpose_a' is missing"},     {8, "\"gelu_backward\"", "needs the pre_act"},
        {11, "7", "a overlaps itself"},           {11, "9223372036854775807", "a is too large"}};
    for (const auto &[index, value, message] : cases) {
        ask_edited("regression", [&, index = index, value = value](Plan &plan) {
            fill_with_matmuls(&pool, plan, {with_parts(plain, {})});
            plan.graphs[0].nodes[0].call.arguments[index].value = value;
        });
        EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, message);
    }
}

TEST_F(Matmuls, EachCallAndEachAllocationFailsInTurn) {
    Matmul matmul = plain;
    matmul.activation = ACTIVATION_GELU;
    matmul.batch = 2;
    ask_for({with_parts(matmul, {MATMUL_BIAS, MATMUL_PRE_ACTIVATION}), with_parts(plain, {})},
            {{0, 1, EDGE_PLAIN}});
    const auto load_and_unload = [&] {
        const int status = load();
        megaaot_unload(bundle);
        bundle = nullptr;
        EXPECT_EQ(fake.live_objects() + lt.live_objects, 0U);
        return status;
    };
    ASSERT_OK(load_and_unload());
    const long live = allocations_live();
    std::set<std::string> survived, reported;
    for (long number = 1; fake.calls >= number - 1; number++) {
        fake.calls = 0;
        fake.failing_call = number;
        fake.failed_function = "";
        const int status = load_and_unload();
        if (fake.failed_function.rfind("cublasLt", 0) != 0) continue;
        (status ? reported : survived).insert(fake.failed_function);
        if (!status) continue;
        EXPECT_FAILURE(status, MEGAAOT_ENVIRONMENT, fake.failed_function + " failed");
    }
    fake.failing_call = 0;
    EXPECT_EQ(reported.size(), 9U);
    for (const std::string &name : survived) EXPECT_NE(name.find("Destroy"), std::string::npos);
    for (long number = 1, failed = 1; failed; number++) {
        fail_allocation(number);
        const int status = load_and_unload();
        failed = allocation_has_failed();
        fail_allocation(0);
        if (!status) continue;
        EXPECT_FAILURE(status, MEGAAOT_ENVIRONMENT, "memory");
    }
    EXPECT_EQ(allocations_live(), live);
}

} // namespace
