// The fake driver's libraries. As in the real one, a library's module is made with no handle told.
#include "tests/fake/driver.h"

#include <utility>

namespace {

void report(uint32_t id, const void *arguments) {
    const FakeLock lock;
    const CUresult result = CUDA_SUCCESS;
    const CuptiCall call = {CUPTI_ON_EXIT, "", arguments, &result};
    if (fake_driver().subscriber) fake_driver().subscriber(nullptr, CUPTI_DOMAIN_DRIVER, id, &call);
}

} // namespace

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *, void **, unsigned,
                           CUlibraryOption *, void **, unsigned) {
    const FakeLock lock;
    const bool before = std::exchange(fake_driver().reports_handles, false);
    const CUresult result = cuModuleLoadData(reinterpret_cast<CUmodule *>(library), code);
    fake_driver().reports_handles = before;
    const CuptiLibraryLoad arguments = {library, code};
    if (result == CUDA_SUCCESS) report(CUPTI_LIBRARY_LOAD_DATA, &arguments);
    return result;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    FAKE_CALL();
    *module = reinterpret_cast<CUmodule>(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) {
    report(CUPTI_LIBRARY_UNLOAD, static_cast<const void *>(&library));
    return cuModuleUnload(reinterpret_cast<CUmodule>(library));
}
