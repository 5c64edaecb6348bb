#include "tools/command/key_log.h"

#include <string.h>

#include "base/digest_map.h"
#include "base/file.h"

Status key_log_read(Pool *pool, const char *path, size_t *offset, Digest **keys, size_t *count) {
    DigestMap seen = {.pool = pool};
    Bytes log;
    *keys = NULL;
    *count = 0;
    TRY(file_read(pool, path, SIZE_MAX, &log));
    for (char *rest = log.size > *offset ? (char *)log.data + *offset : NULL; rest;) {
        Digest key;
        if (!digest_parse(strsep(&rest, "\n"), &key) || digest_map_find(&seen, key)) continue;
        TRY(digest_map_put(&seen, key, 0));
        APPEND(pool, *keys, *count, key);
    }
    *offset = log.size;
    return STATUS_OK;
}
