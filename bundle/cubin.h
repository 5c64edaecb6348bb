// Reads what megaaot needs from a cubin, the ELF file that holds a module's machine code.
// No input can make it read out of bounds; a malformed one is STATUS_CORRUPT.
#pragma once

#include "base/pool.h"
#include "bundle/target.h"

typedef struct {
    Bytes image;
    Target target;       // never of the kind `f`, since such code is marked as plain code is
    uint32_t cuda_major; // of the toolkit that made it
    bool has_variables;  // kernels can pass values to each other through the module itself
    uint64_t section_table;
    size_t section_count, names_section, symbols_section, info_section;
} Cubin;

typedef struct {
    uint32_t offset, size;
} Parameter;

typedef struct {
    Parameter *parameters;
    size_t parameter_count;
    uint32_t argument_bytes;
    Bytes code;
    uint32_t registers, static_shared;
    uint64_t max_threads;       // from __launch_bounds__, or 0
    uint32_t required_block[3]; // from __block_size__, or zeros
    uint32_t cluster[3];        // from __cluster_dims__, or zeros
} CubinKernel;

// A __device__ or __constant__ variable of the program's own.
typedef struct {
    const char *symbol;
    uint64_t size;
    const uint8_t *initial; // NULL if it starts as zeros
    bool is_constant;       // kernels can't write it
    size_t section;
    uint64_t offset;
} CubinVariable;

Status cubin_open(Bytes image, Cubin *cubin);
// Start `next` at 0. Returns false when there are no more.
bool cubin_next_variable(const Cubin *cubin, size_t *next, CubinVariable *variable);
// Whether the driver writes addresses into the variable when it loads the module.
bool cubin_variable_is_linked(const Cubin *cubin, const CubinVariable *variable);

bool cubin_has_kernel(const Cubin *cubin, const char *symbol);
size_t cubin_kernel_count(const Cubin *cubin);
// A kernel that isn't there is STATUS_INVALID, with the nearest name.
Status cubin_kernel(Pool *pool, const Cubin *cubin, const char *symbol, CubinKernel *kernel);

// Whether the kernel can be launched so on the target. A fault is STATUS_INVALID.
Status kernel_check_grid(const CubinKernel *kernel, const uint32_t grid[3]);
Status kernel_check_block(const CubinKernel *kernel, const uint32_t block[3]);
Status kernel_check_shared(const CubinKernel *kernel, Target target, uint32_t dynamic_bytes);
