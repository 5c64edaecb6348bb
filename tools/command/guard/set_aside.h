// Gives what spoiled ranks have made a hidden name, so that nothing resumes from it: their weights
// mean nothing. The lists are files in the command's folder, so they outlive a command that is
// killed.
#pragma once

#include <stdbool.h>

#include "base/pool.h"

// `is_late` says that it was made after the rank's first step, as a checkpoint is.
Status set_aside_list(const char *folder, bool is_late, bool is_directory, const char *path);
// For the end of each rank.
Status set_aside_late(const char *folder);
// For the end of the last. Later ranks may have needed the rest, as they do an index of the data.
Status set_aside_all(const char *folder);
