#include "runtime/exchange.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "runtime/watchdog.h"

// The buffer holds the words of `finished`, then a chunk of what is being shared, then the notes.
enum { CHUNK_AT = 256, CHUNK_BYTES = 1 << 20, NOTES_AT = CHUNK_AT + CHUNK_BYTES };

// The kernel of a rank that has been aborted passes on whatever is at hand, and its peers see no
// error. So each message says which exchange it is, in which version of the protocol.
#define FIRST_STAMP UINT64_C(0x4d41000100000000)

typedef struct {
    uint64_t stamp;
    uint8_t note[EXCHANGE_NOTE_BYTES];
} Envelope;

typedef struct {
    uint64_t stamp, size;
    Digest digest;
} Heading;

Status exchange_allocate(Communicator *communicator) {
    const Driver *driver = &communicator->device.driver;
    const size_t bytes = NOTES_AT + (size_t)communicator->size * sizeof(Envelope);
    void *pinned;
    TRY(CUDA(driver, cuStreamCreate, &communicator->stream, CU_STREAM_NON_BLOCKING));
    TRY(CUDA(driver, cuMemAlloc, &communicator->staged, bytes));
    TRY(CUDA(driver, cuMemHostAlloc, &pinned, bytes, CU_MEMHOSTALLOC_DEVICEMAP));
    communicator->pinned = memset(pinned, 0, bytes);
    communicator->finished = pinned;
    return STATUS_OK;
}

bool exchange_is_idle(const Communicator *communicator) {
    return !communicator->stream ||
           communicator->device.driver.cuStreamQuery(communicator->stream) != CUDA_ERROR_NOT_READY;
}

void exchange_free(Communicator *communicator) {
    const Driver *driver = &communicator->device.driver;
    if (communicator->staged) driver->cuMemFree(communicator->staged);
    if (communicator->pinned) driver->cuMemFreeHost(communicator->pinned);
    if (communicator->stream) driver->cuStreamDestroy(communicator->stream);
}

static Status await_stream(Communicator *self, double patience) {
    const Driver *driver = &self->device.driver;
    const double start = clock_now();
    CUresult result;
    while ((result = driver->cuStreamQuery(self->stream)) == CUDA_ERROR_NOT_READY) {
        TRY(communicator_check(self));
        if (clock_now() - start > patience)
            return FAILURE(STATUS_ENVIRONMENT,
                           "rank %d waited %g s (MEGAAOT_RANK_TIMEOUT), and not every rank came. "
                           "Either one has died, or this rank is the odd one: all must load each "
                           "bundle together, so no shape may be new to just some",
                           self->rank, patience);
        poll_pause(start);
    }
    TRY(driver_status(driver, result, "work on the GPU"));
    return communicator_check(self);
}

Status exchange_id(Communicator *communicator, NcclComm comm, NcclId *id) {
    const Driver *driver = &communicator->device.driver;
    const CUdeviceptr staged = communicator->staged + CHUNK_AT;
    void *pinned = memcpy(communicator->pinned + CHUNK_AT, id, sizeof *id);
    CUstream stream = communicator->stream;
    TRY(CUDA(driver, cuMemcpyHtoDAsync, staged, pinned, sizeof *id, stream));
    const int result = communicator->nccl.ncclBroadcast((void *)staged, (void *)staged, sizeof *id,
                                                        NCCL_U8, 0, comm, stream);
    TRY(communicator_await_call(communicator, comm, result, "ncclBroadcast", INFINITY));
    TRY(CUDA(driver, cuMemcpyDtoHAsync, pinned, staged, sizeof *id, stream));
    TRY(await_stream(communicator, INFINITY));
    memcpy(id, pinned, sizeof *id);
    return STATUS_OK;
}

// A run of the buffer, which is at the same offset on the host and on the device.
typedef struct {
    size_t at, size;
} Slice;

enum { FROM_ALL = -1 };

static Status call_nccl(Communicator *self, int root, Slice sent, Slice received) {
    const Nccl *nccl = &self->nccl;
    const void *from = (void *)(self->staged + sent.at);
    void *to = (void *)(self->staged + received.at);
    NcclComm comm = self->control.comm;
    TRY(communicator_begin_call(self));
    const int result =
        root == FROM_ALL
            ? nccl->ncclAllGather(from, to, sent.size, NCCL_U8, comm, self->stream)
            : nccl->ncclBroadcast(from, to, sent.size, NCCL_U8, root, comm, self->stream);
    return communicator_end_call(self, &self->control, result,
                                 root == FROM_ALL ? "ncclAllGather" : "ncclBroadcast");
}

static Status carry(Communicator *self, int root, Slice sent, Slice received, double patience) {
    const Driver *driver = &self->device.driver;
    bool pushed;
    TRY(communicator_check(self));
    Status status = device_enter(&self->device, &pushed);
    if (!status && (root == FROM_ALL || root == self->rank))
        status = CUDA(driver, cuMemcpyHtoDAsync, self->staged + sent.at, self->pinned + sent.at,
                      sent.size, self->stream);
    if (!status) status = call_nccl(self, root, sent, received);
    if (!status)
        status = CUDA(driver, cuMemcpyDtoHAsync, self->pinned + received.at,
                      self->staged + received.at, received.size, self->stream);
    if (!status) status = await_stream(self, patience > 0 ? patience : self->timeout);
    device_leave(&self->device, pushed);
    return status ? communicator_break(self) : STATUS_OK;
}

static Status garbled(Communicator *self, int rank) {
    failure_set(0,
                "what came from rank %d is not what it should have sent. A rank has given up, or "
                "runs another version of megaaot; see the other ranks' errors",
                rank);
    return communicator_break(self);
}

static Envelope *envelope_of(const Communicator *self, int rank) {
    return (Envelope *)(self->pinned + NOTES_AT) + rank;
}

Status exchange_gather(Communicator *communicator, const void *note, double patience) {
    const uint64_t stamp = FIRST_STAMP + communicator->exchange_count++;
    const size_t rank = (size_t)communicator->rank, size = (size_t)communicator->size;
    Envelope *own = envelope_of(communicator, communicator->rank);
    own->stamp = stamp;
    memcpy(own->note, note, sizeof own->note);
    TRY(carry(communicator, FROM_ALL, (Slice){NOTES_AT + rank * sizeof *own, sizeof *own},
              (Slice){NOTES_AT, size * sizeof *own}, patience));
    for (int from = 0; from < communicator->size; from++)
        if (envelope_of(communicator, from)->stamp != stamp) return garbled(communicator, from);
    return STATUS_OK;
}

const void *exchange_note(const Communicator *communicator, int rank) {
    return envelope_of(communicator, rank)->note;
}

// Only the root has a `from`. `to` may be NULL.
static Status share_chunk(Communicator *self, int root, const void *from, void *to, size_t size) {
    if (from) memcpy(self->pinned + CHUNK_AT, from, size);
    TRY(carry(self, root, (Slice){CHUNK_AT, size}, (Slice){CHUNK_AT, size}, 0));
    if (to) memcpy(to, self->pinned + CHUNK_AT, size);
    return STATUS_OK;
}

Status exchange_share(Communicator *communicator, int root, Pool *pool, Bytes *bytes) {
    const uint64_t stamp = FIRST_STAMP + communicator->exchange_count++;
    const bool is_root = communicator->rank == root;
    Heading heading = {0};
    if (is_root) heading = (Heading){stamp, bytes->size, digest_of(*bytes)};
    TRY(share_chunk(communicator, root, is_root ? &heading : NULL, &heading, sizeof heading));
    if (heading.stamp != stamp) return garbled(communicator, root);
    uint8_t *copy = pool && !is_root ? pool_alloc(pool, heading.size + 1, 1) : NULL;
    for (size_t at = 0; at < heading.size; at += CHUNK_BYTES)
        TRY(share_chunk(communicator, root, is_root ? bytes->data + at : NULL,
                        copy ? copy + at : NULL,
                        heading.size - at < CHUNK_BYTES ? heading.size - at : CHUNK_BYTES));
    if (!pool || is_root) return STATUS_OK;
    NEED(copy);
    *bytes = (Bytes){copy, heading.size};
    return digest_equal(digest_of(*bytes), heading.digest) ? STATUS_OK
                                                           : garbled(communicator, root);
}

// A root can be done with a broadcast before the others are, so the gathering comes last.
Status exchange_connect(Communicator *communicator) {
    Bytes nothing = bytes_of_string("");
    TRY(exchange_share(communicator, 0, NULL, &nothing));
    return exchange_gather(communicator, (uint8_t[EXCHANGE_NOTE_BYTES]){0}, 0);
}
