// `megaaot cache verify`: checks every entry as a load would, and may repair or remove it.
#include <string.h>

#include "cache/local/index.h"
#include "cache/publish.h"
#include "cache/shared/index.h"
#include "tools/command/cache/each_tier.h"
#include "tools/command/cli/output.h"

typedef struct {
    ListedEntry *item; // NULL for the local database as a whole
    const char *cause;
    bool is_damaged; // otherwise it is sound, and only not trusted or not in the index
    bool is_unindexed;
    bool is_restored, is_removed;
} Problem;

typedef struct {
    Problem *items;
    size_t count;
} Problems;

// A load with a reader finds a bundle only through its tier's index.
static Status check_index(const Tier *tier, Pool *pool, const Entry *entry, bool *is_unindexed) {
    const Database database = cache_local(tier->cache);
    const Directory directory = cache_directory(tier->cache, tier->root);
    Digest coarse;
    IndexItem item;
    Index index;
    const Status status = index_place(pool, entry, &coarse, &item);
    if (status) return status == STATUS_MISS ? STATUS_OK : status;
    TRY(tier->root ? shared_index_read(&directory, pool, entry->identity.name, coarse, &index)
                   : local_index_read(&database, pool, coarse, &index));
    *is_unindexed = !index_has(&index, item);
    if (!*is_unindexed) return STATUS_OK;
    return FAILURE(STATUS_CORRUPT, "%s is sound, but the index of read lists doesn't lead to it",
                   digest_hex(item.key).text);
}

// The index is checked too, unless `is_unindexed` is NULL.
static Status check(const Tier *tier, const ListedEntry *item, const Trust *trust,
                    bool *is_unindexed) {
    LOCAL_POOL(pool);
    Found found = {0};
    Status status = tier_read(tier, &pool, item, trust, &found.hit);
    const bool is_bundle = !status && (tier->root || found.hit.entry.identity.name);
    if (found.hit.path)
        status = cache_accept(&pool, is_bundle ? lookup_judge(&found) : (Judge){0}, status,
                              item->key, &found.hit);
    if (!status && is_bundle && item->name && strcmp(item->name, found.bundle.identity.name) != 0)
        status = FAILURE(STATUS_CORRUPT, "%s is in another program's directory", found.hit.path);
    if (!status && is_unindexed) status = check_index(tier, &pool, &found.hit.entry, is_unindexed);
    return status;
}

// A shared file that fails its checks may be another program's, which is no damage to repair.
static Status check_ownership(const Tier *tier, const ListedEntry *item) {
    if (!tier->root) return STATUS_OK;
    const Directory directory = cache_directory(tier->cache, tier->root);
    TimedIo io = {.path = shared_path(tier->pool, tier->root, item->name, item->key)};
    return directory_run(&directory, tier->pool, "read", cluster_check_ownership, &io);
}

static Status find_problems(const Tier *tier, Listing *listing, Problems *problems) {
    for (size_t i = 0; i < listing->count; i++) {
        Problem problem = {.item = &listing->items[i]};
        // A compiler's result that isn't trusted is simply compiled again.
        const bool is_compiled = problem.item->entry && !problem.item->name;
        const Status status =
            check(tier, problem.item, is_compiled ? &(Trust){0} : &tier->cache->trust,
                  &problem.is_unindexed);
        if (status == STATUS_ENVIRONMENT) TRY(skipped_note(tier->skipped, status));
        if (status != STATUS_CORRUPT) continue;
        NEED(problem.cause = pool_string(tier->pool, failure_message()));
        const Status ownership = check_ownership(tier, problem.item);
        TRY(skipped_note(tier->skipped, ownership));
        if (ownership) continue;
        problem.is_damaged = !problem.is_unindexed &&
                             (tier->cache->trust.count == 0 ||
                              check(tier, problem.item, &(Trust){0}, NULL) == STATUS_CORRUPT);
        APPEND(tier->pool, problems->items, problems->count, problem);
    }
    return STATUS_OK;
}

// Looks for a sound copy in the other tiers, and puts it in this one.
static bool restore(const Tier *tier, const ListedEntry *item) {
    LOCAL_POOL(pool);
    Found found = {0};
    Cache quiet = *tier->cache;
    Events events = *quiet.events;
    events.notice = NULL;
    quiet.events = &events;
    const Query query = {.name = item->name,
                         .keys = &item->key,
                         .key_count = 1,
                         .judge = lookup_judge(&found),
                         .must_copy = !tier->root,
                         .is_repeat = true};
    Status status = cache_find(&quiet, &pool, &query, &found.hit);
    if (!status && tier->root) {
        bool wrote;
        quiet.shared = &(SharedTier){.root = tier->root};
        quiet.shared_count = 1;
        status = cache_publish(&quiet, &pool, query.judge, &found.hit, &wrote);
    }
    return status == STATUS_OK && check(tier, item, &tier->cache->trust, NULL) == STATUS_OK;
}

static Status add_to_index(const Tier *tier, const ListedEntry *item) {
    const Database database = cache_local(tier->cache);
    const Directory directory = cache_directory(tier->cache, tier->root);
    LOCAL_POOL(pool);
    Hit hit;
    TRY(tier_read(tier, &pool, item, &tier->cache->trust, &hit));
    return tier->root ? shared_index_add(&directory, &pool, &hit.entry)
                      : local_put(&database, &(Trust){0}, &hit.entry, 1);
}

static Status repair(const Tier *tier, Collection *collection, Problems *problems) {
    for (size_t i = 0; i < problems->count; i++) {
        Problem *problem = &problems->items[i];
        if (problem->is_unindexed) TRY(add_to_index(tier, problem->item));
        problem->is_restored =
            problem->is_unindexed || (problem->is_damaged && restore(tier, problem->item));
        problem->item->to_remove = problem->is_damaged && !problem->is_restored;
    }
    TRY(collect_remove(tier->cache, tier->pool, true, collection));
    for (size_t i = 0; i < problems->count; i++)
        problems->items[i].is_removed = problems->items[i].item->to_remove;
    return STATUS_OK;
}

static Status report(const Tier *tier, size_t checked, const Problems *problems) {
    size_t left = 0, damaged = 0;
    json_count(tier->json, "checked", checked);
    json_begin_array(tier->json, "problems");
    for (size_t i = 0; i < problems->count; i++) {
        const Problem *problem = &problems->items[i];
        const bool is_mended = problem->is_restored || problem->is_removed;
        const char *state = problem->is_restored    ? "restored"
                            : is_mended             ? "removed"
                            : problem->is_damaged   ? "damaged"
                            : problem->is_unindexed ? "unindexed"
                                                    : "untrusted";
        left += !is_mended;
        damaged += !is_mended && (problem->is_damaged || problem->is_unindexed);
        json_begin_object(tier->json, NULL);
        json_string(tier->json, "key", problem->item ? digest_hex(problem->item->key).text : NULL);
        json_string(tier->json, "status", state);
        json_string(tier->json, "cause", problem->cause);
        json_end_object(tier->json);
        text_format(tier->text, "  %s: %s\n", state, problem->cause);
    }
    json_end_array(tier->json);
    text_format(tier->text, "  %zu checked, %zu problem%s\n", checked, problems->count,
                plural(problems->count));
    if (left == 0) return STATUS_OK;
    return FAILURE(STATUS_CORRUPT, "%s has %zu problem%s; %s", tier->path, left, plural(left),
                   damaged ? "run `megaaot cache verify --repair`, or build again"
                           : "build again with --sign");
}

// The current failure says what is wrong with the local database.
static Status report_database(const Tier *tier, bool repairing) {
    Problem problem = {.is_damaged = true, .is_removed = repairing};
    NEED(problem.cause = pool_string(tier->pool, failure_message()));
    // Reading a damaged database sets it aside.
    Collection collection;
    if (repairing) TRY(tier_list(tier, &collection));
    return report(tier, 0, &(Problems){&problem, 1});
}

static Status verify_tier(const Tier *tier) {
    const bool repairing = option_value(tier->call, "repair");
    const Database database = cache_local(tier->cache);
    const Status status = tier->root ? STATUS_OK : database_verify(&database);
    if (status) return status == STATUS_CORRUPT ? report_database(tier, repairing) : status;
    Collection collection;
    Problems problems = {0};
    TRY(tier_list(tier, &collection));
    TRY(find_problems(tier, &collection.listing, &problems));
    if (repairing) TRY(repair(tier, &collection, &problems));
    return report(tier, collection.listing.count, &problems);
}

static Status run(Invocation *call) { return for_each_tier(call, "all", verify_tier, NULL); }

const Command verify_command = {
    .name = "cache verify",
    .operands = "",
    .summary = "Check every stored entry, as a load would",
    .example = "megaaot cache verify --repair",
    .options =
        (const Option[]){
            {"repair", .help = "restore what is damaged from another cache, or else remove it"},
            TIER_OPTION("all"),
            {0},
        },
    .run = run,
};
