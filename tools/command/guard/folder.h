// The files in the command's folder, through which it, the guard and megaaot.torch talk.
#pragma once

#define GUARD_LIBRARY "guard.so"
// A link to the directory in which the command was started.
#define GUARD_START "start"

// megaaot.torch makes the first once the rank has had the result of a stand-in for a collective,
// and the second once it has come to a step. The command makes the third after any spoiled rank.
#define GUARD_SPOILED "spoiled"
#define GUARD_TRAINED "trained"
#define GUARD_ONCE_SPOILED "once-spoiled"

// What spoiled ranks have made before their first step, and after it. Each entry is one of the
// letters below, a whole path, and a zero.
#define GUARD_MADE_EARLY "made-early"
#define GUARD_MADE_LATE "made-late"
enum { GUARD_MADE_DIRECTORY = 'd', GUARD_MADE_FILE = 'f' };
