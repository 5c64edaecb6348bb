// Rounds sizes and offsets up to an alignment.
#ifndef BASE_ROUND_H
#define BASE_ROUND_H

#include <stdint.h>

// The least multiple of `unit` that isn't below `value`. A unit of 0 leaves it as it is.
static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return unit ? (value + unit - 1) / unit * unit : value;
}

#endif
