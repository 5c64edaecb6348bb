// The file in which a trainer under `megaaot record` lists the key of each bundle that it loads.
#pragma once

#include "base/digest.h"
#include "base/pool.h"

// Gives each key once, from the byte `*offset` on, and moves that to the file's end.
Status key_log_read(Pool *pool, const char *path, size_t *offset, Digest **keys, size_t *count);
