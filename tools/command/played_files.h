// Keeps the files that played ranks write from reaching the real job, since their weights mean
// nothing. guard/ does so in the trainer's processes, and this is the command's side.
#pragma once

#include "base/pool.h"

// Puts the guard in the command's folder, and has the programs that start from now on preload it.
Status played_files_guard(Pool *pool, const char *folder);
// Before each rank, which may write freely until its first collective.
Status played_files_begin_rank(Pool *pool, const char *folder);
// After the last: gives what spoiled ranks have made a hidden name, so that no job resumes from it.
Status played_files_set_aside(Pool *pool, const char *folder);
