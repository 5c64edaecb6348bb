// Sealed files, and the pages of any LMDB database.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "cache/lmdb/pages.h"
#include "cache/lmdb/schema.h"
#include "cache/lmdb/sealed.h"
#include "tests/fuzz/target.h"

#define KEY_TEXT "format 1\nname fuzz\nrevision 0123456789abcdef0123456789abcdef\ntarget sm_90\n"

enum { UNPACKED_MAX = 1 << 24 };

static Digest the_key(void) { return digest_of(bytes_of_string(KEY_TEXT)); }

// Makes the last bytes the checksum of the others.
static void mend(Bytes bytes) {
    if (bytes.size < sizeof(Digest)) return;
    const Digest digest = digest_of((Bytes){bytes.data, bytes.size - sizeof digest});
    memcpy((uint8_t *)bytes.data + bytes.size - sizeof digest, &digest, sizeof digest);
}

static void mend_record(const Input *input) {
    TreeReader tree = {.file = input->bytes};
    const Row row = row_of(ROW_RECORD, the_key());
    Bytes record;
    if (tree_open(&tree) || tree_get(&tree, input->pool, (Bytes){row.bytes, row.size}, &record))
        return;
    record.data = memmem(input->bytes.data, input->bytes.size, record.data, record.size);
    mend(record);
}

// Each checksum is put right before it is checked: the record's, the file's, and the parts'.
static Status unseal(const Input *input) {
    Entry entry;
    Bytes *parts;
    mend_record(input);
    mend(input->bytes);
    TRY(sealed_read(input->pool, input->bytes, the_key(), &(Trust){0}, &entry));
    if (signature_is_present(&entry.signature))
        signature_holds(&entry.signature, SIGNED_RECORD, entry.record);
    if (entry_bytes(&entry) > UNPACKED_MAX) return FAILURE(STATUS_CORRUPT, "it would take long");
    for (size_t i = 0; i < entry.part_count; i++)
        entry.parts[i].address = digest_of(entry.parts[i].stored);
    TRY(entry_unpack(input->pool, &entry, &parts));
    for (size_t i = 0; i < entry.part_count; i++) touch(parts[i]);
    return STATUS_OK;
}

static Status run_sealed(const Input *input) { return refused_as(STATUS_CORRUPT, unseal(input)); }

// Of one page, with an overflow page, and with a branch.
static Status seed_sealed(const Samples *samples, Corpus *corpus) {
    static const size_t shapes[][2] = {{1, 100}, {3, 400}, {2, 12000}, {24, 600}};
    const Bytes module = samples->bundles[0].parts[1];
    for (size_t s = 0; s < LENGTH(shapes); s++) {
        const size_t count = shapes[s][0], room = module.size - 100 * count;
        Bytes parts[24], file;
        Entry entry;
        for (size_t i = 0; i < count; i++)
            parts[i] = (Bytes){module.data + 100 * i, shapes[s][1] < room ? shapes[s][1] : room};
        TRY(entry_pack(corpus->pool, (Key){the_key(), KEY_TEXT}, parts, count, &entry));
        TRY(sealed_write(corpus->pool, &entry, NULL, &file));
        TRY(corpus_add(corpus, file));
    }
    return STATUS_OK;
}

const FuzzTarget fuzz_sealed = {"sealed", false, seed_sealed, run_sealed};

typedef struct {
    int file;
    const char *path;
    MDB_env *env;
} MemoryDatabase;

static void copy_open(Pool *pool, Bytes bytes, MemoryDatabase *copy) {
    copy->file = memfd_create("fuzz", MFD_CLOEXEC);
    copy->path = pool_format(pool, "/proc/self/fd/%d", copy->file);
    MUST(copy->path && file_write_open(copy->file, copy->path, bytes) == STATUS_OK);
    MUST(mdb_env_create(&copy->env) == 0 && mdb_env_set_mapsize(copy->env, 1 << 24) == 0);
    MUST(mdb_env_open(copy->env, copy->path, MDB_NOSYNC | MDB_NOLOCK | MDB_NOSUBDIR, 0600) == 0);
}

static void copy_close(Pool *pool, const MemoryDatabase *copy, Bytes *bytes) {
    mdb_env_close(copy->env);
    MUST(file_read(pool, copy->path, SIZE_MAX, bytes) == STATUS_OK);
    close(copy->file);
}

// Adds some rows and deletes others, in one transaction.
static void churn(const MemoryDatabase *copy, uint8_t turn) {
    static const uint8_t value[5000];
    MDB_txn *txn;
    MUST(lmdb_begin(copy->env, 0, &txn) == STATUS_OK);
    for (uint8_t i = 0; i < 6; i++) {
        const Row row = row_of(ROW_PART, (Digest){{(uint8_t)(37 * (i + 2 * turn))}});
        MUST((i ? row_put(txn, row, (Bytes){value, i == 1 ? sizeof value : 700})
                : row_delete(txn, row)) == STATUS_OK);
    }
    MUST(mdb_txn_commit(txn) == 0);
}

static void compare_rows(const Input *input, const MemoryDatabase *copy, TreeReader *tree) {
    MDB_txn *txn;
    MDB_cursor *cursor;
    MDB_val key, value;
    MUST(lmdb_begin(copy->env, MDB_RDONLY, &txn) == STATUS_OK);
    MUST(mdb_cursor_open(txn, 1, &cursor) == 0);
    while (mdb_cursor_get(cursor, &key, &value, MDB_NEXT) == 0) {
        Bytes found;
        MUST(tree_get(tree, input->pool, (Bytes){key.mv_data, key.mv_size}, &found) == STATUS_OK);
        MUST(bytes_equal(found, (Bytes){value.mv_data, value.mv_size}));
    }
    mdb_cursor_close(cursor);
    mdb_txn_abort(txn);
}

// tree_get takes any file. One that pages_check passes, LMDB reads alike, and can write to.
static Status run_pages(const Input *input) {
    TreeReader tree = {.file = input->bytes};
    const Row row = row_of(ROW_PART, (Digest){{74}});
    Bytes bytes;
    const Status opened = refused_as(STATUS_CORRUPT, tree_open(&tree));
    if (!opened && !tree_get(&tree, input->pool, (Bytes){row.bytes, row.size}, &bytes))
        touch(bytes);
    TRY(refused_as(STATUS_CORRUPT, pages_check(input->bytes)));
    MUST(!opened);
    MemoryDatabase copy;
    copy_open(input->pool, input->bytes, &copy);
    compare_rows(input, &copy, &tree);
    churn(&copy, 1);
    copy_close(input->pool, &copy, &bytes);
    return STATUS_OK;
}

static Status seed_pages(const Samples *samples, Corpus *corpus) {
    Bytes bytes = {0};
    (void)samples;
    for (uint8_t turn = 0; turn < 4; turn++) {
        MemoryDatabase copy;
        copy_open(corpus->pool, bytes, &copy);
        churn(&copy, turn);
        copy_close(corpus->pool, &copy, &bytes);
        TRY(corpus_add(corpus, bytes));
    }
    return STATUS_OK;
}

const FuzzTarget fuzz_pages = {"pages", false, seed_pages, run_pages};
