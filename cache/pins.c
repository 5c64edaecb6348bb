#include "cache/pins.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"

#define SUFFIX ".pin"

// An expired pin's file stays this long, so that a collector whose clock runs ahead, or one that
// races with a renewal, doesn't remove a live one.
enum { EXPIRED_PIN_GRACE = 24 * 3600 };

static int compare_digests(const void *a, const void *b) { return memcmp(a, b, sizeof(Digest)); }

static Status describe(const Directory *directory, Pool *pool, PinSet set, const char **path,
                       const char **lines) {
    Digest *keys = pool_copy(pool, set.keys, set.key_count * sizeof *keys);
    NEED(keys);
    qsort(keys, set.key_count, sizeof *keys, compare_digests);
    Text text = {.pool = pool};
    for (size_t i = 0; i < set.key_count; i++)
        text_format(&text, "key %s\n", digest_hex(keys[i]).text);
    TRY(text_to_string(&text, lines));
    NEED(*path = pool_format(pool, "%s/pins/%s.%s" SUFFIX, directory->root, set.name,
                             digest_hex(digest_of(bytes_of_string(*lines))).text));
    return STATUS_OK;
}

static Status read_pin(const Directory *directory, Pool *pool, const char *path, DigestMap *keys,
                       int64_t *expires) {
    Errand errand = {.path = path};
    TRY(directory_run(directory, pool, "read pin", cluster_read_afresh, &errand));
    char *rest = pool_copy(pool, errand.output.data, errand.output.size);
    NEED(rest);
    const char *line = strsep(&rest, "\n");
    Value time = value_bool(false);
    bool sound = strncmp(line, "expires ", 8) == 0 && value_parse(line + 8, &time) == STATUS_OK &&
                 time.type == VALUE_INT && time.integer >= 0;
    *expires = time.integer;
    while (sound && rest && *rest) {
        line = strsep(&rest, "\n");
        Digest key;
        sound = strncmp(line, "key ", 4) == 0 && digest_parse(line + 4, &key);
        if (sound && keys && (*expires == 0 || (double)*expires > clock_wall()))
            TRY(digest_map_put(keys, key, 0));
    }
    return sound ? STATUS_OK
                 : FAILURE(STATUS_CORRUPT,
                           "the pin %s is damaged; pin its lock file again, or remove it", path);
}

Status pins_add(const Directory *directory, Pool *pool, PinSet set, int64_t *expires) {
    const char *path, *lines;
    TRY(describe(directory, pool, set, &path, &lines));
    int64_t held;
    const Status status = read_pin(directory, pool, path, NULL, &held);
    if (status == STATUS_ENVIRONMENT) return status;
    if (!status && *expires && (held == 0 || held > *expires)) *expires = held;
    const char *text = pool_format(pool, "expires %" PRId64 "\n%s", *expires, lines);
    NEED(text);
    return directory_run(directory, pool, "pin", cluster_replace,
                         &(Errand){.path = path, .input = bytes_of_string(text)});
}

Status pins_remove(const Directory *directory, Pool *pool, PinSet set) {
    const char *path, *lines;
    TRY(describe(directory, pool, set, &path, &lines));
    TRY(directory_run(directory, pool, "read pin", cluster_read, &(Errand){.path = path}));
    return directory_run(directory, pool, "unpin", cluster_remove, &(Errand){.path = path});
}

Status pins_read(const Directory *directory, Pool *pool, DigestMap *keys, Litter *litter) {
    *keys = (DigestMap){.pool = pool};
    const char *folder = pool_format(pool, "%s/pins", directory->root);
    const ClusterFile *files;
    size_t count;
    TRY(directory_files(directory, pool, folder, true, &files, &count));
    for (size_t i = 0; i < count; i++) {
        const char *suffix = strrchr(files[i].name, '.');
        if (!suffix || strcmp(suffix, SUFFIX) != 0) continue;
        const char *path = path_join(pool, folder, files[i].name);
        int64_t expires;
        const Status status = read_pin(directory, pool, path, keys, &expires);
        if (status == STATUS_MISS) continue;
        TRY(status);
        if (litter && expires && clock_wall() > (double)expires + EXPIRED_PIN_GRACE)
            APPEND(pool, litter->paths, litter->count, path);
    }
    return litter ? shared_find_litter(directory, pool, folder, litter) : STATUS_OK;
}
