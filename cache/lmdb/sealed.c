#include "cache/lmdb/sealed.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "cache/lmdb/pages.h"
#include "cache/lmdb/schema.h"

#define MAGIC "MEGAAOTS"

typedef struct {
    Signature signature;
    char magic[8];
    Digest checksum;
} Trailer;

// LMDB makes the database in a file in memory.
typedef struct {
    int descriptor;
    char path[32];
    MDB_env *env;
    MDB_txn *txn;
} MemoryDatabase;

static Status memory_database_open(MemoryDatabase *copy, uint64_t map_size) {
    *copy = (MemoryDatabase){.descriptor = memfd_create("megaaot", MFD_CLOEXEC)};
    if (copy->descriptor < 0) return SYSTEM_FAILURE(errno, "cannot make a file in memory");
    snprintf(copy->path, sizeof copy->path, "/proc/self/fd/%d", copy->descriptor);
    const Status status = lmdb_open(copy->path, map_size, MDB_NOSYNC, NULL, &copy->env);
    if (status == STATUS_ENVIRONMENT && failure_errno() == ENOENT)
        return FAILURE(STATUS_ENVIRONMENT, "signing and publishing need /proc to be mounted");
    TRY(status);
    return lmdb_begin(copy->env, 0, &copy->txn);
}

static void memory_database_close(MemoryDatabase *copy) {
    if (copy->txn) mdb_txn_abort(copy->txn);
    if (copy->env) mdb_env_close(copy->env);
    if (copy->descriptor >= 0) close(copy->descriptor);
}

static Status make_database(Pool *pool, const Entry *entry, MemoryDatabase *copy, Bytes *database) {
    const uint64_t unit = 1 << 20, room = 2 * entry_stored_bytes(entry) + (entry->part_count << 16);
    TRY(memory_database_open(copy, (room / unit + 2) * unit));
    TRY(schema_put(copy->txn, entry));
    MDB_txn *txn = copy->txn;
    copy->txn = NULL;
    TRY(lmdb_status(mdb_txn_commit(txn)));
    return file_read(pool, copy->path, SIZE_MAX, database);
}

Status sealed_write(Pool *pool, Entry *entry, const Signer *signer, Bytes *file) {
    MemoryDatabase copy;
    Bytes database;
    const Status status = make_database(pool, entry, &copy, &database);
    memory_database_close(&copy);
    TRY(status);
    if (signer) {
        signer_sign(signer, SIGNED_RECORD, entry->record, &entry->signature);
        signer_sign(signer, SIGNED_FILE, database, &entry->signature);
    } else if (signature_is_present(&entry->signature) &&
               !signature_holds(&entry->signature, SIGNED_FILE, database)) {
        return FAILURE(STATUS_CORRUPT,
                       "the signature of %s doesn't hold for the file that this machine makes; "
                       "publish it with --sign",
                       digest_hex(entry->key.digest).text);
    }
    Trailer trailer = {.signature = entry->signature};
    memcpy(trailer.magic, MAGIC, sizeof trailer.magic);
    const size_t size = database.size + sizeof trailer;
    uint8_t *data = pool_resize(pool, (void *)database.data, size);
    NEED(data);
    memcpy(data + database.size, &trailer, sizeof trailer);
    memcpy(data + size - sizeof(Digest), digest_of((Bytes){data, size - sizeof(Digest)}).bytes,
           sizeof(Digest));
    *file = (Bytes){data, size};
    return STATUS_OK;
}

bool sealed_is_end(Bytes end) {
    return end.size == SEALED_END_BYTES && memcmp(end.data, MAGIC, strlen(MAGIC)) == 0;
}

Status sealed_read(Pool *pool, Bytes file, Digest key, const Trust *trust, Entry *entry) {
    Trailer trailer;
    if (file.size < sizeof trailer) return FAILURE(STATUS_CORRUPT, "it is cut short");
    const Bytes database = {file.data, file.size - sizeof trailer};
    memcpy(&trailer, file.data + database.size, sizeof trailer);
    if (memcmp(trailer.magic, MAGIC, sizeof trailer.magic) != 0)
        return FAILURE(STATUS_CORRUPT, "it is cut short, or not a sealed file");
    if (!digest_equal(digest_of((Bytes){file.data, file.size - sizeof(Digest)}), trailer.checksum))
        return FAILURE(STATUS_CORRUPT, "it fails its checksum");
    TRY(trust_check(trust, &trailer.signature, SIGNED_FILE, database));
    TRY(pages_check(database));
    TreeReader tree = {.file = database};
    TRY(tree_open(&tree));
    const Status status =
        schema_get((RowSource){.tree = &tree}, pool, key, trust, &trailer.signature, false, entry);
    return status == STATUS_MISS ? FAILURE(STATUS_CORRUPT, "it belongs to another key") : status;
}
