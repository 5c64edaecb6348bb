// What `megaaot bench` asks besides: the GPU's name, and CUPTI's trace of the kernels that ran.
#include <cstdio>
#include <cstring>

#include "tests/fake/driver.h"

namespace {

// Laid out as CUpti_ActivityKernel10.
struct KernelRecord {
    uint32_t kind;
    uint8_t before[100];
    const char *name;
    uint8_t after[104];
};

using BufferWanted = void(uint8_t **, size_t *, size_t *);
using BufferFilled = void(CUcontext, uint32_t, uint8_t *, size_t, size_t);

constexpr int concurrent_kernel = 10, no_more_records = 12, not_initialised = 15;

BufferWanted *buffer_wanted;
BufferFilled *buffer_filled;
std::vector<std::string> traced;

} // namespace

CUresult cuDeviceGetName(char *name, int size, CUdevice) {
    FAKE_CALL();
    std::snprintf(name, size, "Fake sm_%d", fake_driver().sm);
    return CUDA_SUCCESS;
}

extern "C" int cuptiActivityRegisterCallbacks(BufferWanted *wanted, BufferFilled *filled) {
    buffer_wanted = wanted;
    buffer_filled = filled;
    return 0;
}

extern "C" int cuptiActivityEnable(int kind) {
    const FakeLock lock;
    if (kind != concurrent_kernel || !buffer_wanted) return not_initialised;
    fake_driver().run_kernel = [](const CUgraphNode_st &node) { traced.push_back(node.symbol); };
    return 0;
}

extern "C" int cuptiActivityDisable(int) {
    const FakeLock lock;
    fake_driver().run_kernel = nullptr;
    return 0;
}

// Two records to a buffer, so that even a short step fills several.
extern "C" int cuptiActivityFlushAll(uint32_t) {
    const FakeLock lock;
    for (size_t at = 0; at < traced.size();) {
        uint8_t *buffer;
        size_t size, most, filled = 0;
        buffer_wanted(&buffer, &size, &most);
        if (size < 2 * sizeof(KernelRecord)) break;
        for (int i = 0; i < 2 && at < traced.size(); i++, filled += sizeof(KernelRecord)) {
            const KernelRecord record = {concurrent_kernel, {}, traced[at++].c_str(), {}};
            std::memcpy(buffer + filled, &record, sizeof record);
        }
        buffer_filled(nullptr, 0, buffer, size, filled);
    }
    traced.clear();
    return 0;
}

extern "C" int cuptiActivityGetNextRecord(uint8_t *buffer, size_t filled, uint8_t **record) {
    *record = *record ? *record + sizeof(KernelRecord) : buffer;
    return *record < buffer + filled ? 0 : no_more_records;
}
