#include "cache/entry/entry.h"

#include <sodium.h>
#include <string.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "base/codec.h"

// Cubins gain little from higher levels.
enum { COMPRESSION_LEVEL = 9 };

Fingerprint fingerprint_of(Bytes bytes) {
    Fingerprint fingerprint;
    crypto_generichash(fingerprint.bytes, sizeof fingerprint.bytes, bytes.data, bytes.size, NULL,
                       0);
    return fingerprint;
}

static void code_part(Codec *codec, Part *part) {
    codec_raw(codec, &part->address, sizeof part->address);
    codec_raw(codec, &part->fingerprint, sizeof part->fingerprint);
    codec_u64(codec, &part->size);
    codec_u64(codec, &part->stored_size);
}

static void code_record(Codec *codec, Entry *entry) {
    codec_string(codec, &entry->key.text);
    codec_raw(codec, &entry->content, sizeof entry->content);
    CODEC_LIST(codec, entry->parts, entry->part_count, code_part);
}

static Status read_identity(Pool *pool, Entry *entry) {
    if (strncmp(entry->key.text, "format ", strlen("format ")) != 0) return STATUS_OK;
    return key_parse(pool, entry->key.text, &entry->identity);
}

static Status compress(Pool *pool, Bytes plain, Part *part) {
    const size_t bound = ZSTD_compressBound(plain.size);
    uint8_t *stored = pool_resize(pool, NULL, bound);
    NEED(stored);
    const size_t size = ZSTD_compress(stored, bound, plain.data, plain.size, COMPRESSION_LEVEL);
    if (ZSTD_isError(size))
        return FAILURE(STATUS_ENVIRONMENT, "cannot compress: %s", ZSTD_getErrorName(size));
    NEED(stored = pool_resize(pool, stored, size));
    const Bytes bytes = {stored, size};
    *part = (Part){digest_of(bytes), fingerprint_of(bytes), plain.size, size, bytes};
    return STATUS_OK;
}

Status entry_pack(Pool *pool, Key key, const Bytes *parts, size_t count, Entry *entry) {
    *entry = (Entry){.key = key, .content = digest_of(parts[0]), .part_count = count};
    TRY(read_identity(pool, entry));
    NEW(pool, entry->parts, count);
    for (size_t i = 0; i < count; i++) entry->parts[i].size = parts[i].size;
    if (entry_bytes(entry) > ENTRY_BYTES_MAX)
        return FAILURE(STATUS_INVALID, "a bundle can hold at most 4 GiB; split the program");
    for (size_t i = 0; i < count; i++) TRY(compress(pool, parts[i], &entry->parts[i]));
    Codec codec = codec_writer(pool);
    code_record(&codec, entry);
    TRY(codec_written(&codec, &entry->record));
    Digest checksum = digest_of(entry->record);
    codec_raw(&codec, &checksum, sizeof checksum);
    return codec_written(&codec, &entry->record);
}

Status entry_parse(Pool *pool, Digest key, Bytes record, Entry *entry) {
    *entry = (Entry){.key.digest = key, .record = record};
    if (record.size < sizeof(Digest)) return FAILURE(STATUS_CORRUPT, "its record is cut short");
    const Bytes body = {record.data, record.size - sizeof(Digest)};
    if (memcmp(digest_of(body).bytes, body.data + body.size, sizeof(Digest)) != 0)
        return FAILURE(STATUS_CORRUPT, "its record fails its checksum");
    Codec codec = codec_reader(pool, body);
    code_record(&codec, entry);
    TRY(codec_read_all(&codec));
    if (!digest_equal(digest_of(bytes_of_string(entry->key.text)), key))
        return FAILURE(STATUS_CORRUPT, "it belongs to another key");
    bool too_large = false;
    for (size_t i = 0; i < entry->part_count; i++)
        too_large |= entry->parts[i].size > ENTRY_BYTES_MAX;
    if (entry->part_count == 0 || too_large || entry_bytes(entry) > ENTRY_BYTES_MAX)
        return FAILURE(STATUS_CORRUPT, "its size is impossible: a bundle unpacks to at most 4 GiB");
    return read_identity(pool, entry);
}

static Status decompress(Pool *pool, ZSTD_DCtx *context, const Part *part, Bytes *plain) {
    if (!digest_equal(digest_of(part->stored), part->address))
        return FAILURE(STATUS_CORRUPT, "a part fails its checksum");
    if (ZSTD_getFrameContentSize(part->stored.data, part->stored.size) != part->size)
        return FAILURE(STATUS_CORRUPT, "a part is not the size that its record says");
    uint8_t *data = pool_resize(pool, NULL, part->size);
    NEED(data);
    const size_t size =
        ZSTD_decompressDCtx(context, data, part->size, part->stored.data, part->stored.size);
    if (ZSTD_getErrorCode(size) == ZSTD_error_memory_allocation) return NO_MEMORY();
    if (size != part->size) return FAILURE(STATUS_CORRUPT, "a part does not decompress");
    *plain = (Bytes){data, size};
    return STATUS_OK;
}

Status entry_unpack(Pool *pool, const Entry *entry, Bytes **parts) {
    NEW(pool, *parts, entry->part_count);
    ZSTD_DCtx *context = ZSTD_createDCtx();
    NEED(context);
    Status status = STATUS_OK;
    for (size_t i = 0; i < entry->part_count && !status; i++)
        status = decompress(pool, context, &entry->parts[i], &(*parts)[i]);
    ZSTD_freeDCtx(context);
    TRY(status);
    if (!digest_equal(digest_of((*parts)[0]), entry->content))
        return FAILURE(STATUS_CORRUPT, "its content is not what its record says");
    return STATUS_OK;
}

uint64_t entry_bytes(const Entry *entry) {
    uint64_t total = 0;
    for (size_t i = 0; i < entry->part_count; i++) total += entry->parts[i].size;
    return total;
}

uint64_t entry_stored_bytes(const Entry *entry) {
    uint64_t total = entry->record.size;
    for (size_t i = 0; i < entry->part_count; i++) total += entry->parts[i].stored_size;
    return total;
}
