// The system calls of x86-64 that change a file by its path: a filter that stops a thread at each,
// and what the call at which it has stopped would do.
#pragma once

#include <sys/user.h>

#include "tools/command/guard/paths.h"

// What a call does to a path.
typedef enum {
    EFFECT_NONE,
    EFFECT_EDIT,      // may change the contents, or create the file
    EFFECT_REWRITE,   // empties the file, or creates it
    EFFECT_ADD,       // adds to its end, or creates it
    EFFECT_REMOVE,    // takes the name away
    EFFECT_NAME,      // gives the name to another file, and fails if it is taken
    EFFECT_REPLACE,   // gives the name to another file
    EFFECT_DIRECTORY, // makes one
} Effect;

typedef struct {
    Effect effect;
    int directory; // as for openat
    Path path;     // as the thread gave it
} CalledPath;

// A rename has two targets, of which the new name is the last.
typedef struct {
    CalledPath targets[2];
    size_t count;
} FileCall;

// Has this process and all its descendants stop for their tracer at each such call. It allocates
// nothing, so it may follow a fork. If it returns false, errno says why.
bool calls_install_filter(void);
// Returns false if the thread's memory can't be read.
bool call_read(pid_t thread, const struct user_regs_struct *registers, FileCall *call);
