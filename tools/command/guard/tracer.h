// Runs a trainer under ptrace, and has the judge decide on each change that it makes to a file.
//
// The kernel stops the calls, so this holds for every library and child program, also one that
// doesn't use libc or that clears its environment. It guards against accidents, and is no sandbox.
#pragma once

#include "tools/command/guard/judge.h"

typedef struct {
    char *const *words;
    bool prints_to_stderr; // in place of stdout
    // It is told the trainer's ID once that runs, and 0 once it has ended.
    void (*on_child)(pid_t child);
} Trainer;

// Gives the trainer's status, as waitpid does. Whatever it leaves running is ended too, since that
// could write after the rank's files have been set aside.
Status tracer_run(Guard *guard, const Trainer *trainer, int *ended);
