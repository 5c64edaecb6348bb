// Decides which changes to files a played rank may make, and lists what it has made.
//
// A file is the command's *own* if a played rank has created it or emptied it. Any other is the
// real job's. That goes by the inode, since a file's times can be copied, or come from another
// clock.
#pragma once

#include "tools/command/guard/paths.h"

// What a call does to its path. played_files.py knows two of these by their numbers.
typedef enum {
    EFFECT_NONE,
    EFFECT_EDIT,      // may change the contents, or create the file
    EFFECT_REMOVE,    // takes the name away
    EFFECT_REWRITE,   // empties the file, or creates it
    EFFECT_ADD,       // adds to its end, or creates it
    EFFECT_NAME,      // gives the name to another file, and fails if it is taken
    EFFECT_REPLACE,   // gives the name to another file
    EFFECT_DIRECTORY, // makes one
} Effect;

// Python asks this before its own calls, so that it can raise an error that gives the reason.
// `directory` is as for openat.
bool megaaot_guard_would_harm(int directory, const char *path, Effect effect);
// Python says whether this thread's next call is made for a cache, which it can tell by the caller.
void megaaot_guard_expect(bool is_for_a_cache);

// The guard sees no write to a file that is open already, so Python asks this of each descriptor as
// the rank is spoiled. It is false if the rank could change a real job's file through it. A file of
// the command's own is listed as made.
bool megaaot_guard_may_stay_open(int descriptor);

#pragma GCC visibility push(hidden)

typedef struct {
    Effect effect;
    bool existed, is_for_a_cache;
    Path path;
} Change;

// Before a call: whether it may go on. If not, this prints the reason and sets errno. `caller` is
// an address in the code that makes the call.
bool judge_allows(const void *caller, int directory, const char *path, Effect effect,
                  Change *change);
// After it, with the change that was allowed last.
void judge_conclude(const Change *change, bool has_succeeded);

#pragma GCC visibility pop
