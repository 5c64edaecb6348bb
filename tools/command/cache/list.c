// `megaaot cache list`: prints each tier's bundles.
#include "tools/command/cache/each_tier.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/selection.h"

// `entry` is NULL for one that is damaged or not trusted.
static void show(const Tier *tier, Pool *pool, const ListedEntry *item, const Entry *entry) {
    Json *json = tier->json;
    const bool is_signed = entry && signature_is_present(&entry->signature) &&
                           signature_holds(&entry->signature, SIGNED_RECORD, entry->record);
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
        text_format(tier->text, "%s  refused; `megaaot cache verify` says why",
                    digest_hex(item->key).text);
    text_format(tier->text, "%s%s\n", item->pinned ? "  pinned" : "", is_signed ? "  signed" : "");
}

static Status list_item(const Tier *tier, Pool *pool, const ListedEntry *item) {
    const Trust *trust = &tier->cache->trust;
    const Entry *entry = item->entry;
    if (entry && !entry->identity.name) return STATUS_OK;
    Hit hit;
    Status status = STATUS_CORRUPT;
    if (tier->root) {
        status = tier_read(tier, pool, item, trust, &hit);
        entry = &hit.entry;
    } else if (entry) {
        status = trust_check(trust, &entry->signature, SIGNED_RECORD, entry->record);
    }
    if (status == STATUS_ENVIRONMENT) return status;
    if (status != STATUS_MISS)
        show(tier, pool, item, !status && entry->identity.name ? entry : NULL);
    return STATUS_OK;
}

static Status list_tier(const Tier *tier) {
    Collection collection;
    TRY(tier_list(tier, &collection));
    Status status = STATUS_OK;
    json_begin_array(tier->json, "bundles");
    for (size_t i = 0; i < collection.listing.count && !status; i++) {
        LOCAL_POOL(pool);
        status = skipped_note(tier->skipped, list_item(tier, &pool, &collection.listing.items[i]));
    }
    json_end_array(tier->json);
    if (!status && tier->text->size == 0) text_add(tier->text, "  no bundles\n");
    return status;
}

static Status run(Invocation *call) { return for_each_tier(call, "all", list_tier, NULL); }

const Command list_command = {
    .name = "cache list",
    .operands = "",
    .summary = "List the stored bundles",
    .details = "Pinned ones come first, then the newest. The time is that of the last use in the "
               "local\ncache, and of the last build or push in a shared one.",
    .example = "megaaot cache list --tier local",
    .options = (const Option[]){TIER_OPTION("all"), {0}},
    .run = run,
};
