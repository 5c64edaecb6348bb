// A source file and every header that it can reach, read once and held in memory.
//
// NVRTC can't list the files that it reads, so it is given these and no directory to search: the
// bytes that it compiles are the bytes that were hashed. It matches headers by the name as written,
// which would confuse two util.h in different directories, so each file gets one name of its own,
// with no absolute path in it, and each #include is rewritten to that name.
// file_guard.h refuses any file that NVRTC would still open by itself.
#ifndef AOT_COMPILE_SOURCES_H
#define AOT_COMPILE_SOURCES_H

#include "aot/compile/scan.h"
#include "aot/compile/source_kind.h"
#include "aot/compile/toolkit.h"
#include "base/digest_map.h"

// The first is the source file itself.
typedef struct {
    const char **names, **texts;
    size_t count;
    Digest digest;
    const char **kernels; // the names of the __global__ functions in the user's files
    size_t kernel_count;
    // Any kind but CUDA has only a name, a digest and these.
    SourceKind kind;
    Bytes bytes;
    const char *tool; // the program that compiles it, if it needs one
} Sources;

// Remembers the files that it has read. Start one with `{.pool = pool, .toolkit = toolkit}`.
typedef struct {
    Pool *pool;
    const Toolkit *toolkit;
    double time_limit; // for importing a Triton file, in seconds, or 0 for none
    DigestMap by_path, by_request;
    const struct SourceFile **files;
    size_t file_count;
    const Sources **sets;
    size_t set_count;
    const char *ptxas_identity;
} SourceReader;

// Headers are looked for beside the file that names them (with quotes), then in `include`, then in
// host_headers.h and the toolkit. One that isn't found is left for the compiler to miss, if it is
// really used.
Status sources_read(SourceReader *reader, const char *path, const char *const *include,
                    size_t include_count, const Sources **sources);
// A source that is in no directory, and so can include only the toolkit's headers.
Status sources_from_text(SourceReader *reader, const char *name, const char *text,
                         const Sources **sources);

#endif
