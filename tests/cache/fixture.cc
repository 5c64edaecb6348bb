#include "tests/cache/fixture.h"

#include <cstring>
#include <mutex>

namespace {

struct Scratch : Pool {
    Scratch() : Pool{} {}
    ~Scratch() { pool_free(this); }
};

void require(Status status) {
    if (status) throw std::runtime_error(failure_message());
}

void record_event(const char *, const char *json, void *log) {
    static std::mutex mutex;
    const std::lock_guard<std::mutex> guard(mutex);
    static_cast<std::vector<std::string> *>(log)->emplace_back(json);
}

using Body = std::function<Status(MDB_txn *)>;

Status run_body(MDB_txn *txn, void *body) { return (*static_cast<Body *>(body))(txn); }

} // namespace

uint64_t Random::next() {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

std::string noise(uint64_t seed, size_t size) {
    Random random{Random{seed}.next()};
    std::string bytes(size + 8, '\0');
    char *data = bytes.data();
    for (size_t at = 0; at < size; at += 8) {
        const uint64_t word = random.next();
        std::memcpy(data + at, &word, sizeof word);
    }
    bytes.resize(size);
    return bytes;
}

Parts parts_of(int id) {
    const auto seed = static_cast<uint64_t>(id);
    return {"plan " + std::to_string(id), noise(seed, 8 + Random{seed}.below(9000)),
            noise(~(seed % 4), 5000)};
}

Key key_of(Pool *pool, int id) {
    Field field = {FIELD_DIM, "id", value_int(id)};
    const Identity identity = {"program", {}, {90, TARGET_PLAIN}, &field, 1};
    Key key;
    require(key_make(pool, &identity, &key));
    return key;
}

Digest digest_of_id(int id) {
    Scratch scratch;
    return key_of(&scratch, id).digest;
}

Entry pack(Pool *pool, int id, const Parts &parts) {
    std::vector<Bytes> bytes;
    bytes.reserve(parts.size());
    for (const std::string &part : parts) bytes.push_back(bytes_of(part));
    Entry entry;
    require(entry_pack(pool, key_of(pool, id), bytes.data(), bytes.size(), &entry));
    return entry;
}

static Parts strings_of(const Bytes *parts, size_t count) {
    Parts strings;
    for (size_t i = 0; i < count; i++)
        strings.emplace_back(reinterpret_cast<const char *>(parts[i].data), parts[i].size);
    return strings;
}

Status unpack(Pool *pool, const Entry &entry, Parts *parts) {
    Bytes *bytes;
    TRY(entry_unpack(pool, &entry, &bytes));
    *parts = strings_of(bytes, entry.part_count);
    return STATUS_OK;
}

CacheTest::CacheTest() {
    events.callback = record_event;
    events.user = &log;
    Settings settings = {};
    settings.given[SETTING_CACHE] = pool_string(&pool, path("cache").c_str());
    settings.given[SETTING_SHARED] = settings.given[SETTING_TRUSTED_KEYS] = "";
    settings.given[SETTING_CACHE_SIZE] = "";
    settings.given[SETTING_TIMEOUT] = "2m";
    require(cache_open(&pool, &settings, &events, &cache));
}

Status CacheTest::store(int id, const Parts &parts) {
    Scratch scratch;
    Cache own = cache;
    Entry entry = pack(&scratch, id, parts);
    return cache_store_local(&own, &entry);
}

Status CacheTest::find(int id, const Parts &expected) {
    Scratch scratch;
    Cache own = cache;
    const Digest key = digest_of_id(id);
    const Query query = {"program", &key, 1, {}, false, false, false};
    Hit hit;
    TRY(cache_find(&own, &scratch, &query, &hit));
    return strings_of(hit.parts, hit.entry.part_count) == expected
               ? STATUS_OK
               : FAILURE(STATUS_INVALID, "entry %d has a wrong byte", id);
}

Status CacheTest::remove(const std::function<bool(Digest)> &is_doomed) {
    Scratch scratch;
    const Database database = cache_local(&cache);
    Listing listing;
    TRY(local_list(&database, &scratch, &listing));
    for (size_t i = 0; i < listing.count; i++)
        listing.items[i].to_remove = is_doomed(listing.items[i].key);
    return local_remove(&database, &scratch, &listing);
}

Status CacheTest::verify() {
    const Database database = cache_local(&cache);
    return database_verify(&database);
}

uint64_t CacheTest::counter(Outcome outcome) {
    const Database database = cache_local(&cache);
    uint64_t totals[OUTCOME_COUNT];
    require(local_counters(&database, &pool, totals));
    return totals[outcome];
}

size_t CacheTest::row_count(RowKind kind) {
    const Database database = cache_local(&cache);
    Row *rows = nullptr;
    size_t count = 0;
    Body body = [&](MDB_txn *txn) {
        return row_scan(txn, &pool, {{static_cast<uint8_t>(kind)}, 1}, SIZE_MAX, &rows, &count);
    };
    require(database_read(&database, run_body, &body));
    return count;
}

void CacheTest::edit_row(Row row, const std::function<void(std::string &)> &edit) {
    const Database database = cache_local(&cache);
    Body body = [&](MDB_txn *txn) {
        Bytes held;
        std::string value = row_get(txn, row, &held) ? "" : string_of(held);
        edit(value);
        return row_put(txn, row, bytes_of(value));
    };
    require(database_write(&database, run_body, &body));
}

size_t CacheTest::event_count(const std::string &name, const std::string &text) const {
    size_t count = 0;
    for (const std::string &event : log)
        count += event.find('"' + name + '"') != std::string::npos &&
                 event.find(text) != std::string::npos;
    return count;
}
