// Loading the prebuilt test programs, on the fake driver or a real one.
#pragma once

#include <functional>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "loader/lookup.h"
#include "loader/request.h"
}

#define BUNDLES "tests/programs/bundles"

class LoadingTest : public PoolTest {
protected:
    // Skips the test if there is no GPU.
    void SetUp() override;
    void TearDown() override;

    // Each starts `request` afresh, with the prebuilt bundles and a local cache of the test's own.
    void ask(const std::string &program);
    void ask_regression();
    void ask_revision(const char *name, const char *revision);
    // Stores an edited copy of a program's sm_90 plan under a revision of its own, and asks for it.
    void ask_edited(const std::string &program, const std::function<void(Plan &)> &edit,
                    uint32_t sm = 90);
    megaaot_status load();

    const megaaot_tensor &tensor(const char *name) const;
    megaaot_status launch(const char *graph, CUstream stream = nullptr) const;
    // Freed when the test ends.
    char *allocate(size_t bytes);

    template <class T> void put(const char *name, const std::vector<T> &values) const {
        ASSERT_EQ(values.size() * sizeof(T), tensor(name).bytes);
        ASSERT_EQ(device.driver.cuMemcpyHtoD(address_of(name), values.data(), tensor(name).bytes),
                  0);
    }

    template <class T> std::vector<T> get(const char *name) const {
        std::vector<T> values(tensor(name).bytes / sizeof(T));
        EXPECT_EQ(device.driver.cuCtxSynchronize(), 0);
        EXPECT_EQ(device.driver.cuMemcpyDtoH(values.data(), address_of(name), tensor(name).bytes),
                  0);
        return values;
    }

    CUdeviceptr address_of(const char *name) const {
        return reinterpret_cast<CUdeviceptr>(tensor(name).data);
    }

    // The first sm_90 bundle of a prebuilt program.
    Bundle read_bundle(const std::string &program);

    template <class T> T *in_pool(const std::vector<T> &items) {
        return static_cast<T *>(pool_copy(&pool, items.data(), items.size() * sizeof(T)));
    }

    Device device = {};
    megaaot_request *request = nullptr;
    megaaot_bundle *bundle = nullptr;

private:
    void use_caches() const;
    Cache open_cache();

    std::vector<CUdeviceptr> allocations;
    int edits = 0;
};

Address tensor_address(const Plan &plan, const char *name, uint64_t offset = 0);
