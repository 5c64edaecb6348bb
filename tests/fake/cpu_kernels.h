// Lets the fake driver run kernels that were compiled for the CPU. FAKE_CUDA_KERNELS names a
// library that exports `run_on_cpu`, which tests/kernels/on_cpu.py makes.
#pragma once

#include <cstdint>

struct CpuLaunch {
    const char *symbol;
    unsigned grid_x, grid_y, block;
    const uint8_t *arguments; // as CUDA lays them out
    void *(*to_host)(uint64_t address);
};

extern "C" void run_on_cpu(const CpuLaunch *launch);
