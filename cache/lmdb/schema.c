#include "cache/lmdb/schema.h"

#include <errno.h>
#include <string.h>

Row row_of(RowKind kind, Digest digest) {
    Row row = {{(uint8_t)kind}, 1 + sizeof digest};
    memcpy(row.bytes + 1, digest.bytes, sizeof digest);
    return row;
}

Row row_of_neighbour(const Identity *identity, Digest key) {
    Row row = row_of(ROW_NEIGHBOUR, digest_of(bytes_of_string(identity->name)));
    memcpy(row.bytes + 9, identity->revision.bytes, 8);
    memcpy(row.bytes + row.size, key.bytes, sizeof key);
    row.size += sizeof key;
    return row;
}

Digest row_digest(Row row) {
    Digest digest = {{0}};
    if (row.size > sizeof digest)
        memcpy(digest.bytes, row.bytes + row.size - sizeof digest, sizeof digest);
    return digest;
}

Status lmdb_status(int result) {
    switch (result) {
    case MDB_SUCCESS: return STATUS_OK;
    case MDB_NOTFOUND: return FAILURE(STATUS_MISS, "it is not there");
    case MDB_MAP_FULL: return SYSTEM_FAILURE(EFBIG, "the database's map is full");
    case MDB_PAGE_NOTFOUND:
    case MDB_CORRUPTED:
    case MDB_INVALID:
    case MDB_VERSION_MISMATCH:
    case MDB_INCOMPATIBLE: return FAILURE(STATUS_CORRUPT, "%s", mdb_strerror(result));
    default:
        return result > 0 ? SYSTEM_FAILURE(result, "LMDB failed")
                          : FAILURE(STATUS_ENVIRONMENT, "%s", mdb_strerror(result));
    }
}

Status lmdb_open(const char *path, uint64_t map_size, unsigned flags, PageCheck *pages,
                 MDB_env **env) {
    TRY(lmdb_status(mdb_env_create(env)));
    TRY(lmdb_status(mdb_env_set_mapsize(*env, map_size)));
    TRY(lmdb_status(mdb_env_set_userctx(*env, pages)));
    return lmdb_status(mdb_env_open(*env, path, flags | MDB_NOLOCK | MDB_NOSUBDIR, 0666));
}

Status lmdb_begin(MDB_env *env, unsigned flags, MDB_txn **txn) {
    TRY(lmdb_status(mdb_txn_begin(env, NULL, flags, txn)));
    // This sets up the comparison of keys, and can't fail for the unnamed database.
    MDB_dbi database;
    mdb_dbi_open(*txn, NULL, 0, &database);
    return STATUS_OK;
}

static PageCheck *pages_of(MDB_txn *txn) { return mdb_env_get_userctx(mdb_txn_env(txn)); }

// Finding or storing a row takes LMDB to one leaf. A store may split that leaf, but moves no row to
// another that the file had.
static Status check_leaves(MDB_txn *txn, MDB_val key, size_t count) {
    PageCheck *pages = pages_of(txn);
    return pages ? pages_check_leaves(pages, (Bytes){key.mv_data, key.mv_size}, count) : STATUS_OK;
}

Status row_check_all(MDB_txn *txn) {
    return pages_of(txn) ? pages_check_rest(pages_of(txn)) : STATUS_OK;
}

Status row_get(MDB_txn *txn, Row row, Bytes *value) {
    MDB_val found;
    TRY(check_leaves(txn, (MDB_val){row.size, row.bytes}, 1));
    TRY(lmdb_status(mdb_get(txn, MAIN_DATABASE, &(MDB_val){row.size, row.bytes}, &found)));
    *value = (Bytes){found.mv_data, found.mv_size};
    return STATUS_OK;
}

Status row_put(MDB_txn *txn, Row row, Bytes value) {
    TRY(check_leaves(txn, (MDB_val){row.size, row.bytes}, 1));
    return lmdb_status(mdb_put(txn, MAIN_DATABASE, &(MDB_val){row.size, row.bytes},
                               &(MDB_val){value.size, (void *)value.data}, 0));
}

Status row_delete(MDB_txn *txn, Row row) {
    const Status status = row_get(txn, row, &(Bytes){0});
    if (status) return status == STATUS_MISS ? STATUS_OK : status;
    // Deleting merges leaves, and so can reach any of them.
    TRY(row_check_all(txn));
    return lmdb_status(mdb_del(txn, MAIN_DATABASE, &(MDB_val){row.size, row.bytes}, NULL));
}

static Status scan(MDB_cursor *cursor, Pool *pool, Row prefix, size_t limit, Row **rows,
                   size_t *count) {
    MDB_val key = {prefix.size, prefix.bytes}, value;
    for (size_t i = 0; i < limit; i++) {
        // The next row is in this key's leaf, or in the one after it.
        TRY(check_leaves(mdb_cursor_txn(cursor), key, 2));
        const int result = mdb_cursor_get(cursor, &key, &value, i ? MDB_NEXT : MDB_SET_RANGE);
        if (result == MDB_NOTFOUND) break;
        TRY(lmdb_status(result));
        if (key.mv_size < prefix.size || memcmp(key.mv_data, prefix.bytes, prefix.size) != 0) break;
        Row row = {.size = key.mv_size};
        if (row.size > sizeof row.bytes) continue;
        memcpy(row.bytes, key.mv_data, row.size);
        APPEND(pool, *rows, *count, row);
    }
    return STATUS_OK;
}

Status row_scan(MDB_txn *txn, Pool *pool, Row prefix, size_t limit, Row **rows, size_t *count) {
    MDB_cursor *cursor;
    TRY(lmdb_status(mdb_cursor_open(txn, MAIN_DATABASE, &cursor)));
    const Status status = scan(cursor, pool, prefix, limit, rows, count);
    mdb_cursor_close(cursor);
    return status;
}

Status schema_put(MDB_txn *txn, const Entry *entry) {
    for (size_t i = 0; i < entry->part_count; i++) {
        const Part *part = &entry->parts[i];
        const Row row = row_of(ROW_PART, part->address);
        // Comparing the bytes, not just the address, mends a damaged part for all who share it.
        Bytes held;
        if (row_get(txn, row, &held) != STATUS_OK || !bytes_equal(held, part->stored))
            TRY(row_put(txn, row, part->stored));
    }
    return row_put(txn, row_of(ROW_RECORD, entry->key.digest), entry->record);
}

Status row_copy(RowSource source, Pool *pool, Row row, Bytes *copy) {
    if (source.tree) return tree_get(source.tree, pool, (Bytes){row.bytes, row.size}, copy);
    TRY(row_get(source.txn, row, copy));
    NEED(copy->data = pool_copy(pool, copy->data, copy->size));
    return STATUS_OK;
}

Status schema_get(RowSource source, Pool *pool, Digest key, const Trust *trust,
                  const Signature *signature, bool record_only, Entry *entry) {
    Bytes record;
    TRY(row_copy(source, pool, row_of(ROW_RECORD, key), &record));
    TRY(trust_check(trust, signature, SIGNED_RECORD, record));
    TRY(entry_parse(pool, key, record, entry));
    entry->signature = *signature;
    if (record_only) return STATUS_OK;
    for (size_t i = 0; i < entry->part_count; i++) {
        Part *part = &entry->parts[i];
        const Status status =
            row_copy(source, pool, row_of(ROW_PART, part->address), &part->stored);
        if (status == STATUS_MISS) return FAILURE(STATUS_CORRUPT, "a part is missing");
        TRY(status);
    }
    return trust_check_parts(trust, entry);
}
