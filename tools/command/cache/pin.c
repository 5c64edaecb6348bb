// `megaaot cache pin` and `unpin`: keep a lock file's bundles from being removed, or let them be.
#include <math.h>

#include "base/clock.h"
#include "tools/command/cache/each_tier.h"
#include "tools/command/cli/output.h"

typedef struct {
    PinSet set;
    int64_t expires;
} Pinning;

static Status read_set(const Invocation *call, PinSet *set) {
    Lock lock;
    Digest *keys;
    TRY(lock_read(call->pool, call->operands[0], &lock));
    NEW(call->pool, keys, lock.bundle_count);
    for (size_t i = 0; i < lock.bundle_count; i++) keys[i] = lock.bundles[i].key;
    *set = (PinSet){lock.name, keys, lock.bundle_count};
    return STATUS_OK;
}

static Status count_held(const Tier *tier, PinSet set, size_t *held) {
    Status status = STATUS_OK;
    for (size_t i = 0; i < set.key_count && status != STATUS_ENVIRONMENT; i++) {
        LOCAL_POOL(pool);
        Entry entry;
        const Trust *trust = &tier->cache->trust;
        const Directory directory = cache_directory(tier->cache, tier->root);
        const Database database = cache_local(tier->cache);
        status = tier->root
                     ? shared_get_afresh(&directory, &pool, set.name, set.keys[i], trust, &entry)
                     : local_get(&database, &pool, set.keys[i], trust, &entry);
        *held += status == STATUS_OK;
    }
    return status == STATUS_ENVIRONMENT ? status : STATUS_OK;
}

static Status pin_tier(const Tier *tier) {
    Pinning pinning = *(const Pinning *)tier->context;
    size_t held = 0;
    TRY(collect_pin(tier->cache, tier->pool, tier->root, pinning.set, &pinning.expires));
    // Counting after pinning means that what is counted can no longer be collected.
    TRY(count_held(tier, pinning.set, &held));
    json_count(tier->json, "pinned", pinning.set.key_count);
    json_count(tier->json, "held", held);
    json_value(tier->json, "expires",
               pinning.expires ? value_int(pinning.expires) : value_string(NULL));
    text_format(tier->text, "  pinned %zu key%s of %s until %s; it holds %zu of them\n",
                pinning.set.key_count, plural(pinning.set.key_count), pinning.set.name,
                pinning.expires ? show_time((double)pinning.expires).text : "they are unpinned",
                held);
    return STATUS_OK;
}

static Status pin(Invocation *call) {
    Pinning pinning = {0};
    double seconds = 0;
    TRY(option_seconds(call, "expires", &seconds));
    if (option_value(call, "expires")) pinning.expires = (int64_t)ceil(clock_wall() + seconds);
    TRY(read_set(call, &pinning.set));
    return for_each_tier(call, "all", pin_tier, &pinning);
}

static Status unpin_tier(const Tier *tier) {
    const Pinning *pinning = tier->context;
    const Directory directory = cache_directory(tier->cache, tier->path);
    const char *others;
    const Status status = pins_remove(&directory, tier->pool, pinning->set, &others);
    if (status != STATUS_MISS) TRY(status);
    json_count(tier->json, "unpinned", status ? 0 : pinning->set.key_count);
    text_format(tier->text,
                status ? "  this lock file of %s was not pinned by you\n" : "  unpinned %s\n",
                pinning->set.name);
    if (others) text_format(tier->text, "  another user's pin still holds it: %s\n", others);
    return STATUS_OK;
}

static Status unpin(Invocation *call) {
    Pinning pinning = {0};
    TRY(read_set(call, &pinning.set));
    return for_each_tier(call, "all", unpin_tier, &pinning);
}

const Command pin_command = {
    .name = "cache pin",
    .operands = "LOCK",
    .summary = "Keep a lock file's bundles from being removed",
    .details = "Pinning again can lengthen a pin, and never shortens it.",
    .example = "megaaot cache pin model.lock --expires 30d",
    .options = (const Option[]){{"expires", "TIME",
                                 .help = "end the pin after this long, as in 30d (never)"},
                                TIER_OPTION("all"),
                                {0}},
    .run = pin,
};

const Command unpin_command = {
    .name = "cache unpin",
    .operands = "LOCK",
    .summary = "Take your pin of a lock file away",
    .details = "Bundles that another user's pin or another lock file's lists stay pinned.",
    .example = "megaaot cache unpin model.lock",
    .options = (const Option[]){TIER_OPTION("all"), {0}},
    .run = unpin,
};
