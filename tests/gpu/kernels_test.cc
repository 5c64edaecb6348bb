// Kernels really running, and what megaaot reads from a cubin against what the driver says.
#include <dlfcn.h>

#include <numeric>

#include "tests/loader/fixture.h"

using Gpu = LoadingTest;

TEST_F(Gpu, ArgumentsSharedMemoryAndTemplatesReachTheKernels) {
    ask("features");
    ASSERT_OK(load());
    std::vector<float> numbers(16384), reversed(numbers.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    for (size_t i = 0; i < numbers.size(); i++)
        reversed[i] = numbers[numbers.size() - 1 - i] + numbers[i % 100];
    put("numbers", numbers);
    ASSERT_OK(launch("branches"));
    EXPECT_EQ(get<double>("seen"),
              (std::vector<double>{1, -5, -3e9, 65535, 0.25, 1e-300, 4294967295.0, 7.5}));
    EXPECT_EQ(get<float>("reversed"), reversed);
    // A third, in half precision.
    EXPECT_EQ(get<float>("rounded")[1], 1365.0F / 4096);
}

TEST_F(Gpu, KernelsOfOneSourceShareItsVariablesAndEachLoadHasItsOwn) {
    ask("features");
    for (int round = 0; round < 2; round++) {
        ASSERT_OK(load());
        for (int i = 0; i < 3; i++) ASSERT_OK(launch("counting"));
        EXPECT_EQ(get<int>("total"), std::vector<int>{6});
    }
}

TEST_F(Gpu, AConstantSetsAModulesVariable) {
    static const int increment = 10;
    ask_edited("features", [&](Plan &plan) {
        std::vector<Region> regions(plan.regions, plan.regions + plan.region_count);
        regions.push_back({REGION_GLOBAL, plan.kernels[0].module, "increment", 0, 4});
        plan.constants =
            in_pool<Constant>({{{ADDRESS_REGION, static_cast<uint32_t>(plan.region_count++), 0},
                                {reinterpret_cast<const uint8_t *>(&increment), 4}}});
        plan.regions = in_pool(regions);
        plan.constant_count = 1;
    });
    ASSERT_OK(load());
    ASSERT_OK(launch("counting"));
    EXPECT_EQ(get<int>("total"), std::vector<int>{10});
}

TEST_F(Gpu, TheDriverAgreesWithWhatIsReadFromTheCubin) {
    if (device.sm != 90) GTEST_SKIP() << "the bundles that this reads are for sm_90";
    EXPECT_EQ(device.shared_limit, target_shared_limit({90, TARGET_PLAIN}));
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    const auto attribute =
        reinterpret_cast<decltype(&cuFuncGetAttribute)>(dlsym(driver, "cuFuncGetAttribute"));
    const auto parameter =
        reinterpret_cast<decltype(&cuFuncGetParamInfo)>(dlsym(driver, "cuFuncGetParamInfo"));
    const Bundle read = read_bundle("features");
    for (size_t i = 0; i < read.plan.kernel_count; i++) {
        const Kernel &kernel = read.plan.kernels[i];
        const CubinKernel &details = read.details[i];
        SCOPED_TRACE(kernel.name);
        CUmodule module;
        CUfunction function;
        ASSERT_EQ(
            device.driver.cuModuleLoadData(&module, read.plan.modules[kernel.module].image.data),
            0);
        ASSERT_EQ(device.driver.cuModuleGetFunction(&function, module, kernel.symbol), 0);
        int registers = 0, shared = 0, threads = 0;
        attribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
        attribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
        attribute(&threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
        EXPECT_EQ(static_cast<int>(details.registers), registers);
        EXPECT_EQ(static_cast<int>(details.static_shared), shared);
        uint32_t block[3] = {static_cast<uint32_t>(threads), 1, 1};
        EXPECT_OK(kernel_check_block(&details, block));
        block[0]++;
        EXPECT_EQ(kernel_check_block(&details, block), STATUS_INVALID);
        size_t count = 0;
        for (size_t offset, size; parameter(function, count, &offset, &size) == CUDA_SUCCESS;
             count++) {
            ASSERT_LT(count, details.parameter_count);
            EXPECT_EQ(details.parameters[count].offset, offset);
            EXPECT_EQ(details.parameters[count].size, size);
        }
        EXPECT_EQ(details.parameter_count, count);
        device.driver.cuModuleUnload(module);
    }
}
