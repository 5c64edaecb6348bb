// megaaot cache list
#include "tools/command/output.h"
#include "tools/command/selection.h"
#include "tools/command/tiers.h"

// `entry` is NULL for one that can't be read.
static void show(const Tier *tier, Pool *pool, const Listed *item, const Entry *entry) {
    Json *json = tier->json;
    const bool is_signed = entry && signature_is_present(&entry->signature);
    json_begin_object(json, NULL);
    json_string(json, "name", item->name);
    if (entry) {
        json_string(json, "revision", digest_hex(entry->identity.revision).text);
        identity_write_json(json, item->key, &entry->identity);
        json_count(json, "bytes", entry_bytes(entry));
    } else {
        json_string(json, "key", digest_hex(item->key).text);
    }
    json_count(json, "stored_bytes", item->stored_bytes);
    json_value(json, "time", value_float(item->time));
    json_value(json, "readable", value_bool(entry != NULL));
    json_value(json, "pinned", value_bool(item->pinned));
    json_string(json, "signer", is_signed ? public_key_text(entry->signature.signer).text : NULL);
    json_end_object(json);
    text_format(tier->text, "  %s  %s  ", show_time(item->time).text,
                item->name ? item->name : "?");
    if (entry)
        text_add(tier->text, identity_show(pool, item->key, &entry->identity, item->stored_bytes));
    else
        text_format(tier->text, "%s  can't be read; `megaaot cache verify` says why",
                    digest_hex(item->key).text);
    text_format(tier->text, "%s%s\n", item->pinned ? "  pinned" : "", is_signed ? "  signed" : "");
}

static Status list_tier(const Tier *tier) {
    Collection collection;
    TRY(tier_survey(tier, &collection));
    Status status = STATUS_OK;
    json_begin_array(tier->json, "bundles");
    for (size_t i = 0; i < collection.listing.count && status != STATUS_ENVIRONMENT; i++) {
        const Listed *item = &collection.listing.items[i];
        Pool pool = {0};
        Hit hit;
        const Entry *entry = item->entry;
        if (tier->root) status = tier_read(tier, &pool, item, &tier->cache->trust, &hit);
        if (tier->root && !status) entry = &hit.entry;
        if (status != STATUS_MISS && (!entry || entry->identity.name))
            show(tier, &pool, item, entry);
        pool_free(&pool);
    }
    json_end_array(tier->json);
    if (tier->text->size == 0) text_add(tier->text, "  no bundles\n");
    return status == STATUS_ENVIRONMENT ? status : STATUS_OK;
}

static Status run(Invocation *call) { return for_each_tier(call, "all", list_tier, NULL); }

const Command list_command = {
    .name = "cache list",
    .operands = "",
    .summary = "List the stored bundles",
    .details = "Pinned ones come first, then the newest. The time is that of the last use in the "
               "local\ncache, and of the last build or push in a shared one.",
    .options = (const Option[]){TIER_OPTION("all"), {0}},
    .run = run,
};
