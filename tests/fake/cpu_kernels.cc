#include "tests/fake/cpu_kernels.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

#include "tests/fake/driver.h"

__attribute__((constructor)) static void use_cpu_kernels() {
    const char *library = std::getenv("FAKE_CUDA_KERNELS");
    if (!library) return;
    void *opened = dlopen(library, RTLD_NOW);
    if (!opened) throw std::runtime_error(dlerror());
    const auto run = reinterpret_cast<decltype(&run_on_cpu)>(dlsym(opened, "run_on_cpu"));
    fake_driver().run_kernel = [run](const CUgraphNode_st &node) {
        // The fakes run NCCL's kernels and the loader's own themselves.
        if (node.work || node.symbol.rfind("megaaot_confirm", 0) == 0) return;
        const auto to_host = [](uint64_t address) -> void * {
            return address ? fake_driver().bytes_at(address, 1) : nullptr;
        };
        const CpuLaunch launch = {node.symbol.c_str(),   node.kernel.gridDimX,
                                  node.kernel.gridDimY,  node.kernel.blockDimX,
                                  node.arguments.data(), to_host};
        run(&launch);
    };
}
