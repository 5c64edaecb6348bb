// `megaaot build`: compiles a manifest into bundles, stores them, and writes the lock file.
#include "aot/build.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "aot/manifest/read/read.h"
#include "aot/manifest/read/values.h"
#include "tools/command/cli/command.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/selection.h"

static void on_progress(size_t done, size_t total, const char *doing) {
    char count[64];
    snprintf(count, sizeof count, "compiled %zu of %zu", done, total);
    progress_show((double)done / (double)total, count, doing);
}

static Status read_shard(const Invocation *call, BuildOptions *options) {
    const char *text = option_value(call, "shard");
    options->shard_count = 1;
    if (!text) return STATUS_OK;
    char *rest = pool_string(call->pool, text);
    NEED(rest);
    Value index, count;
    const char *first = strsep(&rest, "/");
    if (!rest || value_parse(first, &index) || value_parse(rest, &count) ||
        index.type != VALUE_INT || count.type != VALUE_INT || count.integer < 1 ||
        count.integer > INT32_MAX || index.integer < 0 || index.integer > count.integer)
        return FAILURE(STATUS_INVALID,
                       "--shard takes I/N, with I from 0 to N-1 or from 1 to N, not '%s'", text);
    // N is another name for 0, so job arrays can count from either.
    options->shard = (size_t)(index.integer % count.integer);
    options->shard_count = (size_t)count.integer;
    return STATUS_OK;
}

static Status read_options(const Invocation *call, BuildOptions *options) {
    cpu_set_t processors;
    int64_t jobs = 1, retries = 2;
    if (sched_getaffinity(0, sizeof processors, &processors) == 0) jobs = CPU_COUNT(&processors);
    double time_limit = 600;
    TRY(option_integer(call, "jobs", 1, 1024, &jobs));
    TRY(option_integer(call, "retries", 0, 100, &retries));
    TRY(option_seconds(call, "time-limit", &time_limit));
    if (time_limit == 0) return FAILURE(STATUS_INVALID, "--time-limit must be more than zero");
    if (option_value(call, "lock") && call->operand_count > 1)
        return FAILURE(STATUS_INVALID,
                       "--lock names one manifest's lock file; build the manifests one at a time");
    *options = (BuildOptions){
        .limits = {(int)jobs, (int)retries, time_limit},
        .reporter = {.progress = on_progress, .message = print_message},
        .check = option_value(call, "check"),
    };
    return read_shard(call, options);
}

// Applies one --set. The value goes to every manifest that has it, and at least one must.
static Status apply_set(const Invocation *call, size_t index, Manifest *manifests) {
    const char *assignment = option_at(call, "set", index), *name, *list;
    TRY(assignment_split(call->pool, assignment, &name, &list));
    for (size_t i = 0; i < index; i++)
        if (strncmp(option_at(call, "set", i), assignment, strlen(name) + 1) == 0)
            return FAILURE(STATUS_INVALID, "'%s' is set twice; give a list, as in %s=1,2", name,
                           name);
    bool is_known = false;
    for (size_t i = 0; i < call->operand_count; i++) {
        if (!field_find(manifests[i].fields, manifests[i].field_count, name)) continue;
        TRY(manifest_set(call->pool, &manifests[i], name, list));
        is_known = true;
    }
    return is_known ? STATUS_OK : manifest_set(call->pool, &manifests[0], name, list);
}

static Status read_manifests(const Invocation *call, Manifest *manifests) {
    const char *arch = option_value(call, "arch");
    for (size_t i = 0; i < call->operand_count; i++) {
        TRY(manifest_read(call->pool, call->operands[i], &manifests[i]));
        if (arch) TRY(about_option("arch", manifest_set_targets(call->pool, &manifests[i], arch)));
        for (size_t other = 0; other < i; other++)
            if (strcmp(manifests[other].name, manifests[i].name) == 0)
                return FAILURE(STATUS_INVALID,
                               "%s and %s are both named '%s', and would write one lock file; "
                               "rename one, or build each with its own --lock",
                               manifests[other].path, manifests[i].path, manifests[i].name);
    }
    for (size_t i = 0; option_at(call, "set", i); i++)
        TRY(about_option("set", apply_set(call, i, manifests)));
    return STATUS_OK;
}

static Status report(const Invocation *call, const Manifest *manifest, const BuildOptions *options,
                     const BuildResult *result) {
    Json json = result_begin(call);
    json_string(&json, "name", manifest->name);
    json_string(&json, "revision", digest_hex(result->revision).text);
    json_string(&json, "lock", options->lock_path);
    json_count(&json, "compiled", result->compiled);
    json_begin_array(&json, "bundles");
    if (!call->json) printf("%s, revision %s\n", manifest->name, digest_hex(result->revision).text);
    for (size_t i = 0; i < result->bundle_count; i++) {
        const BuiltBundle *bundle = &result->bundles[i];
        const char *outcome = bundle->was_cached ? "cached" : "built";
        json_begin_object(&json, NULL);
        identity_write_json(&json, bundle->key.digest, bundle->identity);
        json_string(&json, "status", outcome);
        json_string(&json, "digest", digest_hex(bundle->content).text);
        json_count(&json, "bytes", bundle->bytes);
        json_count(&json, "stored_bytes", bundle->stored_bytes);
        json_end_object(&json);
        if (!call->json)
            printf("  %-7s%s\n", outcome,
                   identity_show(call->pool, bundle->key.digest, bundle->identity,
                                 bundle->stored_bytes));
    }
    json_end_array(&json);
    if (call->json) return result_print(call, &json);
    if (result->bundle_count == 0) puts("  all its bundles fall to other shards");
    printf("%zu bundle%s, %zu compile%s%s; the lock file is %s\n", result->bundle_count,
           plural(result->bundle_count), result->compiled, plural(result->compiled),
           options->check ? ", all reproduced" : "", options->lock_path);
    return STATUS_OK;
}

static Status run(Invocation *call) {
    BuildOptions options;
    Manifest *manifests;
    Toolkit toolkit;
    Cache *cache;
    NEW(call->pool, manifests, call->operand_count);
    TRY(read_options(call, &options));
    TRY(read_manifests(call, manifests));
    TRY(open_cache(call, &cache));
    TRY(option_sign(call, cache));
    TRY(toolkit_open(call->pool, &call->settings, &toolkit));
    if (cache->trust.count && !cache->signer)
        print_warning(
            "MEGAAOT_TRUSTED_KEYS is set, so what is built without --sign will be refused here");
    for (size_t i = 0; i < call->operand_count; i++) {
        const Manifest *manifest = &manifests[i];
        BuildResult result;
        options.lock_path = option_value(call, "lock");
        if (!options.lock_path)
            NEED(options.lock_path = pool_format(call->pool, "%s.lock", manifest->name));
        TRY(build_manifest(call->pool, cache, &toolkit, manifest, &options, &result));
        progress_clear();
        TRY(report(call, manifest, &options, &result));
    }
    return STATUS_OK;
}

const Command build_command = {
    .name = "build",
    .operands = "MANIFEST...",
    .summary = "Compile manifests into bundles, and write their lock files",
    .details = "It needs no GPU, and compiles only what no cache holds. Bundles go to the local "
               "cache,\nand to the first shared one.",
    .example = "megaaot build model.yaml --arch sm_80,sm_90 --set batch=64,128",
    .options =
        (const Option[]){
            {"arch", "A,B", .help = "the targets, in place of the manifest's"},
            {"set", "NAME=V,W",
             .help = "a dim's or config value's values, in place of the manifest's",
             .repeats = true},
            {"lock", "FILE", .help = "where to write the lock file (NAME.lock)"},
            {"jobs", "N", .help = "compiles at once (one for each processor)", .letter = 'j'},
            {"retries", "N",
             .help = "further attempts after a compiler crashes or runs out of time (2)"},
            {"time-limit", "TIME", .help = "for one attempt at one compile (10m)"},
            {"shard", "I/N", .help = "build only the Ith of N parts; I counts from 0 or from 1"},
            {"check", .help = "also compile afresh, and fail unless the bytes are the same"},
            {"sign", "KEY", .help = "sign with this secret key file, from `megaaot keygen`"},
            {0},
        },
    .run = run,
};
