// Fixed addresses, and the device memory that is put behind them as it is needed. Callers lock.
#pragma once

#include "runtime/device.h"

// Start one with its address, and zero the rest.
typedef struct {
    uint64_t address, bytes; // that have memory behind them

    Pool pool;
    uint64_t *piece_ends;
    size_t piece_count;
} Span;

uint64_t whole_pages(uint64_t bytes);
// cuMemAddressFree gives them back.
Status addresses_reserve(const Driver *driver, uint64_t address, uint64_t bytes);
// Each takes one piece.
Status addresses_map(const Device *device, uint64_t address, uint64_t bytes, bool zeroed);
void addresses_unmap(const Driver *driver, uint64_t address, uint64_t bytes);
// How much memory the process has behind fixed addresses. It needs no lock.
uint64_t addresses_mapped_bytes(void);

// Puts memory behind the first `bytes`. What it gains is one piece.
Status span_grow(const Device *device, Span *span, uint64_t bytes, bool zeroed);
// Whether one of its pieces ends inside these bytes.
bool span_straddles(const Span *span, uint64_t address, uint64_t bytes);
// It doesn't wait for the kernels that use the memory. The span can grow again.
void span_empty(const Driver *driver, Span *span);
