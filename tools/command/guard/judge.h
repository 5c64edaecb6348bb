// Decides which changes to files a played rank may make, and lists what it has made.
#pragma once

#include <stdbool.h>

// What a call does to its path. played_files.py knows two of these by their numbers.
typedef enum {
    EFFECT_ADD,       // leaves the contents that are there, as appending or setting a time does
    EFFECT_WRITE,     // may change them
    EFFECT_REMOVE,    // takes the name away, from a link itself and not from its target
    EFFECT_REPLACE,   // gives the name to another file
    EFFECT_DIRECTORY, // makes one
} Effect;

// Whether the rank is spoiled, and this would lose something of an old file. `directory` is as for
// openat. Python asks this too, so that it can raise an error that gives the reason.
bool megaaot_guard_would_harm(int directory, const char *path, Effect effect);

// Whether the call may go on. If not, it prints the reason and sets errno. `caller` is an address
// in the code that makes the call.
__attribute__((visibility("hidden"))) bool judge_allows(const void *caller, int directory,
                                                        const char *path, Effect effect);
