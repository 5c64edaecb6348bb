#include "runtime/stand_in.h"

Status local_copies_add(Pool *pool, LocalCopies *copies, LocalCopy copy) {
    if (copy.to != copy.from) APPEND(pool, copies->items, copies->count, copy);
    return STATUS_OK;
}

Status local_copies_queue(const Driver *driver, const LocalCopies *copies, CUstream stream) {
    for (size_t i = 0; i < copies->count; i++) {
        const LocalCopy copy = copies->items[i];
        TRY(copy.from ? CUDA(driver, cuMemcpyAsync, copy.to, copy.from, copy.bytes, stream)
                      : CUDA(driver, cuMemsetD8Async, copy.to, 0, copy.bytes, stream));
    }
    return STATUS_OK;
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

// Fills `to` with as many repeats of `from` as fit. Each copy doubles what is there, so a gather
// over 1,024 ranks takes 11.
static Status repeat(Pool *pool, LocalCopies *copies, CUdeviceptr to, uint64_t to_bytes,
                     CUdeviceptr from, uint64_t from_bytes) {
    TRY(local_copies_add(pool, copies, (LocalCopy){to, from, least(from_bytes, to_bytes)}));
    for (uint64_t done = from_bytes; done < to_bytes; done *= 2)
        TRY(local_copies_add(pool, copies,
                             (LocalCopy){to + done, to, least(done, to_bytes - done)}));
    return STATUS_OK;
}

// The first send after `previous`, going round to the start. NULL if there is no send.
static const Message *next_send(const Collective *collective, const Message *previous) {
    const size_t start = previous ? (size_t)(previous - collective->messages) + 1 : 0;
    for (size_t i = 0; i < collective->message_count; i++) {
        const Message *message = &collective->messages[(start + i) % collective->message_count];
        if (message->is_send) return message;
    }
    return NULL;
}

static Status receive_own_sends(Pool *pool, const Collective *collective, LocalCopies *copies) {
    const Message *send = NULL;
    for (size_t i = 0; i < collective->message_count; i++) {
        const Message *receive = &collective->messages[i];
        if (receive->is_send) continue;
        send = next_send(collective, send);
        TRY(repeat(pool, copies, receive->address.offset, receive->bytes,
                   send ? send->address.offset : 0, send ? send->bytes : receive->bytes));
    }
    return STATUS_OK;
}

Status stand_in_copies(Pool *pool, const Collective *collective, LocalCopies *copies) {
    *copies = (LocalCopies){0};
    if (collective->kind == COLLECTIVE_SEND_RECEIVE)
        return receive_own_sends(pool, collective, copies);
    return repeat(pool, copies, collective->to.offset, collective_to_bytes(collective),
                  collective->from.offset, collective_from_bytes(collective));
}
