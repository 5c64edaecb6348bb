// Decides which changes to files a played rank may make, and lists what it has made.
//
// A file is the command's *own* if a played rank has created it or emptied it. Any other is the
// real job's. That goes by the inode, since a file's times can be copied, or come from another
// clock. A rank is *spoiled* once it has had the result of a stand-in for a collective.
#pragma once

#include <sys/stat.h>

#include "base/digest_map.h"
#include "tools/command/guard/caches.h"
#include "tools/command/guard/calls.h"

// It lasts for all the ranks.
typedef struct {
    const char *folder; // the command's
    Caches caches;
    DigestMap marks;              // of files, by their devices and inodes
    bool is_spoiled, has_trained; // of the rank that is being played
    // A later rank is kept from the real job's files from its start, since it may see what a
    // spoiled one has made.
    bool was_any_spoiled;
} Guard;

// What Python has said of a call. It can tell by the caller whether that is made for a cache.
typedef enum { PURPOSE_UNKNOWN, PURPOSE_CACHE, PURPOSE_SCRIPT } Purpose;

// A call that has been allowed. It has no effect if its outcome doesn't matter.
typedef struct {
    Effect effect;
    bool existed, is_for_a_cache;
    struct stat before;
    Path path;
} Change;

// Before a call: whether it may go on. If not, this prints the reason.
bool judge_allows(const Guard *guard, pid_t thread, const FileCall *call, Purpose purpose,
                  Change *change);
// After it has succeeded.
Status judge_conclude(Guard *guard, const Change *change);
// No call shows a write to a file that is open already, so this looks at a process's as the rank is
// spoiled. One of the real job's is STATUS_INVALID, and the command's own are listed as made.
Status judge_open_files(Guard *guard, pid_t process);
