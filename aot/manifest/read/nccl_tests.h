// Reads the tables that NVIDIA's nccl-tests print, such as all_reduce_perf's, as a profile.
#ifndef AOT_MANIFEST_READ_NCCL_TESTS_H
#define AOT_MANIFEST_READ_NCCL_TESTS_H

#include "aot/passes/profile.h"

// A copy without a terminal's escape sequences, such as colours, or NULL if memory runs out. The
// other two take what this returns.
char *without_terminal_codes(Pool *pool, const char *text);
bool is_nccl_tests_output(const char *text);
// Adds the out-of-place times, unsorted. The text may hold several runs.
Status nccl_tests_read(Pool *pool, const char *path, const char *text, Profile *profile);

#endif
