// Reading and publishing whole files in a directory that many hosts share, without file locks.
// All of these can hang with the mount, so they are errands (errand.h); `path` lies below `root`.
#ifndef CACHE_CLUSTER_FILE_H
#define CACHE_CLUSTER_FILE_H

#include <sys/types.h>

#include "cache/errand.h"

// The endings of files that are not yet published, and of those that a collector has moved aside.
#define TEMPORARY_SUFFIX ".tmp"
#define WITHDRAWN_SUFFIX ".old"

enum { FUSE_MAGIC = 0x65735546 };

// One open, into `output`. An absent file is STATUS_MISS, but only after a second look past this
// host's memory of absent names; `flag` comes back true if it was the second look that found it.
Status cluster_read(Errand *errand);
// The same, but past all that this host remembers of the name, the size and the contents.
Status cluster_read_afresh(Errand *errand);

// Writes `input` under a random name, syncs it, and links it to `path`. If something else is there,
// that stays and is returned in `output`, and `flag` comes back false. Directories are made as
// needed. Whatever the umask, all that is made gets the root's group and permissions, and
// what root makes gets its owner too.
Status cluster_publish(Errand *errand);
// The same, but it takes the place of what is there.
Status cluster_replace(Errand *errand);
// Sets the file's time to now, unless this user or mount may not. An absent file is STATUS_MISS.
Status cluster_touch(Errand *errand);
// An absent file is no failure.
Status cluster_remove(Errand *errand);
// Fails if the file is another program's database, which must be neither removed nor replaced.
Status cluster_check_ownership(Errand *errand);

typedef struct {
    const char *name;
    uint64_t size;
    double modified;
    double changed; // when the filesystem last changed the file or its times, which can't be set
    uid_t owner;
    bool is_directory;
    int error; // in a listing, the errno of a file of which only the name could be had
} ClusterFile;

// `output` is an array of ClusterFile, in order of name. With `flag`, only the names are filled in.
Status cluster_list(Errand *errand);
// `output` is one ClusterFile, with no name. Unlike a listing, it never comes from this host's
// cache.
Status cluster_describe(Errand *errand);

// A new name beside `path`: .NAME.RANDOM and the suffix. NULL when memory runs out.
const char *cluster_hidden_name(Pool *pool, const char *path, const char *suffix);

#endif
