// A profiler for NVTX_INJECTION64_PATH to name. It appends a line to the file FAKE_PROFILER_LOG for
// each range that begins ("DOMAIN+NAME") or ends ("DOMAIN-").
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <fstream>

namespace {

int log(nvtxDomainHandle_t domain, char sign, const char *name) {
    const char *path = std::getenv("FAKE_PROFILER_LOG");
    if (path)
        std::ofstream(path, std::ios::app)
            << reinterpret_cast<const char *>(domain) << sign << name << '\n';
    return 0;
}

nvtxDomainHandle_t create_domain(const char *name) {
    return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char *>(name));
}

int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range) {
    const bool is_sound = range->version == NVTX_VERSION && range->size == sizeof *range &&
                          range->messageType == NVTX_MESSAGE_TYPE_ASCII;
    return log(domain, '+', is_sound ? range->message.ascii : "malformed");
}

int pop(nvtxDomainHandle_t domain) { return log(domain, '-', ""); }

} // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
    const auto *callbacks =
        static_cast<const NvtxExportTableCallbacks *>(export_table(NVTX_ETID_CALLBACKS));
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
    *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
    return 1;
}
