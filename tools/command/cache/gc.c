// `megaaot cache gc`: removes old bundles and leftovers from each tier.
#include <math.h>

#include "tools/command/cache/each_tier.h"
#include "tools/command/cli/output.h"

static Status collect_tier(const Tier *tier) {
    const bool dry_run = option_value(tier->call, "dry-run");
    const Limits limits = *(const Limits *)tier->context;
    const char *verb = dry_run ? "would remove" : "removed";
    Collection collection;
    TRY(collect_plan(tier->cache, tier->pool, tier->root, limits, tier->skipped, &collection));
    if (!dry_run) TRY(collect_remove(tier->cache, tier->pool, false, &collection));
    size_t removed = 0, kept = 0;
    json_value(tier->json, "dry_run", value_bool(dry_run));
    json_begin_array(tier->json, "removed");
    for (size_t i = 0; i < collection.listing.count; i++) {
        const ListedEntry *item = &collection.listing.items[i];
        kept += item->name && !item->to_remove;
        if (!item->name || !item->to_remove) continue;
        removed++;
        json_begin_object(tier->json, NULL);
        json_string(tier->json, "name", item->name);
        json_string(tier->json, "key", digest_hex(item->key).text);
        json_count(tier->json, "stored_bytes", item->stored_bytes);
        json_end_object(tier->json);
        text_format(tier->text, "  %s %s  %s  %s\n", verb, digest_hex(item->key).text,
                    show_time(item->time).text, item->name);
    }
    json_end_array(tier->json);
    json_count(tier->json, "leftovers", collection.leftovers.count);
    json_count(tier->json, "kept", kept);
    json_count(tier->json, "kept_bytes", collection.kept_bytes);
    text_format(tier->text, "  %s %zu bundle%s and %zu leftover file%s; %zu kept, %s%s\n", verb,
                removed, plural(removed), collection.leftovers.count,
                plural(collection.leftovers.count), kept, show_size(collection.kept_bytes).text,
                collection.kept_bytes > limits.max_size && !tier->skipped->count
                    ? " (pins hold it above the limit)"
                    : "");
    return STATUS_OK;
}

static Status run(Invocation *call) {
    Limits limits = {UINT64_MAX, INFINITY};
    if (option_value(call, "max-size"))
        TRY(about_option("max-size", parse_size(option_value(call, "max-size"), &limits.max_size)));
    TRY(option_seconds(call, "max-age", &limits.max_age));
    // Someone who tidies their own cache, with MEGAAOT_SHARED set, must not empty the cluster's.
    const bool names_shared = option_value(call, "shared");
    if (!names_shared && !option_value(call, "tier") &&
        settings_get(&call->settings, SETTING_SHARED))
        print_warning(
            "MEGAAOT_SHARED is left alone; collect it with --shared DIR or --tier shared");
    return for_each_tier(call, names_shared ? "all" : "local", collect_tier, &limits);
}

const Command gc_command = {
    .name = "cache gc",
    .operands = "",
    .summary = "Remove old bundles that aren't pinned, and what dead writers left",
    .details = "The local cache goes by last use, and a shared one by the last build, push or pin.",
    .example = "megaaot cache gc --max-age 30d --dry-run",
    .options =
        (const Option[]){
            {"max-size", "SIZE",
             .help = "remove the oldest until each cache is this small, as in 20G"},
            {"max-age", "TIME", .help = "remove what is older than this, as in 30d"},
            {"dry-run", .help = "only say what would be removed"},
            TIER_OPTION("local, and what --shared names"),
            {0},
        },
    .run = run,
};
