// The cubins that were loaded as libraries. The driver makes a library's module later, inside some
// other call, so only asking each library ties the two together. cuDNN needs this: it compiles one
// kernel name to different code for each shape.
#ifndef AOT_RECORD_LIBRARIES_H
#define AOT_RECORD_LIBRARIES_H

#include "aot/record/reader.h"
#include "base/pool.h"

// `code` is what cuLibraryLoadData accepted. Anything but a cubin is passed over.
void libraries_add(CUlibrary library, const void *code);
// NULL removes them all.
void libraries_remove(CUlibrary library);

// A copy of the cubin of a module that has this kernel, or nothing if no known library made it.
Status libraries_find(Pool *pool, const Reader *reader, CUmodule module, const char *symbol,
                      Bytes *image);

#endif
