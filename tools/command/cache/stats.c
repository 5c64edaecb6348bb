// `megaaot cache stats`: prints each tier's size, and the local tier's counters.
#include <inttypes.h>

#include "tools/command/cache/each_tier.h"
#include "tools/command/cli/output.h"

static void show(const Tier *tier, const char *name, uint64_t count, bool is_size) {
    json_count(tier->json, name, count);
    if (is_size)
        text_format(tier->text, "  %-16s%s\n", name, show_size(count).text);
    else
        text_format(tier->text, "  %-16s%" PRIu64 "\n", name, count);
}

static Status show_local(const Tier *tier, const Listing *listing) {
    DigestMap seen = {.pool = tier->pool};
    uint64_t compiled = 0, modules = 0, stored = 0, totals[OUTCOME_COUNT];
    for (size_t i = 0; i < listing->count; i++) {
        const Entry *entry = listing->items[i].entry;
        if (!entry) continue;
        compiled += !entry->identity.name;
        stored += entry->record.size;
        for (size_t p = 0; p < entry->part_count; p++) {
            if (digest_map_find(&seen, entry->parts[p].address)) continue;
            TRY(digest_map_put(&seen, entry->parts[p].address, 0));
            modules += p > 0;
            stored += entry->parts[p].stored_size;
        }
    }
    const Database database = cache_local(tier->cache);
    TRY(local_counters(&database, tier->pool, totals));
    show(tier, "compiled", compiled, false);
    show(tier, "modules", modules, false);
    show(tier, "stored_bytes", stored, true);
    show(tier, "file_bytes", database_size(&database), true);
    show(tier, "limit_bytes", tier->cache->local_limit, true);
    for (int i = 0; i < OUTCOME_COUNT; i++) show(tier, outcome_names[i], totals[i], false);
    return STATUS_OK;
}

static Status show_tier(const Tier *tier) {
    Collection collection;
    TRY(tier_list(tier, &collection));
    uint64_t bundles = 0, pinned = 0;
    for (size_t i = 0; i < collection.listing.count; i++) {
        bundles += collection.listing.items[i].name != NULL;
        pinned += collection.listing.items[i].pinned;
    }
    show(tier, "bundles", bundles, false);
    show(tier, "pinned", pinned, false);
    if (!tier->root) return show_local(tier, &collection.listing);
    show(tier, "stored_bytes", collection.kept_bytes, true);
    return STATUS_OK;
}

static Status run(Invocation *call) { return for_each_tier(call, "all", show_tier, NULL); }

const Command stats_command = {
    .name = "cache stats",
    .operands = "",
    .summary = "Show the caches' sizes, and this machine's hits and misses",
    .example = "megaaot cache stats --shared /shared/megaaot",
    .options = (const Option[]){TIER_OPTION("all"), {0}},
    .run = run,
};
