// Reads and writes much device memory, on several threads: a state can be most of a GPU, and one
// thread would spend minutes on page faults alone. Each call waits for the context's work, before
// and after.
#ifndef AOT_RECORD_TRANSFER_H
#define AOT_RECORD_TRANSFER_H

#include "runtime/device.h"

enum { TRANSFER_BYTES = 4 << 20 };

// `buffer` has TRANSFER_BYTES, and is the calling thread's own. The context is current.
typedef Status TransferWork(void *context, size_t index, uint8_t *buffer);
// Does the work for each index below `count`, in any order.
Status transfer_each(const Device *device, size_t count, TransferWork *work, void *context);

Status transfer_to_host(const Device *device, uint8_t *to, CUdeviceptr from, uint64_t bytes);
Status transfer_to_device(const Device *device, CUdeviceptr to, const uint8_t *from,
                          uint64_t bytes);

#endif
