// The fake driver's contexts, device, modules and memory.
#include "tests/fake/driver.h"

#include <elf.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace {

CUctx_st primary_context;
thread_local std::vector<CUcontext> context_stack;

std::recursive_mutex &driver_lock() {
    static std::recursive_mutex lock;
    return lock;
}

CUdeviceptr allocate(size_t size) {
    CUdeviceptr &next = fake_driver().next_address;
    const CUdeviceptr address = next;
    next += (size / 512 + 2) * 512;
    fake_driver().memory[address].assign(size, 0xcd);
    return address;
}

std::pair<const CUdeviceptr, std::vector<uint8_t>> *allocation_at(CUdeviceptr address) {
    auto found = fake_driver().memory.upper_bound(address);
    if (found == fake_driver().memory.begin()) return nullptr;
    --found;
    return address < found->first + found->second.size() ? &*found : nullptr;
}

bool is_mapped(CUdeviceptr address) {
    auto after = fake_driver().mapped.upper_bound(address);
    if (after == fake_driver().mapped.begin()) return false;
    --after;
    return address < after->first + after->second;
}

} // namespace

// It is never destroyed, since a communicator's watchdog and the streams' threads go on using its
// memory while the process exits.
FakeDriver &fake_driver() {
    static FakeDriver *const driver = [] {
        FakeDriver &made = *new FakeDriver;
        if (const char *sm = std::getenv("FAKE_CUDA_SM")) made.sm = std::atoi(sm);
        if (const char *variable = std::getenv("FAKE_CUDA_VARIABLE")) made.variables[variable] = 8;
        made.maps_host_memory = std::getenv("FAKE_CUDA_HOST_MEMORY") != nullptr;
        return &made;
    }();
    return *driver;
}

FakeLock::FakeLock() : lock(driver_lock()) {}

FakeCall::FakeCall(const char *function) {
    FakeDriver &fake = fake_driver();
    fails = ++fake.calls == fake.failing_call || fake.failing_function == function;
    if (fake.failing_function == function) fake.failing_function.clear();
    if (fails) fake.failed_function = function;
    // Choosing the current context still works.
    if (fake.has_asserted && !std::strstr(function, "Current")) {
        fails = true;
        error = CUDA_ERROR_ASSERT;
    }
}

size_t FakeDriver::live_objects() const {
    return memory.size() - variable_addresses.size() + modules.size() + graphs.size() +
           executables.size() + streams.size() + reserved.size() + mapped.size() + pinned.size() +
           unreleased_handles;
}

uint8_t *FakeDriver::bytes_at(CUdeviceptr address, size_t size) {
    if (maps_host_memory && is_mapped(address) && (!size || is_mapped(address + size - 1)))
        return reinterpret_cast<uint8_t *>(address);
    if (reaches_heap) return reinterpret_cast<uint8_t *>(address);
    auto *found = allocation_at(address);
    if (found && address + size <= found->first + found->second.size())
        return found->second.data() + (address - found->first);
    misuses++;
    return nullptr;
}

CUresult cuInit(unsigned) {
    FAKE_CALL();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    FAKE_CALL();
    *version = fake_driver().version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult, const char **name) {
    *name = "CUDA_ERROR_FAKE";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char **text) {
    *text = "the fake driver said no";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    FAKE_CALL();
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    FAKE_CALL();
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    FAKE_CALL();
    const FakeDriver &fake = fake_driver();
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = fake.sm / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = fake.sm % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = fake.sm_count; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = fake.shared_limit; break;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = fake.shares_memory;
        break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    FAKE_CALL();
    *bytes = fake_driver().total_memory;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    FAKE_CALL();
    const FakeDriver &fake = fake_driver();
    size_t taken = fake.taken_by_others;
    for (const auto &[address, bytes] : fake.memory) taken += bytes.size();
    *total = fake.total_memory;
    *free = *total - std::min(taken, *total);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    FAKE_CALL();
    *context = &primary_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    FAKE_CALL();
    *context = context_stack.empty() ? nullptr : context_stack.back();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    FAKE_CALL();
    context_stack.assign(1, context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    FAKE_CALL();
    context_stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    FAKE_CALL();
    *context = context_stack.back();
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    FAKE_CALL();
    *device = context_stack.empty() || !context_stack.back() ? 0 : context_stack.back()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext, unsigned long long *id) {
    FAKE_CALL();
    *id = fake_driver().context_id;
    return CUDA_SUCCESS;
}

// Like a driver with its compiler taken out: it takes nothing but ELF.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    FAKE_CALL();
    Elf64_Ehdr header;
    if (std::memcmp(image, ELFMAG, SELFMAG) != 0) return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
    std::memcpy(&header, image, sizeof header);
    const size_t size = std::max(header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr),
                                 header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr));
    *module = &fake_driver().modules.emplace_back();
    (*module)->image.assign(static_cast<const char *>(image), size);
    fake_report_module(*module, fake_driver().reports_handles);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    return fake_destroy(__func__, fake_driver().modules, module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *symbol) {
    FAKE_CALL();
    if (module->image.find(".text." + std::string(symbol) + '\0') == std::string::npos)
        return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions.try_emplace(symbol, CUfunc_st{module, symbol, {}}).first->second;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule, const char *symbol) {
    FAKE_CALL();
    FakeDriver &fake = fake_driver();
    if (!fake.variables.count(symbol)) return CUDA_ERROR_NOT_FOUND;
    *size = fake.variables[symbol];
    if (!fake.variable_addresses.count(symbol)) fake.variable_addresses[symbol] = allocate(*size);
    *address = fake.variable_addresses[symbol];
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    FAKE_CALL();
    function->attributes[attribute] = value;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    FAKE_CALL();
    *address = allocate(size);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    fake_await_all();
    const FakeCall call(__func__);
    fake_driver().misuses += fake_driver().memory.erase(address) == 0;
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    FAKE_CALL();
    uint8_t *bytes = fake_driver().bytes_at(to, size);
    if (bytes) std::memcpy(bytes, from, size);
    return bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream) {
    return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    fake_await(nullptr);
    FAKE_CALL();
    const uint8_t *bytes = fake_driver().bytes_at(from, size);
    if (bytes) std::memcpy(to, bytes, size);
    return bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    FAKE_CALL();
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_MEMSET;
    node.fill = {to, 0, value, sizeof value, size, 1};
    if (fake_capture(stream, node)) return CUDA_SUCCESS;
    uint8_t *bytes = fake_driver().bytes_at(to, size);
    if (bytes) std::memset(bytes, value, size);
    if (fake_driver().watch) fake_driver().watch(node);
    return bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// An unknown pointer is no error: its attributes keep their defaults.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    FAKE_CALL();
    const auto *found = allocation_at(address);
    for (unsigned i = 0; found && i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *static_cast<unsigned *>(values[i]) = CU_MEMORYTYPE_DEVICE;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *static_cast<int *>(values[i]) = 0;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *static_cast<CUdeviceptr *>(values[i]) = found->first;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *static_cast<size_t *>(values[i]) = found->second.size();
    }
    return CUDA_SUCCESS;
}
