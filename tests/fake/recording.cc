// The fake driver's fixed addresses, its answers about live graphs, and CUPTI.
#include <elf.h>
#include <sys/mman.h>

#include <cstring>

#include "tests/fake/driver.h"

namespace {

std::vector<std::string> kernels_of(const CUmod_st &module) {
    std::vector<std::string> names;
    const char *image = module.image.data();
    const auto *header = reinterpret_cast<const Elf64_Ehdr *>(image);
    const auto *sections = reinterpret_cast<const Elf64_Shdr *>(image + header->e_shoff);
    for (int i = 0; i < header->e_shnum; i++) {
        const std::string name =
            image + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
        if (name.rfind(".text.", 0) == 0) names.push_back(name.substr(6));
    }
    return names;
}

CUgraphNode node_at(CUgraph graph, size_t index) {
    return &*std::next(graph->nodes.begin(), static_cast<long>(index));
}

bool map_zeros(CUdeviceptr address, size_t size) {
    return mmap(reinterpret_cast<void *>(address), size, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

} // namespace

void fake_report_module(CUmodule module, bool gives_handle) {
    FakeDriver &fake = fake_driver();
    static uint32_t next_id;
    CUcontext context = nullptr;
    if (!fake.subscriber || cuCtxGetCurrent(&context) != CUDA_SUCCESS) return;
    const CuptiModule loaded = {next_id++, module->image.size(), module->image.data()};
    const CuptiResource resource = {context, nullptr, &loaded};
    const CUmodule *first_argument = &module;
    const CUresult result = CUDA_SUCCESS;
    CuptiCall call = {0, "cuModuleLoadData", static_cast<const void *>(&first_argument), &result};
    if (gives_handle) fake.subscriber(nullptr, CUPTI_DOMAIN_DRIVER, CUPTI_MODULE_LOAD_DATA, &call);
    fake.subscriber(nullptr, CUPTI_DOMAIN_RESOURCE, CUPTI_MODULE_LOADED, &resource);
    call.site = CUPTI_ON_EXIT;
    if (gives_handle) fake.subscriber(nullptr, CUPTI_DOMAIN_DRIVER, CUPTI_MODULE_LOAD_DATA, &call);
}

extern "C" int cuptiSubscribe(void **subscriber, CuptiCallback *callback, void *) {
    const FakeLock lock;
    if (fake_driver().subscriber) return 39;
    fake_driver().subscriber = callback;
    *subscriber = &fake_driver();
    return 0;
}

extern "C" int cuptiUnsubscribe(void *) {
    const FakeLock lock;
    fake_driver().subscriber = nullptr;
    return 0;
}

extern "C" int cuptiEnableCallback(uint32_t, void *, int, uint32_t) { return 0; }

// The host's addresses aren't really reserved. One that is taken gives another, and no error.
CUresult cuMemAddressReserve(CUdeviceptr *given, size_t, size_t, CUdeviceptr wanted,
                             unsigned long long) {
    FAKE_CALL();
    *given = fake_driver().reserved.count(wanted) ? wanted + (CUdeviceptr{1} << 46) : wanted;
    fake_driver().reserved.insert(*given);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
    const FakeCall call(__func__);
    fake_driver().misuses += fake_driver().reserved.erase(address) == 0;
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *wanted, unsigned long long) {
    FAKE_CALL();
    if (wanted->requestedHandleTypes & fake_driver().refused_handle_types)
        return CUDA_ERROR_NOT_PERMITTED;
    fake_driver().last_created = *wanted;
    *handle = size;
    fake_driver().unreleased_handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) {
    const FakeCall call(__func__);
    fake_driver().unreleased_handles--;
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

// Pieces that touch are one run of memory, as they are on a GPU.
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
    FAKE_CALL();
    FakeDriver &fake = fake_driver();
    fake.mapped[address] = size;
    if (fake.maps_host_memory) {
        if (!map_zeros(address, size)) return CUDA_ERROR_OUT_OF_MEMORY;
        std::memset(reinterpret_cast<void *>(address), 0xcd, size);
        return CUDA_SUCCESS;
    }
    const auto before = fake.memory.lower_bound(address);
    const bool joins = before != fake.memory.begin() &&
                       std::prev(before)->first + std::prev(before)->second.size() == address &&
                       address < 0x480000000000;
    std::vector<uint8_t> &bytes = joins ? std::prev(before)->second : fake.memory[address];
    bytes.resize(bytes.size() + size, 0xcd);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    const FakeCall call(__func__);
    FakeDriver &fake = fake_driver();
    fake.misuses += fake.mapped[address] != size;
    fake.mapped.erase(address);
    fake.unmapped.push_back(address);
    fake.memory.erase(address);
    // A stale tensor then reads zeros, so that its test fails and doesn't crash.
    if (fake.maps_host_memory) map_zeros(address, size);
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) {
    FAKE_CALL();
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    const FakeLock lock;
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_MEMSET;
    node.fill = {to, 0, value, sizeof value, count, 1};
    if (fake_capture(stream, node)) return CUDA_SUCCESS;
    if (fake_driver().watch) fake_driver().watch(node);
    const std::vector<unsigned> values(count, value);
    return cuMemcpyHtoD(to, values.data(), count * sizeof value);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const FakeLock lock;
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_MEMCPY;
    node.copy.srcMemoryType = node.copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    node.copy.srcDevice = from;
    node.copy.dstDevice = to;
    node.copy.WidthInBytes = size;
    node.copy.Height = node.copy.Depth = 1;
    if (fake_capture(stream, node)) return CUDA_SUCCESS;
    const auto after = fake_driver().memory.upper_bound(from);
    const bool on_device = after != fake_driver().memory.begin() &&
                           from < std::prev(after)->first + std::prev(after)->second.size();
    if (on_device && fake_driver().queues.count(stream)) {
        fake_enqueue(stream, [node] { return fake_run(node); });
        return CUDA_SUCCESS;
    }
    if (fake_driver().watch) fake_driver().watch(node);
    return cuMemcpyHtoD(
        to, on_device ? fake_driver().bytes_at(from, size) : reinterpret_cast<uint8_t *>(from),
        size);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    FAKE_CALL();
    const int otherwise = attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT ? -1 : 0;
    *value = function->attributes.count(attribute) ? function->attributes[attribute] : otherwise;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetModule(CUmodule *module, CUfunction function) {
    FAKE_CALL();
    *module = function->module;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetName(const char **name, CUfunction function) {
    FAKE_CALL();
    *name = function->symbol.c_str();
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    FAKE_CALL();
    *function = reinterpret_cast<CUfunction>(kernel);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module) {
    FAKE_CALL();
    *count = static_cast<unsigned>(kernels_of(*module).size());
    return CUDA_SUCCESS;
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned, CUmodule module) {
    FAKE_CALL();
    for (const std::string &name : kernels_of(*module))
        *functions++ =
            &module->functions.try_emplace(name, CUfunc_st{module, name, {}}).first->second;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    FAKE_CALL();
    *count = graph->nodes.size();
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = node_at(graph, i);
    return CUDA_SUCCESS;
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *data,
                         size_t *count) {
    FAKE_CALL();
    *count = graph->edges.size();
    for (size_t i = 0; from && i < *count; i++) {
        from[i] = node_at(graph, graph->edges[i].from);
        to[i] = node_at(graph, graph->edges[i].to);
        data[i] = graph->edges[i].data;
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    FAKE_CALL();
    *type = node->type;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *parameters) {
    FAKE_CALL();
    *parameters = node->kernel;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUlaunchAttributeID id,
                                       CUlaunchAttributeValue *value) {
    FAKE_CALL();
    const FakeDriver &fake = fake_driver();
    // It may be no member of the enumeration, which C++ doesn't allow a variable of it to hold.
    int number;
    std::memcpy(&number, &id, sizeof number);
    const auto later = fake.later_attributes.find(number);
    const bool is_later = later != fake.later_attributes.end();
    if (!is_later && number > (fake.version >= 13020 ? 18 : 16)) return CUDA_ERROR_INVALID_VALUE;
    *value = is_later ? later->second : CUlaunchAttributeValue{};
    if (node->attributes.count(number)) *value = node->attributes[number];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource *resource, CUdevResourceType) {
    FAKE_CALL();
    resource->sm.smCount =
        context->sm_count ? context->sm_count : static_cast<unsigned>(fake_driver().sm_count);
    return CUDA_SUCCESS;
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *parameters) {
    FAKE_CALL();
    *parameters = node->fill;
    return CUDA_SUCCESS;
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *parameters) {
    FAKE_CALL();
    *parameters = node->copy;
    return CUDA_SUCCESS;
}
