// The files in the command's folder, through which it, the guard and megaaot.torch talk.
#pragma once

// The guard itself. A file that was last written no later than this one is *old*.
#define GUARD_LIBRARY "guard.so"
// megaaot.torch makes it once the rank has had the result of a stand-in for a collective.
#define GUARD_SPOILED "spoiled"
// What spoiled ranks have made. Each entry is one of the letters below, a whole path, and a zero.
#define GUARD_MADE "made"
enum { GUARD_MADE_DIRECTORY = 'd', GUARD_MADE_FILE = 'f' };
