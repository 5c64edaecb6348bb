// Machine code that bundles share, really running.
#include <numeric>
#include <utility>

#include "tests/loader/fixture.h"

extern "C" {
#include "loader/load.h"
}

using GpuSharing = LoadingTest;

TEST_F(GpuSharing, CodeOutlivesItsFirstBundleAndVariablesStayEachOnesOwn) {
    ask("features");
    megaaot_request_option(request, "share_modules", "1");
    ASSERT_OK(load());
    ASSERT_OK(launch("counting"));
    megaaot_bundle *first = std::exchange(bundle, nullptr);
    ASSERT_OK(load());
    size_t shared = 0;
    for (size_t i = 0; i < first->program.plan->module_count; i++)
        shared += first->program.modules.handles[i] == bundle->program.modules.handles[i];
    EXPECT_EQ(shared, first->program.plan->module_count - 1);
    megaaot_unload(first);

    std::vector<float> numbers(16384), reversed(numbers.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    for (size_t i = 0; i < numbers.size(); i++)
        reversed[i] = numbers[numbers.size() - 1 - i] + numbers[i % 100];
    put("numbers", numbers);
    ASSERT_OK(launch("branches"));
    ASSERT_OK(launch("counting"));
    EXPECT_EQ(get<float>("reversed"), reversed);
    EXPECT_EQ(get<int>("total"), std::vector<int>{2});
}
