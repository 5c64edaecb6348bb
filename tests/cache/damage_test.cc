// A damaged local database is never used and never kills; a sound one is never taken for damaged.
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "tests/cache/fixture.h"

static const size_t PAGE = 4096;

class Damage : public CacheTest {
protected:
    static const int ENTRIES = 60;

    // Has branches, overflow pages and free pages.
    std::string used_database() {
        for (int id = 0; id < ENTRIES; id++) EXPECT_OK(store(id));
        EXPECT_OK(remove([](Digest key) { return key.bytes[0] % 8 == 0; }));
        for (int id = 0; id < ENTRIES; id++) EXPECT_OK(store(id));
        return read_file(cache.local.path);
    }

    void expect_set_aside_and_rebuilt(const std::string &contents, const char *cause) {
        for (const bool by_a_writer : {false, true}) {
            log.clear();
            write("cache/data.mdb", contents);
            EXPECT_FAILURE(verify(), STATUS_CORRUPT, cause);
            EXPECT_OK(by_a_writer ? store(2) : STATUS_OK);
            EXPECT_EQ(find(1), STATUS_MISS);
            EXPECT_EQ(event_count("aot_cache_fault", "starts afresh"), 1U);
            EXPECT_TRUE(read_file(path("cache/data.mdb.damaged")) == contents);
            EXPECT_OK(store(1));
            EXPECT_OK(find(1));
        }
    }
};

TEST_F(Damage, AnEmptyTruncatedOrGarbageFileIsSetAsideAndRebuilt) {
    ASSERT_OK(store(1));
    const std::string sound = read_file(cache.local.path);
    expect_set_aside_and_rebuilt("", "it is empty");
    expect_set_aside_and_rebuilt(sound.substr(0, 100), "no valid LMDB header");
    expect_set_aside_and_rebuilt(sound.substr(0, 2 * PAGE), "cut short");
    expect_set_aside_and_rebuilt(sound.substr(0, sound.size() - 1), "cut short");
    expect_set_aside_and_rebuilt(noise(1, sound.size()), "no valid LMDB header");
    expect_set_aside_and_rebuilt(sound.substr(0, 2 * PAGE) + noise(1, sound.size()), "its pages");
}

TEST_F(Damage, OtherThingsInTheFilesPlacesNeitherBlockNorKill) {
    write("cache/data.mdb/file", "");
    write("cache/gate", noise(1, 100));
    ASSERT_EQ(mkfifo(path("cache/uses").c_str(), 0600), 0);
    EXPECT_EQ(find(1), STATUS_MISS);
    EXPECT_EQ(event_count("aot_cache_fault", "not a regular file"), 1U);
    EXPECT_OK(store(1));
    EXPECT_OK(find(1));
    unlink(path("cache/uses").c_str());
    write("cache/uses", noise(1, 1001));
    EXPECT_OK(store(2));
    EXPECT_OK(find(2));
    EXPECT_EQ(counter(OUTCOME_LOCAL_HIT), 1U);
}

TEST_F(Damage, EveryByteOfAnEntryIsCheckedAndStoringAgainMendsIt) {
    Signer signer;
    PublicKey key;
    ASSERT_OK(signer_create(&pool, path("key").c_str(), &key));
    ASSERT_OK(signer_load(&pool, path("key").c_str(), &signer));
    cache.signer = &signer;
    const Parts parts = {"plan", "module"};
    const Entry entry = pack(&pool, 1, parts);
    ASSERT_OK(store(1, parts));
    for (const Row &row :
         {row_of(ROW_RECORD, entry.key.digest), row_of(ROW_SIGNATURE, entry.key.digest),
          row_of(ROW_PART, entry.parts[0].address), row_of(ROW_PART, entry.parts[1].address)}) {
        std::string sound;
        edit_row(row, [&](std::string &value) { sound = value; });
        ASSERT_FALSE(sound.empty());
        for (size_t at = 0; at < sound.size(); at++) {
            edit_row(row, [&](std::string &value) { (value = sound)[at] ^= 4; });
            ASSERT_TRUE(fails_with(find(1, parts), STATUS_CORRUPT, "checksum")) << at;
        }
        edit_row(row, [](std::string &value) { value.clear(); });
        EXPECT_EQ(find(1, parts), STATUS_CORRUPT);
        ASSERT_OK(store(1, parts));
        EXPECT_OK(find(1, parts));
    }
}

TEST_F(Damage, ARowWhoseKeyIsCutShortIsNotListedAndIsCollected) {
    ASSERT_OK(store(1));
    Row row = row_of(ROW_RECORD, digest_of_id(2));
    row.size--;
    edit_row(row, [](std::string &value) { value = "record"; });
    int listed = 0;
    ASSERT_OK(remove([&](Digest) { return ++listed < 0; }));
    EXPECT_EQ(listed, 1);
    EXPECT_EQ(row_count(ROW_RECORD), 1U);
}

// Most of a file is values. This favours the pages that LMDB itself follows.
static size_t structural_page(const std::string &file, Random &random) {
    for (;;) {
        const size_t page = random.below(file.size() / PAGE);
        uint64_t number;
        std::memcpy(&number, &file[page * PAGE], sizeof number);
        if (number == page && (file[page * PAGE + 10] != 4 || random.below(8) == 0))
            return page * PAGE;
    }
}

static void spoil(std::string &file, int kind, Random &random) {
    const size_t page = structural_page(file, random), anywhere = random.below(file.size());
    const auto flip = [&](size_t at) {
        file[at] = static_cast<char>(file[at] ^ 1 << random.below(8));
    };
    switch (kind) {
    case 0: file.resize(anywhere); break;
    case 1: file.resize(page); break;
    case 2: flip(anywhere); break;
    case 3: flip(random.below(2) * PAGE + 16 + random.below(136)); break;
    case 4: flip(page + random.below(64)); break;
    case 5:
        for (int i = 0; i < 3; i++) flip(page + PAGE - 1 - random.below(PAGE / 2));
        break;
    case 6: file.replace(page, PAGE, PAGE, '\0'); break;
    case 7: file.replace(page + random.below(8) * 512, 512, noise(random.next(), 512)); break;
    case 8:
        file.replace(page + 8, PAGE - 8, file, structural_page(file, random) + 8, PAGE - 8);
        break;
    default: file.insert(anywhere, noise(random.next(), 1 + random.below(PAGE)));
    }
}

TEST_F(Damage, SeededDamageNeverKillsAndNeverGivesAWrongByte) {
    const std::string sound = used_database();
    std::vector<Parts> expected(ENTRIES);
    for (int id = 0; id < ENTRIES; id++) expected[id] = parts_of(id);
    int refused = 0;
    const int rounds = 300;
    for (int seed = 0; seed < rounds; seed++) {
        SCOPED_TRACE(seed);
        Random random{static_cast<uint64_t>(seed)};
        std::string file = sound;
        spoil(file, seed % 10, random);
        write("cache/data.mdb", file);
        const bool write_first = seed / 10 % 2;
        ASSERT_OK(write_first ? store(ENTRIES) : STATUS_OK);
        for (int id = 0; id < ENTRIES; id++) {
            const Status status = find(id, expected[id]);
            ASSERT_TRUE(status == STATUS_OK || status == STATUS_MISS || status == STATUS_CORRUPT)
                << failure_message();
            if (status != STATUS_CORRUPT) continue;
            refused++;
            ASSERT_OK(store(id));
            ASSERT_OK(find(id, expected[id]));
        }
        ASSERT_OK(store(ENTRIES + 1));
        ASSERT_OK(remove([](Digest key) { return key.bytes[1] % 2; }));
        const Database database = cache_local(&cache);
        ASSERT_OK(database_compact(&database));
        ASSERT_OK(store(0));
        ASSERT_OK(find(0));
        ASSERT_OK(verify());
    }
    const size_t set_aside = event_count("aot_cache_fault", "starts afresh");
    EXPECT_GT(set_aside, rounds / 4U);
    EXPECT_LT(set_aside, rounds * 9U / 10);
    EXPECT_GT(refused, 10);
}

// As a failing disk would do it: the gate's stamp still says that the file is sound.
TEST_F(Damage, SilentDamageNeverKillsALookup) {
    const std::string sound = used_database();
    std::vector<Parts> expected(ENTRIES);
    for (int id = 0; id < ENTRIES; id++) expected[id] = parts_of(id);
    for (int seed = 0; seed < 500; seed++) {
        Random random{static_cast<uint64_t>(seed)};
        std::string file = sound;
        spoil(file, seed % 10, random);
        struct stat info = {};
        ASSERT_EQ(stat(write("cache/data.mdb", file).c_str(), &info), 0);
        const int64_t stamp[] = {static_cast<int64_t>(info.st_ino),
                                 info.st_size,
                                 info.st_mtim.tv_sec,
                                 info.st_mtim.tv_nsec,
                                 info.st_ctim.tv_sec,
                                 info.st_ctim.tv_nsec,
                                 1};
        write("cache/gate", {reinterpret_cast<const char *>(stamp), sizeof stamp});
        unlink(path("cache/uses").c_str());
        for (int id = 0; id < ENTRIES; id++) {
            const Status status = find(id, expected[id]);
            ASSERT_TRUE(status == STATUS_OK || status == STATUS_MISS || status == STATUS_CORRUPT)
                << seed << failure_message();
        }
    }
    EXPECT_GT(event_count("aot_cache_fault", "starts afresh"), 100U);
}

// All but the address of the page, its padding, and the size of the map, which is set at opening.
TEST_F(Damage, EveryBitOfTheNewestHeaderIsChecked) {
    std::string file = used_database();
    uint64_t transactions[2];
    for (size_t i = 0; i < 2; i++) std::memcpy(&transactions[i], &file[i * PAGE + 144], 8);
    char *header = &file[transactions[0] < transactions[1] ? PAGE : 0];
    for (int bit = 16 * 8; bit < 152 * 8; bit++) {
        const int at = bit / 8;
        const bool unused = (at >= 32 && at < 40) || (at >= 88 && at < 92) || bit == 45 * 8 + 6;
        // Two less makes the other header the newest: the state before the last write.
        if (unused || bit == 144 * 8 + 1) continue;
        header[at] = static_cast<char>(header[at] ^ 1 << bit % 8);
        EXPECT_EQ(pages_check(bytes_of(file)), STATUS_CORRUPT)
            << "byte " << at << ", bit " << bit % 8;
        header[at] = static_cast<char>(header[at] ^ 1 << bit % 8);
    }
}

// Every 16th row must be found, and a longer key beside it must not.
static Status find_some(TreeReader *tree, void *context) {
    const std::vector<Row> &rows = *static_cast<std::vector<Row> *>(context);
    Pool pool = {};
    Bytes value;
    bool right = true;
    for (size_t i = 0; i < rows.size(); i += 16)
        right &= tree_get(tree, &pool, {rows[i].bytes, rows[i].size}, &value) == STATUS_OK &&
                 tree_get(tree, &pool, {rows[i].bytes, rows[i].size + 1}, &value) == STATUS_MISS;
    pool_free(&pool);
    return right ? STATUS_OK : FAILURE(STATUS_INVALID, "the tree reader and LMDB disagree");
}

// LMDB is driven directly, with no syncing, to get through many more shapes of tree and free list.
TEST_F(Damage, NoHistoryOfLmdbIsRefused) {
    const std::string bytes = noise(1, 300000);
    int short_files = 0, deepest = 0;
    write("gate", "");
    for (uint64_t seed = 0; seed < 12; seed++) {
        Random random{seed};
        const std::string file = path("history");
        std::vector<Row> rows;
        unlink(file.c_str());
        for (int step = 0; step < 250; step++) {
            MDB_env *env;
            MDB_txn *txn;
            ASSERT_EQ(mdb_env_create(&env), 0);
            ASSERT_EQ(mdb_env_set_mapsize(env, 1 << 30), 0);
            ASSERT_EQ(mdb_env_open(env, file.c_str(), MDB_NOLOCK | MDB_NOSUBDIR | MDB_NOSYNC, 0600),
                      0);
            ASSERT_OK(lmdb_begin(env, 0, &txn));
            ASSERT_OK(step ? STATUS_OK : row_put(txn, Row{{ROW_COUNTERS}, 1}, bytes_of_string("")));
            const size_t deletes_in_8 = step / 50 % 2 ? 6 : seed % 4;
            for (size_t n = random.below(random.below(12) ? 8 : 600); n > 0; n--) {
                const size_t chosen = rows.empty() ? 0 : random.below(rows.size());
                if (!rows.empty() && random.below(8) < deletes_in_8) {
                    ASSERT_OK(row_delete(txn, rows[chosen]));
                    rows[chosen] = rows.back();
                    rows.pop_back();
                    continue;
                }
                const bool is_new = rows.empty() || random.below(4);
                if (is_new)
                    rows.push_back(row_of(ROW_PART, digest_of(bytes_of(noise(random.next(), 8)))));
                const size_t most = random.below(200) == 0 ? bytes.size()
                                    : random.below(5)      ? 900
                                                           : 9000;
                ASSERT_OK(row_put(txn, is_new ? rows.back() : rows[chosen],
                                  {bytes_of(bytes).data, random.below(most)}));
            }
            ASSERT_EQ(mdb_txn_commit(txn), 0);
            MDB_envinfo info;
            MDB_stat tree;
            mdb_env_info(env, &info);
            mdb_env_stat(env, &tree);
            const Database database = {directory.c_str(), file.c_str(), nullptr, clock_now() + 60};
            short_files += database_size(&database) < (info.me_last_pgno + 1) * PAGE;
            deepest = std::max(deepest, static_cast<int>(tree.ms_depth));
            mdb_env_close(env);
            ASSERT_OK(database_verify(&database)) << " seed " << seed << ", step " << step;
            ASSERT_OK(database_look(&database, find_some, &rows));
            ASSERT_OK(random.below(100) ? STATUS_OK : database_compact(&database));
        }
    }
    EXPECT_GT(short_files, 0) << "no history ended in pages that LMDB never wrote";
    EXPECT_GE(deepest, 3);
}

TEST_F(Damage, NoHistoryOfTheTierIsRefusedOrLosesAnEntry) {
    Random random{7};
    std::set<int> held;
    for (int step = 0; step < 800; step++) {
        const size_t action = random.below(40);
        const int id = static_cast<int>(random.below(150));
        const Database database = cache_local(&cache);
        if (action == 0) {
            ASSERT_OK(database_compact(&database));
        } else if (action < 3) {
            const auto is_doomed = [&](Digest key) { return key.bytes[step % 16] < 2 * id; };
            ASSERT_OK(remove(is_doomed));
            for (int other = 0; other < 150; other++)
                if (is_doomed(digest_of_id(other))) held.erase(other);
        } else {
            ASSERT_EQ(find(id), held.count(id) ? STATUS_OK : STATUS_MISS);
            ASSERT_OK(store(id));
            held.insert(id);
        }
        ASSERT_OK(verify()) << " step " << step;
    }
    EXPECT_EQ(row_count(ROW_RECORD), held.size());
    EXPECT_TRUE(log.empty());
}
