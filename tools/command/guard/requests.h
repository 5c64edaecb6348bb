// What megaaot.torch tells the guard. It makes a request by calling mkdir on a path under
// /proc/megaaot, which the guard answers in the kernel's place. With no guard, that fails.
//
//     hello           Succeeds if the guard can follow this process
//     set/NAME=VALUE  It has set this variable, which may name a cache
//     cache, script   The purpose of this thread's next call
//     spoil           The rank is about to get a stand-in's result
//     train           The same, and it has come to a step, after which it may save checkpoints
//     spoiled         Succeeds if the rank is spoiled
//
// One that is refused fails with EACCES, and its reason is then in the folder's file `reason`.
#pragma once

#include "tools/command/guard/judge.h"

typedef struct {
    pid_t id;
    Purpose purpose; // of its next call
    Change change;   // that it is making
} Thread;

// All that are traced.
typedef struct {
    Thread *items;
    size_t count;
} Threads;

// Returns the request that the call makes, or NULL.
const char *request_in(const FileCall *call);
// Gives the errno with which the call fails, or 0.
Status request_answer(Guard *guard, const Threads *threads, Thread *thread, const char *request,
                      int *error);
