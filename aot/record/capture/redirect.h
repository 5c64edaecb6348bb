// Points a captured graph at another copy of one 8-byte word.
#pragma once

#include "bundle/plan.h"

// Changes each kernel's argument that is `from`, and each copy of up to 8 bytes from there. The
// graph's addresses must still be live ones.
//
// This is safe where relocating memory isn't, since it looks for one exact address. Stale bytes
// that equal it are never used, and verification catches a pointer that is kept anywhere else.
void graph_redirect(Graph *graph, uint64_t from, uint64_t to);
