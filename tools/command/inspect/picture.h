// Draws a bundle's graphs, folded (fold.h).
#ifndef TOOLS_COMMAND_INSPECT_PICTURE_H
#define TOOLS_COMMAND_INSPECT_PICTURE_H

#include "bundle/bundle.h"

// In Graphviz's language.
Status picture_dot(Pool *pool, const Bundle *bundle, Bytes *dot);
// Has Graphviz lay that out.
Status picture_svg(Pool *pool, Bytes dot, Bytes *svg);

#endif
