#include <elf.h>

#include <cstring>

#include "tests/loader/fake_fixture.h"

namespace {

class TensorMaps : public FakeLoadingTest {
protected:
    // The golden module has a kernel that takes a map. Its header is made to name the fake's GPU.
    void ask_mapped(uint64_t rows = 9) {
        cubin_file[offsetof(Elf64_Ehdr, e_flags) + 1] = static_cast<char>(fake.sm);
        const Bytes image = bytes_of(cubin_file);
        Cubin cubin;
        CubinKernel kernel;
        ASSERT_OK(cubin_open(image, &cubin));
        ASSERT_OK(cubin_kernel(&pool, &cubin, "mapped", &kernel));
        at = kernel.parameters[1].offset;
        ask_edited(
            "regression",
            [&](Plan &plan) {
                plan.modules = in_pool<Module>({{digest_of(image), image.size, image}});
                plan.kernels = in_pool<Kernel>({{"mapped", "mapped", 0, 0, 0, 0}});
                plan.tensor_maps = in_pool<TensorMap>(
                    {{tensor_address(plan, "w", 256), 7, 0, 3, 2, 1,
                      in_pool<TensorMapAxis>({{64, 4, 32, 1}, {rows, 256, 8, 2}}), 2}});
                size_t w = 0;
                ASSERT_OK(plan_find_tensor(&plan, "w", &w));
                plan.tensors[w].axes[0].size = rows + 1;
                plan.regions[plan.tensors[w].region].size += 256 * (rows - 9);
                Graph &graph = plan.graphs[0];
                graph.nodes[0].kind = NODE_KERNEL;
                graph.nodes[0].launch = {
                    0,
                    {1, 1, 1},
                    {32, 1, 1},
                    0,
                    {in_pool(std::vector<uint8_t>(kernel.argument_bytes)), kernel.argument_bytes},
                    in_pool<Relocation>({{RELOCATE_TENSOR_MAP, at, 0, {}}}),
                    1,
                    nullptr,
                    0};
                plan.module_count = plan.kernel_count = plan.tensor_map_count = graph.node_count =
                    1;
                graph.edge_count = 0;
            },
            static_cast<uint32_t>(fake.sm));
    }

    std::string cubin_file = read_file("tests/bundle/golden/module.cubin");
    uint32_t at = 0;
};

TEST_F(TensorMaps, OneIsEncodedIntoTheArgumentsWithTheBoundAddress) {
    char *weights = allocate(2560);
    ask_mapped();
    megaaot_request_bind(request, "w", weights, 2560);
    ASSERT_OK(load());
    std::vector<uint64_t> words(6);
    std::memcpy(words.data(), &fake.executables.front().graph.nodes.front().arguments[at], 48);
    EXPECT_EQ(words,
              (std::vector<uint64_t>{reinterpret_cast<uint64_t>(weights) + 256, 0x07'00'03'02'01'02,
                                     64, 0x0020'0001, 9, 0x100'0008'0002}));
}

TEST_F(TensorMaps, OnBlackwellASmallOneLosesTheBitThatOlderDriversSet) {
    const std::tuple<int, uint64_t, bool> cases[] = {
        {13010, 512, false}, {13010, 513, true}, {13020, 512, true}};
    fake.sm = 100;
    for (const auto &[driver, rows, has_bit] : cases) {
        fake.version = driver;
        ask_mapped(rows);
        ASSERT_OK(load());
        uint64_t word;
        std::memcpy(&word, &fake.executables.front().graph.nodes.front().arguments[at + 8], 8);
        EXPECT_EQ(word, 0x07'00'03'02'01'02U | (has_bit ? 1U << 21 : 0)) << driver << " " << rows;
    }
}

} // namespace
