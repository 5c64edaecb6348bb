// Puts a time limit on all that waits for other ranks. A communicator that fails is *broken* for
// good: a thread aborts it, which lets its kernels end, and every later use reports the first
// cause.
#ifndef RUNTIME_WATCHDOG_H
#define RUNTIME_WATCHDOG_H

#include "runtime/communicator.h"

// The thread. It makes no CUDA call, since those can block behind the trainer's, or spoil a
// capture.
void watchdog_run(void *communicator);

// Breaks it with the current failure, unless it is broken already. Returns the first cause.
Status communicator_break(Communicator *communicator);
Status communicator_check(Communicator *communicator);

// Go around a call into NCCL, which can block on a peer. Between them the communicator isn't
// aborted (and so freed) before the deadline. Ending takes the call's status, and breaks it on a
// failure.
Status communicator_begin_call(Communicator *communicator, double *deadline);
Status communicator_end_call(Communicator *communicator, Status status);

// Go around the launch of a graph that has collectives. The first waits while LAUNCHES_AHEAD are
// unfinished: an aborted NCCL serves its queue no more, and launches that overflow it never end.
Status communicator_make_room(Communicator *communicator);
Status communicator_watch_launch(Communicator *communicator, CUstream stream);

// Waits until every launch has finished, or the communicator is broken.
Status communicator_drain(Communicator *communicator);
// Returns whether waiting for the GPU is safe: false if aborting has left a launch stuck.
bool communicator_settle(Communicator *communicator);

// One pause of a loop that has been polling since `start`: none at first, and then longer ones.
void poll_pause(double start);

#endif
