#include "cache/shared/pins.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

#define SUFFIX ".pin"

// An expired pin's file stays this long, so that a collector whose clock runs ahead doesn't remove
// a live one.
enum { EXPIRED_PIN_GRACE = 24 * 3600, HEX_LENGTH = sizeof(DigestHex) - 1 };

// A file named PROGRAM@USER.SET.EXPIRES.pin, where SET is the digest of what it holds. @USER may
// be missing.
typedef struct {
    const char *path;
    Bytes program;
    int64_t user; // -1 if the name has none
    DigestHex set;
    int64_t expires;
} Pin;

static bool parse_name(const char *name, Pin *pin) {
    const char *suffix = strrchr(name, '.');
    if (!suffix || strcmp(suffix, SUFFIX) != 0) return false;
    const char *dot = memrchr(name, '.', (size_t)(suffix - name));
    if (!dot || dot - name <= HEX_LENGTH || !isdigit((unsigned char)dot[1])) return false;
    char *end;
    pin->expires = strtoll(dot + 1, &end, 10);
    memcpy(pin->set.text, dot - HEX_LENGTH, HEX_LENGTH);
    const size_t before_set = (size_t)(dot - name) - HEX_LENGTH - 1;
    const char *at = memchr(name, '@', before_set);
    pin->program = (Bytes){(const uint8_t *)name, at ? (size_t)(at - name) : before_set};
    pin->user = at ? strtoll(at + 1, NULL, 10) : -1;
    return end == suffix && digest_parse(pin->set.text, &(Digest){{0}});
}

// Seconds since the pin expired, which are negative while it holds.
static double time_overdue(const Pin *pin) {
    return pin->expires ? clock_wall() - (double)pin->expires : -1;
}

// A pin whose name has no user belongs to the file's owner.
static Status is_own(const Directory *directory, Pool *pool, const Pin *pin, bool *own) {
    *own = pin->user == geteuid();
    if (pin->user >= 0) return STATUS_OK;
    TimedIo io = {.path = pin->path};
    const Status status = directory_run(directory, pool, "read pin", cluster_describe, &io);
    *own = !status && ((const ClusterFile *)io.output.data)->owner == geteuid();
    return status == STATUS_MISS || (status && failure_errno() == EACCES) ? STATUS_OK : status;
}

static const char *folder_of(const Directory *directory, Pool *pool) {
    return pool_format(pool, "%s/pins", directory->root);
}

// Those of one set, or all if `set` is NULL.
static Status list_pins(const Directory *directory, Pool *pool, const DigestHex *set, Pin **pins,
                        size_t *count) {
    const char *folder = folder_of(directory, pool);
    const ClusterFile *files;
    size_t file_count;
    TRY(directory_files(directory, pool, folder, true, &files, &file_count));
    *pins = NULL;
    *count = 0;
    for (size_t i = 0; i < file_count; i++) {
        Pin pin = {0};
        if (!parse_name(files[i].name, &pin) || (set && strcmp(pin.set.text, set->text) != 0))
            continue;
        NEED(pin.path = path_join(pool, folder, files[i].name));
        APPEND(pool, *pins, *count, pin);
    }
    return STATUS_OK;
}

static int compare_digests(const void *a, const void *b) { return memcmp(a, b, sizeof(Digest)); }

static Status describe(Pool *pool, PinSet set, Bytes *lines, DigestHex *digest) {
    Digest *keys = pool_copy(pool, set.keys, set.key_count * sizeof *keys);
    NEED(keys);
    qsort(keys, set.key_count, sizeof *keys, compare_digests);
    Text text = {.pool = pool};
    for (size_t i = 0; i < set.key_count; i++) text_format(&text, "%s\n", digest_hex(keys[i]).text);
    TRY(text_to_bytes(&text, lines));
    *digest = digest_hex(digest_of(*lines));
    return STATUS_OK;
}

Status pins_add(const Directory *directory, Pool *pool, PinSet set, int64_t *expires) {
    Bytes lines;
    DigestHex digest;
    Pin *pins;
    size_t count;
    TRY(describe(pool, set, &lines, &digest));
    TRY(list_pins(directory, pool, &digest, &pins, &count));
    for (size_t i = 0; i < count; i++) {
        const Pin *pin = &pins[i];
        bool own;
        TRY(is_own(directory, pool, pin, &own));
        if (own && *expires && (pin->expires == 0 || pin->expires > *expires))
            *expires = pin->expires;
    }
    const char *path = pool_format(pool, "%s/pins/%s@%u.%s.%" PRId64 SUFFIX, directory->root,
                                   set.name, geteuid(), digest.text, *expires);
    return directory_run(directory, pool, "pin", cluster_replace,
                         &(TimedIo){.path = path, .input = lines});
}

Status pins_remove(const Directory *directory, Pool *pool, PinSet set, const char **others) {
    Bytes lines;
    DigestHex digest;
    Pin *pins;
    size_t count;
    TRY(describe(pool, set, &lines, &digest));
    TRY(list_pins(directory, pool, &digest, &pins, &count));
    bool any = false;
    *others = NULL;
    for (size_t i = 0; i < count; i++) {
        bool own;
        TRY(is_own(directory, pool, &pins[i], &own));
        if (own)
            TRY(directory_run(directory, pool, "unpin", cluster_remove,
                              &(TimedIo){.path = pins[i].path}));
        else if (time_overdue(&pins[i]) < 0)
            *others = pins[i].path;
        any |= own;
    }
    return any ? STATUS_OK : FAILURE(STATUS_MISS, "%s is not pinned", set.name);
}

static Status read_keys(const Directory *directory, Pool *pool, const Pin *pin, DigestMap *keys) {
    TimedIo io = {.path = pin->path};
    const Status status = directory_run(directory, pool, "read pin", cluster_read_afresh, &io);
    if (status == STATUS_MISS) return STATUS_OK;
    if (status == STATUS_ENVIRONMENT) return status;
    const Bytes lines = io.output;
    if (status || strcmp(digest_hex(digest_of(lines)).text, pin->set.text) != 0)
        return FAILURE(STATUS_CORRUPT,
                       "the pin %s is damaged; remove it, and pin its lock file again", pin->path);
    for (size_t at = 0; at + HEX_LENGTH < lines.size; at += HEX_LENGTH + 1) {
        DigestHex hex = {""};
        Digest key;
        memcpy(hex.text, lines.data + at, HEX_LENGTH);
        if (digest_parse(hex.text, &key)) TRY(digest_map_put(keys, key, 0));
    }
    return STATUS_OK;
}

Status pins_read(const Directory *directory, Pool *pool, Pinned *pinned, Leftovers *leftovers,
                 Skipped *skipped) {
    *pinned = (Pinned){.keys.pool = pool, .programs.pool = pool};
    Pin *pins;
    size_t count;
    Status status = list_pins(directory, pool, NULL, &pins, &count);
    if (status) {
        pinned->everything = true;
        failure_append("; until then, every bundle counts as pinned");
        return skipped_note(skipped, status);
    }
    for (size_t i = 0; i < count; i++) {
        const Pin *pin = &pins[i];
        const double overdue = time_overdue(pin);
        if (leftovers && overdue > EXPIRED_PIN_GRACE)
            APPEND(pool, leftovers->paths, leftovers->count, pin->path);
        status = overdue < 0 ? read_keys(directory, pool, pin, &pinned->keys) : STATUS_OK;
        if (!status) continue;
        failure_append("; until then, every bundle of %.*s counts as pinned",
                       (int)pin->program.size, (const char *)pin->program.data);
        TRY(skipped_note(skipped, status));
        TRY(digest_map_put(&pinned->programs, digest_of(pin->program), 0));
    }
    if (!leftovers) return STATUS_OK;
    return skipped_note(
        skipped, shared_find_leftovers(directory, pool, folder_of(directory, pool), leftovers));
}
