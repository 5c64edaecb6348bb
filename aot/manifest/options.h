// A manifest's `schedule`: the scheduler's options, and its profiles.
#ifndef AOT_MANIFEST_OPTIONS_H
#define AOT_MANIFEST_OPTIONS_H

#include "aot/manifest/manifest.h"

// The rest of the manifest has been read. `mapping` may be NULL.
Status options_read(Pool *pool, const Item *mapping, Manifest *manifest);
// Every option, given or not, so that a new default makes a new revision.
void options_describe(Text *text, const Manifest *manifest);
Status options_evaluate(const Manifest *manifest, const Field *fields, ScheduleOptions *options);

#endif
