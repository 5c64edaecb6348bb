// Gives every region and tensor of a plan its address: the trainer's own, or one allocated here.
#pragma once

#include "runtime/arena.h"
#include "runtime/saved.h"

typedef struct {
    const char *name;
    CUdeviceptr address;
    uint64_t bytes;
} Binding;

// A zeroed one can be freed.
typedef struct {
    CUdeviceptr allocation;
    Arena *arena;     // of a recorded plan
    SavedArea *saved; // if that has one
    uint8_t *holds; // for each region, whether it has tensors that are bound, and ones that aren't
    CUdeviceptr *regions, *tensors;
} Memory;

// Checks the bindings and takes them in, and checks that there is room for the rest. Nothing is
// allocated on the device yet.
Status memory_bind(Pool *pool, const Device *device, const Plan *plan, const Binding *bindings,
                   size_t count, Memory *memory);
// Allocates and zeroes the rest and writes the constants. All is done when it returns.
Status memory_allocate(const Device *device, const Plan *plan, const CUmodule *modules,
                       Memory *memory);
void memory_free(const Device *device, const Plan *plan, Memory *memory);

// Whether the tensor is part of a recorded plan's state, and one that the trainer must give.
bool tensor_is_given_state(const Plan *plan, const Tensor *tensor);

CUdeviceptr memory_address(const Memory *memory, Address address);
// Whether these bytes lie in more than one piece of the arena.
bool memory_straddles(const Memory *memory, CUdeviceptr address, uint64_t bytes);
