// The other text that megaaot reads: lock files, keys, profiles and CUDA sources.
#include <math.h>
#include <string.h>

#include "aot/compile/scan.h"
#include "aot/manifest/read/profile.h"
#include "base/file.h"
#include "base/unicode.h"
#include "loader/lock.h"
#include "tests/fuzz/target.h"

#define REFUSED_KEY "this key is not the one"

// A key is the checksum of its bundle's values. This puts right the first that the lock reader
// refused, and returns false if there is none.
static bool mend_key(Pool *pool, const Lock *lock, Bytes text) {
    Key key;
    if (!strstr(failure_message(), REFUSED_KEY)) return false;
    const LockedBundle *bundle = &lock->bundles[lock->bundle_count];
    MUST(key_make(pool, &bundle->identity, &key) == STATUS_OK);
    char *at = memmem(text.data, text.size, digest_hex(bundle->key).text, 2 * sizeof(Digest));
    if (at) memcpy(at, digest_hex(key.digest).text, 2 * sizeof(Digest));
    return at;
}

// What was read survives being written and read again.
static Status rewrite(Pool *pool, Lock lock, const char *path) {
    Lock again;
    lock.path = path;
    MUST(lock_write(&lock) == STATUS_OK);
    MUST(lock_read(pool, path, &again) == STATUS_OK);
    MUST(again.bundle_count == lock.bundle_count);
    for (size_t i = 0; i < lock.bundle_count; i++) MUST(lock_find(&again, lock.bundles[i].key));
    return STATUS_OK;
}

static Status read_lock(const Input *input) {
    Pool *pool = input->pool;
    const char **paths, *copy = pool_format(pool, "%s.lock", input->path);
    size_t count;
    Lock lock;
    NEED(copy);
    TRY(lock_programs(pool, input->path, &paths, &count));
    const char *choice = paths[count - 1] + strlen(input->path);
    Status status = lock_read(pool, paths[count - 1], &lock);
    for (int i = 0; i < 4 && status && mend_key(pool, &lock, input->bytes); i++) {
        const char *path = pool_format(pool, "%s%s", copy, choice);
        NEED(path);
        TRY(file_replace(copy, input->bytes));
        status = lock_read(pool, path, &lock);
    }
    TRY(status);
    const Field *field;
    refused_as(STATUS_INVALID, lock_field(&lock, "batch", &field));
    return rewrite(pool, lock, copy);
}

static Status run_lock(const Input *input) { return refused_as(STATUS_INVALID, read_lock(input)); }

static Status seed_lock(const Samples *samples, Corpus *corpus) {
    for (size_t i = 0; i < samples->file_count; i++) {
        const Sample *sample = &samples->files[i];
        if (!sample_ends_with(sample, ".lock")) continue;
        TRY(corpus_add(corpus, sample->bytes));
        const char *list = pool_format(
            corpus->pool,
            "format: 1\nprograms:\n- {name: other, revision: \"%032d\", bundles: []}\n- %s", 0,
            (const char *)sample->bytes.data);
        NEED(list);
        TRY(corpus_add(corpus, bytes_of_string(list)));
    }
    return STATUS_OK;
}

const FuzzTarget fuzz_lock = {"lock", true, seed_lock, run_lock};

static Status run_key(const Input *input) {
    const char *text;
    Identity identity;
    Key key;
    TRY(input_text(input, &text));
    TRY(refused_as(STATUS_CORRUPT, key_parse(input->pool, text, &identity)));
    MUST(key_make(input->pool, &identity, &key) == STATUS_OK && strcmp(key.text, text) == 0);
    for (size_t i = 0; i < identity.field_count; i++)
        MUST(!field_find(identity.fields, i, identity.fields[i].name));
    return STATUS_OK;
}

static Status seed_key(const Samples *samples, Corpus *corpus) {
    for (size_t i = 0; i < samples->bundle_count; i++)
        TRY(corpus_add(corpus, bytes_of_string(samples->bundles[i].bundle.key.text)));
    return STATUS_OK;
}

const FuzzTarget fuzz_key = {"key", true, seed_key, run_key};

static Status run_profile(const Input *input) {
    Profile profile = {0};
    Text text = {.pool = input->pool};
    double time;
    TRY(refused_as(STATUS_INVALID, profile_read(input->pool, input->path, &profile)));
    profile_describe(&text, &profile);
    for (size_t i = 0; i < profile.kernel_count; i++)
        MUST(profile_kernel(&profile, profile.kernels[i].name, profile.kernels[i].grid, &time) &&
             isfinite(time) && time >= 0);
    for (size_t i = 0; i < profile.collective_count; i++) {
        CollectiveTiming wanted = profile.collectives[i];
        wanted.bytes = wanted.bytes / 2 * 3;
        MUST(profile_collective(&profile, wanted, &time) && isfinite(time) && time >= 0);
    }
    return STATUS_OK;
}

static Status seed_profile(const Samples *samples, Corpus *corpus) {
    return corpus_add_samples(corpus, samples, ".profile");
}

const FuzzTarget fuzz_profile = {"profile", true, seed_profile, run_profile};

static Status run_scanner(const Input *input) {
    const char *text;
    Mention *mentions;
    size_t count, rewritten = 0;
    TRY(refused_as(STATUS_INVALID, unicode_normalise(input->pool, input->bytes, &text)));
    MUST(scan_source(input->pool, text, &mentions, &count) == STATUS_OK);
    // The source is rewritten at these, from one to the next.
    for (const Mention *mention = mentions; mention < mentions + count; mention++) {
        MUST(mention->start <= mention->end && mention->end <= strlen(text));
        if (mention->kind != MENTION_HEADER && mention->kind != MENTION_COMPUTED &&
            mention->kind != MENTION_PROBE)
            continue;
        MUST(mention->start >= rewritten);
        rewritten = mention->end;
    }
    return STATUS_OK;
}

static Status seed_scanner(const Samples *samples, Corpus *corpus) {
    static const char *const seeds[] = {
        "#define DIR a/b\n#define H(x) <DIR/x.h>\n#include H(c)\n%:include \"d.h\"\n#inc\\\nlude "
        "<e>\n"
        "#if __has_include(<f>) || __has_include(H(g))\n#include_next <h> // i\\\nj\n#endif\n"
        "auto s = R\"x(#include <k>)x\"; int n = 1'000; /* l */ char c = '\\'';\n"
        "__global__ void __launch_bounds__(32) m (int);\n"};
    TRY(corpus_add_strings(corpus, seeds, LENGTH(seeds)));
    return corpus_add_samples(corpus, samples, ".cu");
}

const FuzzTarget fuzz_scanner = {"scanner", true, seed_scanner, run_scanner};
