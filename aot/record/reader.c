#include "aot/record/reader.h"

#define SYMBOL(function) LIBRARY_SYMBOL(Reader, function)

Status reader_open(const Driver *driver, Reader *reader) {
    static const LibrarySymbol symbols[] = {READER_FUNCTIONS(SYMBOL)};
    void *handle;
    reader->driver = driver;
    TRY(library_open("libcuda.so.1", &handle));
    return library_bind(handle, "the NVIDIA driver", symbols, LENGTH(symbols), reader);
}
