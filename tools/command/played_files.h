// Keeps the files that played ranks write from reaching the real job, since their weights mean
// nothing. guard/ does so in the trainer's processes, and this is the command's side.
//
// What a spoiled rank has made is *set aside*: it gets a hidden name, so that nothing resumes from
// it.
#pragma once

#include "base/pool.h"

// Puts the guard in the command's folder, and has the programs that start from now on preload it.
Status played_files_guard(Pool *pool, const char *folder);
// Sets aside what the rank has made since its first step, such as a checkpoint.
Status played_files_end_rank(Pool *pool, const char *folder);
// Sets aside the rest. Later ranks may have needed that, as they do an index of the data.
Status played_files_end(Pool *pool, const char *folder);
