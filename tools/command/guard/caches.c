#include "tools/command/guard/caches.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

// A cache is at a path from a variable's value. If it may share that directory, `names` is a
// pattern for its own files there.
typedef struct {
    const char *variable, *below;
    CacheKind kind;
    const char *names;
} KnownCache;

#define HEX "[0-9a-f]"
#define DIGITS_OF_A_KEY HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX HEX

static const KnownCache KNOWN[] = {
    {"MEGAAOT_CACHE", "", CACHE_OF_BUILDS, "@(data.mdb*|gate|uses|copying.?|leases?(/*))"},
    {"MEGAAOT_SHARED", "", CACHE_OF_BUILDS, "v+([0-9])/*" DIGITS_OF_A_KEY "*"},
    {"MEGAAOT_EVENTS", "", CACHE_OF_BUILDS, ""},
    {"MEGAAOT_EVENT_FILES", "", CACHE_OF_BUILDS, DIGITS_OF_A_KEY "*"},
    {"MEGAAOT_PLAYED_RANK", "", CACHE_OF_BUILDS, NULL},
    {"CUDA_CACHE_PATH", "", CACHE_OF_BUILDS, NULL},
    {"HOME", "/.nv", CACHE_OF_BUILDS, NULL},
    {"TORCHINDUCTOR_CACHE_DIR", "", CACHE_OF_BUILDS, NULL},
    {"TRITON_CACHE_DIR", "", CACHE_OF_BUILDS, NULL},
    {"TRITON_HOME", "/.triton", CACHE_OF_BUILDS, NULL},
    {"HOME", "/.triton", CACHE_OF_BUILDS, NULL},
    {"TORCH_EXTENSIONS_DIR", "", CACHE_OF_BUILDS, NULL},
    {"XDG_CACHE_HOME", "/torch_extensions", CACHE_OF_BUILDS, NULL},
    {"HOME", "/.cache/torch_extensions", CACHE_OF_BUILDS, NULL},
    {"PYTORCH_KERNEL_CACHE_PATH", "", CACHE_OF_BUILDS, NULL},
    {"XDG_CACHE_HOME", "/torch/kernels", CACHE_OF_BUILDS, NULL},
    {"HOME", "/.cache/torch/kernels", CACHE_OF_BUILDS, NULL},
    {"HF_HOME", "/xet", CACHE_OF_BUILDS, NULL},
    {"XDG_CACHE_HOME", "/huggingface/xet", CACHE_OF_BUILDS, NULL},
    {"HOME", "/.cache/huggingface/xet", CACHE_OF_BUILDS, NULL},
    {"HF_HUB_CACHE", "", CACHE_OF_DOWNLOADS, NULL},
    {"HF_HOME", "/hub", CACHE_OF_DOWNLOADS, NULL},
    {"XDG_CACHE_HOME", "/huggingface", CACHE_OF_DOWNLOADS, NULL},
    {"HOME", "/.cache/huggingface", CACHE_OF_DOWNLOADS, NULL},
};
// These may be anywhere: Python's bytecode, locks, and the shared memory of CUDA and OpenMP.
#define ANYWHERE "@(*.pyc?(.+([0-9]))|*.lock|/dev/shm/@(cuda|__KMP_)*)"

struct CachePlace {
    const KnownCache *known;
    const char *root;
};

// A variable may name a directory that holds much else, such as the job's own.
static bool is_broad(const Path *root) {
    const char *const others[] = {".", getenv("HOME"), getenv("TMPDIR"), "/tmp"};
    Path other;
    for (size_t i = 0; i < LENGTH(others); i++)
        if (others[i] && realpath(others[i], other.text) && path_is_within(other.text, root->text))
            return true;
    return false;
}

static Status add(Caches *caches, pid_t thread, const KnownCache *known, const char *value,
                  size_t length) {
    Path named, root;
    if (!length || !path_format(&named, "%.*s%s", (int)length, value, known->below) ||
        !path_resolve(thread, AT_FDCWD, named.text, true, &root))
        return STATUS_OK;
    for (size_t i = 0; i < caches->count; i++)
        if (caches->places[i].known == known && strcmp(caches->places[i].root, root.text) == 0)
            return STATUS_OK;
    if (!known->names && is_broad(&root)) return STATUS_OK;
    const struct CachePlace place = {known, pool_string(caches->pool, root.text)};
    NEED(place.root);
    APPEND(caches->pool, caches->places, caches->count, place);
    return STATUS_OK;
}

Status caches_note_variable(Caches *caches, pid_t thread, const char *variable) {
    for (const KnownCache *known = KNOWN; known < KNOWN + LENGTH(KNOWN); known++) {
        const size_t name = strlen(known->variable);
        if (strncmp(variable, known->variable, name) != 0 || variable[name] != '=') continue;
        const char *separators = strcmp(known->variable, "MEGAAOT_SHARED") == 0 ? ":" : "";
        for (const char *rest = variable + name; *rest;) {
            const size_t length = strcspn(++rest, separators);
            TRY(add(caches, thread, known, rest, length));
            rest += length;
        }
    }
    return STATUS_OK;
}

Status caches_note_environment(Caches *caches, pid_t thread) {
    LOCAL_POOL(pool);
    Path path;
    Bytes all;
    // It may have ended already.
    if (!path_format(&path, "/proc/%d/environ", thread) ||
        file_read(&pool, path.text, SIZE_MAX, &all))
        return STATUS_OK;
    const char *start = (const char *)all.data;
    for (const char *one = start; one < start + all.size; one += strlen(one) + 1)
        TRY(caches_note_variable(caches, thread, one));
    return STATUS_OK;
}

static bool matches(const char *pattern, const char *text) {
    return fnmatch(pattern, text, FNM_EXTMATCH) == 0;
}

// Returns the rest of a path that lies within the root, or else NULL. The settings for events may
// have %r and %p for numbers, and %% for a percent sign.
static const char *rest_within(const char *path, const char *root) {
    if (path_is_within(path, root)) return path + strlen(root);
    for (; *root; root++) {
        const bool is_number = root[0] == '%' && (root[1] == 'r' || root[1] == 'p');
        const size_t length = is_number ? strspn(path, "0123456789") : *path == *root;
        if (!length) return NULL;
        path += length;
        root += is_number || strncmp(root, "%%", 2) == 0;
    }
    return *path == '/' || !*path ? path : NULL;
}

CacheKind caches_kind_at(const Caches *caches, const Path *path) {
    CacheKind kind = matches(ANYWHERE, path->text) ? CACHE_OF_BUILDS : CACHE_NONE;
    for (const struct CachePlace *one = caches->places; one < caches->places + caches->count;
         one++) {
        const char *rest = rest_within(path->text, one->root);
        if (!rest || one->known->kind <= kind) continue;
        if (!one->known->names || matches(one->known->names, rest + (rest[0] == '/')))
            kind = one->known->kind;
    }
    return kind;
}

bool caches_lie_within(const Caches *caches, const Path *directory) {
    for (size_t i = 0; i < caches->count; i++)
        if (path_is_within(caches->places[i].root, directory->text)) return true;
    return false;
}
