// The fake NCCL's arithmetic, on each of NCCL's types.
#pragma once

#include <cstddef>
#include <cstdint>

size_t fake_type_size(int type);
// Takes one rank's elements into `total`. Call it for each rank in turn.
void fake_reduce(int type, int reduction, int rank, int size, const uint8_t *own, size_t count,
                 uint8_t *total);
void fake_multiply(int type, const uint8_t *factor, size_t count, uint8_t *elements);
