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
class SilentDamage : public Damage {
protected:
    void install(const std::string &file) {
        std::string gate = read_file(path("cache/gate"));
        struct stat info = {};
        ASSERT_EQ(stat(write("cache/data.mdb", file).c_str(), &info), 0);
        const int64_t stamp[] = {static_cast<int64_t>(info.st_ino),
                                 info.st_size,
                                 info.st_mtim.tv_sec,
                                 info.st_mtim.tv_nsec,
                                 info.st_ctim.tv_sec,
                                 info.st_ctim.tv_nsec};
        write("cache/gate",
              gate.replace(0, sizeof stamp, reinterpret_cast<const char *>(stamp), sizeof stamp));
        unlink(path("cache/uses").c_str());
    }

    void explain_miss() {
        Pool scratch = {};
        const Entry entry = pack(&scratch, -1, {"plan"});
        Nearest nearest = {};
        nearest.wanted = &entry.identity;
        cache_offer(&cache, &scratch, true, &nearest);
        pool_free(&scratch);
    }

    // Each of these is the first to meet the damage in its turn.
    void meet_damage(int way) {
        switch (way) {
        case 0: explain_miss(); break;
        case 1: ASSERT_OK(store(ENTRIES)); break;
        case 2:
            for (int id = 0; id < ENTRIES; id += 7) ASSERT_OK(store(id));
            break;
        case 3: ASSERT_OK(remove([](Digest key) { return key.bytes[1] % 4 == 0; })); break;
        case 4: counter(OUTCOME_MISS); break;
        default: break; // the lookups that follow
        }
    }
};

// DAMAGE_ROUNDS in the environment sets the number of seeds.
TEST_F(SilentDamage, NeverKillsAndNeverGivesAWrongByte) {
    const int ways = 6, kinds = 7;
    const char *asked = getenv("DAMAGE_ROUNDS");
    const int rounds = asked ? std::stoi(asked) : 5 * kinds;
    const std::string sound = used_database();
    std::vector<Parts> expected(ENTRIES);
    for (int id = 0; id < ENTRIES; id++) expected[id] = parts_of(id);
    for (int seed = 0; seed < rounds; seed++) {
        SCOPED_TRACE(seed);
        Random random{static_cast<uint64_t>(seed)};
        std::string file = sound;
        spoil(file, 2 + seed % kinds, random);
        ASSERT_EQ(file.size(), sound.size());
        for (int way = 0; way < ways; way++) {
            install(file);
            ASSERT_NO_FATAL_FAILURE(meet_damage(way));
            for (int id = 0; id < ENTRIES; id++) {
                const Status status = find(id, expected[id]);
                ASSERT_TRUE(status == STATUS_OK || status == STATUS_MISS ||
                            status == STATUS_CORRUPT)
                    << failure_message();
            }
        }
    }
    EXPECT_GT(event_count("aot_cache_fault", "starts afresh"), static_cast<size_t>(rounds));
}

// So that the time of a store doesn't grow with the cache. It also shows that `install` is silent.
TEST_F(SilentDamage, AStoreChecksOnlyTheLeavesThatItUsesAndAListingChecksAll) {
    for (int id = 0; id < 300; id++) ASSERT_OK(store(id, {noise(id, 1500)}));
    ASSERT_OK(compact());
    std::string file = read_file(cache.local.path);
    const size_t value = file.find(noise(7, 1500));
    ASSERT_NE(value, std::string::npos);
    install(file.replace(value / PAGE * PAGE, PAGE, PAGE, '\0'));
    ASSERT_OK(store(1000, {"plan"}));
    EXPECT_OK(find(8, {noise(8, 1500)}));
    EXPECT_TRUE(log.empty());
    ASSERT_OK(compact());
    EXPECT_EQ(event_count("aot_cache_fault", "starts afresh"), 1U);
}

// The sizes still add up and the keys are in order, but moving these nodes would spoil the page.
TEST_F(Damage, NodesThatOverlapAreRefused) {
    ASSERT_OK(store(1, {"plan"}));
    ASSERT_OK(compact());
    std::string file = read_file(cache.local.path);
    ASSERT_OK(pages_check(bytes_of(file)));
    uint16_t nodes[2];
    std::memcpy(nodes, &file[2 * PAGE + 16], sizeof nodes);
    file[2 * PAGE + nodes[0]] = static_cast<char>(file[2 * PAGE + nodes[0]] - 2);
    file[2 * PAGE + nodes[1]] = static_cast<char>(file[2 * PAGE + nodes[1]] + 2);
    EXPECT_EQ(pages_check(bytes_of(file)), STATUS_CORRUPT);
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

// The same through LMDB, with the pages checked in steps.
static Status get_some(MDB_txn *txn, void *context) {
    const std::vector<Row> &rows = *static_cast<std::vector<Row> *>(context);
    Bytes value;
    for (size_t i = 0; i < rows.size(); i += 16)
        if (row_get(txn, rows[i], &value)) return FAILURE(STATUS_INVALID, "row %zu is lost", i);
    return row_check_all(txn);
}

// LMDB is driven directly, with no syncing, to get through many more shapes of tree and free list.
TEST_F(Damage, NoHistoryOfLmdbIsRefused) {
    const std::string bytes = noise(1, 300000);
    const Usage no_usage = {};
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
            ASSERT_OK(step ? STATUS_OK : usage_fold(txn, &no_usage));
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
            ASSERT_OK(database_read_direct(&database, find_some, &rows));
            ASSERT_OK(database_read(&database, get_some, &rows));
            ASSERT_OK(random.below(100) ? STATUS_OK : database_rewrite(&database, get_some, &rows));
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
        if (action == 0) {
            ASSERT_OK(compact());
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
