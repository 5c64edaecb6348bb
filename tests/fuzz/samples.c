#include "tests/fuzz/samples.h"

#include <string.h>

#include "base/file.h"
#include "cache/lmdb/sealed.h"

bool sample_ends_with(const Sample *sample, const char *suffix) {
    const size_t length = strlen(sample->path);
    return length >= strlen(suffix) && strcmp(sample->path + length - strlen(suffix), suffix) == 0;
}

static Status add_bundle(Pool *pool, Sample sample, Samples *samples) {
    Digest key;
    const char *hex = pool_format(pool, "%.32s", path_name(sample.path));
    NEED(hex);
    if (!digest_parse(hex, &key)) return FAILURE(STATUS_INVALID, "%s is not KEY.mdb", sample.path);
    Entry entry;
    SampleBundle made;
    TRY(sealed_read(pool, sample.bytes, key, &(Trust){0}, &entry));
    TRY(entry_unpack(pool, &entry, &made.parts));
    made.part_count = entry.part_count;
    TRY(bundle_open(pool, key, made.parts, made.part_count, &made.bundle));
    APPEND(pool, samples->bundles, samples->bundle_count, made);
    return STATUS_OK;
}

// Adds a file, or all that is under a directory, in order of name.
static Status samples_add(Pool *pool, const char *path, Samples *samples) {
    if (file_is_directory(path)) {
        const char **names;
        size_t count;
        TRY(directory_list(pool, path, &names, &count));
        for (size_t i = 0; i < count; i++) {
            const char *inside = path_join(pool, path, names[i]);
            NEED(inside);
            TRY(samples_add(pool, inside, samples));
        }
        return STATUS_OK;
    }
    Sample sample = {.path = path};
    TRY(file_read(pool, path, SIZE_MAX, &sample.bytes));
    APPEND(pool, samples->files, samples->file_count, sample);
    return sample_ends_with(&sample, ".mdb") ? add_bundle(pool, sample, samples) : STATUS_OK;
}

Status samples_read(Pool *pool, Samples *samples) {
    static const char *const paths[] = {"examples/regression", "tests/programs",
                                        "tests/fuzz/bundles", "tests/fuzz/samples",
                                        "tests/promises/golden/stops/shared"};
    *samples = (Samples){0};
    for (size_t i = 0; i < LENGTH(paths); i++) TRY(samples_add(pool, paths[i], samples));
    return STATUS_OK;
}
