// The machine code of every module that the driver has loaded since watching began.
#ifndef AOT_RECORD_WATCH_H
#define AOT_RECORD_WATCH_H

#include "aot/record/reader.h"
#include "base/pool.h"

// Fails, saying what to do, unless modules are being watched.
Status watch_require(void);

// Copies the cubin of a live module, of which `symbol` is a kernel.
Status watch_find(Pool *pool, const Reader *reader, CUcontext context, CUmodule module,
                  const char *symbol, Bytes *image);

#endif
