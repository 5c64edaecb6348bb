// What a communicator holds. It owns several of NCCL's communicators, its *channels*: one for the
// graphs' collectives on all its ranks, one for each group of them, and one for what the ranks say
// to each other while loading, so that those can never be paired up. Owning them is also what
// allows aborting them, which is the only way to end a wait for a dead peer.
#pragma once

#include "base/thread.h"
#include "bundle/rank_group.h"
#include "runtime/device.h"
#include "runtime/nccl.h"

typedef struct megaaot_communicator Communicator;

enum { LAUNCHES_AHEAD = 4 };
// How long NCCL gets to wind down, in seconds, before what it holds is left behind. Once the
// context has failed it gets less, since it may be waiting for graphs that CUDA can't destroy.
enum { WIND_DOWN_SECONDS = 10, WIND_DOWN_FAILED_SECONDS = 3 };

// A thread that may never return from NCCL. It keeps the communicator's host memory alive.
typedef struct {
    Communicator *owner;
    void (*run)(void *argument);
    void *argument;
    pthread_t thread;
    Flag done;
    bool is_started;
} Helper;

typedef struct Channel {
    NcclComm comm;
    Helper ending;
} Channel;

typedef struct {
    char name[NAME_LENGTH_MAX];
    RankGroup group; // with that name
    Channel channel;
} GroupChannel;

// For confirm.h, in pinned memory. The host writes the first, and a kernel the second.
typedef struct {
    _Atomic uint32_t is_broken, has_failed;
} ConfirmFlags;

typedef struct {
    ConfirmFlags *flags;
    CUdeviceptr words;
    CUmodule module;
    CUgraphExec graph;
} Confirmation;

// One thread at a time uses a communicator. One of size 1 has only the first few members.
struct megaaot_communicator {
    int rank, size;
    // What bundles take it for. One that stands in is really rank 0 of 1.
    struct {
        int rank, size;
    } seen;
    bool stands_in;
    double timeout;     // in seconds
    bool should_record; // the last load missed, and this is the first rank that wanted that bundle
    uint64_t builds;    // how often its ranks have built graphs together at a roll call
    _Atomic int users, holders;

    Device device;
    Nccl nccl;
    NcclId id;
    NcclComm parent; // the trainer's, while the ranks join through it
    Channel data, control;
    GroupChannel groups[RANK_GROUPS_MAX];
    size_t group_count; // it grows only during a call, when the watchdog doesn't look
    Helper joiner, watchdog;
    Flag is_closing;

    // For exchange.h: a stream, and one buffer on the device and in pinned memory.
    CUstream stream;
    CUdeviceptr staged;
    uint8_t *pinned;
    uint64_t exchange_count;

    Confirmation confirmation;

    // For watchdog.h. Launches are numbered, and the GPU writes each number to `finished`.
    _Atomic uint32_t launched, *finished;
    pthread_mutex_t mutex; // for the rest
    bool is_in_call;       // the trainer's thread is using NCCL
    _Atomic bool is_broken;
    SavedFailure failure;
};

// Its channels in the order in which all ranks end them, and NULL past the last.
static inline Channel *communicator_channel(Communicator *self, size_t index) {
    if (index < self->group_count) return &self->groups[index].channel;
    index -= self->group_count;
    return index == 0 ? &self->data : index == 1 ? &self->control : NULL;
}
