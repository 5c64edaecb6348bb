// Writes a manifest as the canonical text that goes into its revision. Changing this text changes
// every key.
#ifndef AOT_MANIFEST_MODEL_DESCRIBE_H
#define AOT_MANIFEST_MODEL_DESCRIBE_H

#include "aot/manifest/model/manifest.h"

// The text leaves out the values, the targets and every path.
void manifest_describe(Text *text, const Manifest *manifest);

#endif
