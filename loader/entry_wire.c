#include "loader/entry_wire.h"

#include "base/codec.h"

static void code_head(Codec *codec, Entry *entry) {
    codec_raw(codec, &entry->key.digest, sizeof entry->key.digest);
    codec_raw(codec, &entry->signature, sizeof entry->signature);
    codec_bytes(codec, &entry->record);
}

static void code_parts(Codec *codec, Entry *entry) {
    for (size_t i = 0; i < entry->part_count; i++) codec_bytes(codec, &entry->parts[i].stored);
}

Status entry_wire_write(Pool *pool, const Entry *entry, Bytes *wire) {
    Entry copy = *entry;
    Codec codec = codec_writer(pool);
    code_head(&codec, &copy);
    code_parts(&codec, &copy);
    return codec_written(&codec, wire);
}

static Status read_entry(Pool *pool, Codec *codec, const Entry *head, const Trust *trust,
                         Entry *entry) {
    TRY(trust_check(trust, &head->signature, SIGNED_RECORD, head->record));
    TRY(entry_parse(pool, head->key.digest, head->record, entry));
    entry->signature = head->signature;
    code_parts(codec, entry);
    TRY(codec_read_all(codec));
    return trust_check_parts(trust, entry);
}

Status entry_wire_read(Pool *pool, Bytes wire, const Digest *keys, size_t key_count,
                       const Trust *trust, Judge judge, Hit *hit) {
    Entry head = {0};
    Codec codec = codec_reader(pool, wire);
    code_head(&codec, &head);
    bool is_wanted = !keys;
    for (size_t i = 0; keys && i < key_count; i++)
        is_wanted |= digest_equal(keys[i], head.key.digest);
    const Status status = is_wanted ? read_entry(pool, &codec, &head, trust, &hit->entry)
                                    : FAILURE(STATUS_CORRUPT, "it is not the one that was wanted");
    return cache_accept(pool, judge, status, head.key.digest, hit);
}
