// Lists the bundles that a manifest stands for: one for each target and combination of its values.
#include "aot/manifest/unroll/unroll.h"
#include <string.h>

// A lower bound on the size of the lock file, which lists every value for each bundle.
static double listed_bytes(Pool *pool, const Manifest *manifest, size_t bundle_count) {
    double bytes = 0;
    for (size_t i = 0; i < manifest->field_count; i++) {
        const Choices choices = manifest->choices[i];
        bytes += (double)(strlen("\"\": ,") + strlen(manifest->fields[i].name));
        for (size_t c = 0; c < choices.count; c++)
            bytes += (double)strlen(value_show(pool, choices.values[c])) / (double)choices.count;
    }
    return bytes * (double)bundle_count;
}

Status manifest_combinations(Pool *pool, const Manifest *manifest, Identity **identities,
                             size_t *count) {
    *count = manifest->target_count;
    for (size_t i = 0; i < manifest->field_count && *count <= COMBINATIONS_MAX; i++)
        *count *= manifest->choices[i].count;
    if (*count > COMBINATIONS_MAX)
        return FAILURE(
            STATUS_INVALID,
            "%s: its lists make more than %d bundles; shorten them, or choose with --set",
            manifest->path, COMBINATIONS_MAX);
    if (listed_bytes(pool, manifest, *count) > DOCUMENT_BYTES_MAX)
        return FAILURE(STATUS_INVALID,
                       "%s: the values of its %zu bundles take more than the %d MiB that a lock "
                       "file can have; shorten the lists, or choose with --set",
                       manifest->path, *count, DOCUMENT_BYTES_MAX >> 20);
    NEW(pool, *identities, *count);
    for (size_t n = 0; n < *count; n++) {
        Field *fields = pool_copy(pool, manifest->fields, manifest->field_count * sizeof *fields);
        NEED(fields);
        size_t rest = n;
        for (size_t i = manifest->field_count; i-- > 0; rest /= manifest->choices[i].count)
            fields[i].value = manifest->choices[i].values[rest % manifest->choices[i].count];
        (*identities)[n] = (Identity){.name = manifest->name,
                                      .target = manifest->targets[rest],
                                      .fields = fields,
                                      .field_count = manifest->field_count};
    }
    return STATUS_OK;
}
