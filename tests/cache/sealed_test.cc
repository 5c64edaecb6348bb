// Sealed files, and signatures in both tiers.
#include <malloc.h>

#include <cstring>

#include "tests/cache/fixture.h"

static const size_t TRAILER_BYTES = 184;

class Sealed : public CacheTest {
protected:
    Sealed() {
        // Enough rows for a branch page, and values both inside pages and overflowing them.
        for (size_t i = 0; i < 40; i++) parts.push_back(noise(i, i % 10 ? 300 : 6000));
    }

    Signer signer(const std::string &name) {
        PublicKey key;
        Signer made = {};
        EXPECT_OK(signer_create(&pool, path(name).c_str(), &key));
        EXPECT_OK(signer_load(&pool, path(name).c_str(), &made));
        return made;
    }

    std::string seal(Entry entry, const Signer *by = nullptr) {
        Bytes file = {};
        EXPECT_OK(sealed_write(&pool, &entry, by, &file));
        return string_of(file);
    }

    // STATUS_INVALID for a wrong byte.
    Status open(const std::string &file) {
        Pool scratch = {};
        Entry entry;
        Parts read;
        // A copy of the exact size lets the sanitizer see a read past the end.
        const Bytes exact = {
            static_cast<uint8_t *>(
                std::memcpy(pool_resize(&scratch, nullptr, file.size()), file.data(), file.size())),
            file.size()};
        Status status = sealed_read(&scratch, exact, digest_of_id(1), &cache.trust, &entry);
        if (!status) status = unpack(&scratch, entry, &read);
        pool_free(&scratch);
        return status || read == parts ? status : FAILURE(STATUS_INVALID, "a wrong byte");
    }

    void trust(const Signer &signer) {
        EXPECT_OK(trust_add(&pool, &cache.trust, signer.public_key));
    }

    Parts parts;
};

static void redo_checksum(std::string &bytes) {
    const size_t covered = bytes.size() - sizeof(Digest);
    std::memcpy(&bytes[covered], digest_of({bytes_of(bytes).data, covered}).bytes, sizeof(Digest));
}

// A third each: truncations, flips anywhere, and flips at the start of a page.
static std::string spoilt(std::string bytes, int seed) {
    Random random{static_cast<uint64_t>(seed)};
    size_t at = random.below(bytes.size());
    if (seed % 3 == 0) return bytes.substr(0, at);
    if (seed % 3 == 2) at = at / 4096 * 4096 + random.below(152);
    bytes[at] = static_cast<char>(bytes[at] ^ 1 << random.below(8));
    return bytes;
}

TEST_F(Sealed, HoldsOneKeysEntry) {
    EXPECT_OK(open(seal(pack(&pool, 1, parts))));
    EXPECT_FAILURE(open(seal(pack(&pool, 2, parts))), STATUS_CORRUPT, "another key");
    Entry renamed = pack(&pool, 2, parts);
    renamed.key.digest = digest_of_id(1);
    EXPECT_FAILURE(open(seal(renamed)), STATUS_CORRUPT, "another key");
    Entry partial = pack(&pool, 1, parts);
    partial.part_count--;
    EXPECT_FAILURE(open(seal(partial)), STATUS_CORRUPT, "a part is missing");
}

TEST_F(Sealed, RefusesThreeThousandTruncationsAndBitFlips) {
    const std::string sound = seal(pack(&pool, 1, parts));
    for (int seed = 0; seed < 3000; seed++)
        ASSERT_EQ(open(spoilt(sound, seed)), STATUS_CORRUPT) << seed;
    for (size_t at = sound.size() - TRAILER_BYTES; at < sound.size(); at++) {
        std::string file = sound;
        file[at] ^= 1;
        ASSERT_EQ(open(file), STATUS_CORRUPT) << at;
        ASSERT_EQ(open(sound.substr(0, at)), STATUS_CORRUPT) << at;
    }
    EXPECT_EQ(open(""), STATUS_CORRUPT);
    EXPECT_EQ(open(sound + '\0'), STATUS_CORRUPT);
}

// As if the damage were done in the writer's memory. What is accepted was hit in unused bytes.
TEST_F(Sealed, GivesNoWrongByteWhenTheChecksumCoversTheDamage) {
    const Signer ours = signer("ours");
    const std::string sound = seal(pack(&pool, 1, parts), &ours);
    const size_t end = sound.size() - TRAILER_BYTES;
    Trust only_ours = {};
    ASSERT_OK(trust_add(&pool, &only_ours, ours.public_key));
    int refused = 0;
    for (int seed = 0; seed < 3000; seed++) {
        std::string file = spoilt(sound.substr(0, end), seed) + sound.substr(end);
        redo_checksum(file);
        cache.trust = {};
        const Status status = open(file);
        ASSERT_TRUE(status == STATUS_OK || status == STATUS_CORRUPT) << seed << failure_message();
        refused += status == STATUS_CORRUPT;
        cache.trust = only_ours;
        ASSERT_TRUE(fails_with(open(file), STATUS_CORRUPT, "changed since it was signed")) << seed;
    }
    EXPECT_GT(refused, 2000);
}

TEST_F(Sealed, ARecordThatLiesGivesNoWrongByte) {
    const Entry sound = pack(&pool, 1, parts);
    for (size_t at = 0; at < sound.record.size - sizeof(Digest); at += 7) {
        std::string record = string_of(sound.record);
        record[at] = static_cast<char>(record[at] ^ 1 << at % 8);
        redo_checksum(record);
        Entry entry = sound;
        entry.record = bytes_of(record);
        const Status status = open(seal(entry));
        ASSERT_TRUE(status == STATUS_OK || status == STATUS_CORRUPT) << at << failure_message();
    }
}

TEST_F(Sealed, BytesDependOnTheEntryAlone) {
    const Signer ours = signer("ours");
    for (size_t i = 0; i < 300; i++) parts.push_back(noise(i, i * 41));
    const std::string first = seal(pack(&pool, 1, parts), &ours);
    for (const int filling : {0x11, 0xa5})
        EXPECT_EQ(finish(spawn([&] {
                      mallopt(M_PERTURB, filling);
                      return seal(pack(&pool, 1, parts), &ours) != first;
                  })),
                  0);
}

// Signatures that have been made hold only while this holds.
TEST_F(Sealed, TheFormatHasNotChanged) {
    const std::string key = write("key", "megaaot-secret-key-" + std::string(64, '1') + "\n");
    Signer fixed;
    ASSERT_OK(signer_load(&pool, key.c_str(), &fixed));
    const std::string file = seal(pack(&pool, 1, parts), &fixed);
    EXPECT_EQ(file.substr(file.size() - 24, 8), "MEGAAOTS");
    EXPECT_STREQ(digest_hex(digest_of(bytes_of(file))).text, "09f429c8892fd6d6d046b4258f0f75bd");
}

TEST_F(Sealed, TrustAdmitsOnlyItsKeys) {
    const Signer ours = signer("ours"), second = signer("second"), other = signer("other");
    const Entry entry = pack(&pool, 1, parts);
    EXPECT_OK(open(seal(entry, &other)));
    trust(ours);
    trust(second);
    EXPECT_OK(open(seal(entry, &ours)));
    EXPECT_OK(open(seal(entry, &second)));
    EXPECT_FAILURE(open(seal(entry)), STATUS_CORRUPT, "it is not signed");
    EXPECT_FAILURE(open(seal(entry, &other)), STATUS_CORRUPT,
                   public_key_text(other.public_key.bytes).text);
    std::string renamed = seal(entry, &other);
    std::memcpy(&renamed[renamed.size() - TRAILER_BYTES], ours.public_key.bytes, 32);
    redo_checksum(renamed);
    EXPECT_FAILURE(open(renamed), STATUS_CORRUPT, "changed since it was signed");
}

TEST_F(Sealed, TrustIsCheckedBeforeAnythingIsParsed) {
    std::string file = seal(pack(&pool, 1, parts));
    file.replace(0, 8192, 8192, 'x');
    redo_checksum(file);
    ASSERT_OK(store(1));
    edit_row(row_of(ROW_RECORD, digest_of_id(1)), [](std::string &value) { value = "x"; });
    EXPECT_FAILURE(open(file), STATUS_CORRUPT, "no valid LMDB header");
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "cut short");
    trust(signer("ours"));
    EXPECT_FAILURE(open(file), STATUS_CORRUPT, "it is not signed");
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "it is not signed");
}

TEST_F(Sealed, TheLocalTierAdmitsOnlyWhatATrustedKeySigned) {
    const Signer ours = signer("ours"), other = signer("other");
    trust(ours);
    cache.signer = &other;
    ASSERT_OK(store(1));
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "not a trusted key");
    cache.signer = &ours;
    ASSERT_OK(store(1));
    EXPECT_OK(find(1));

    const Entry stored = pack(&pool, 1, parts_of(1)), altered = pack(&pool, 1, parts);
    edit_row(row_of(ROW_PART, stored.parts[1].address),
             [&](std::string &value) { value = string_of(altered.parts[1].stored); });
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "a part has changed since it was signed");
    edit_row(row_of(ROW_RECORD, digest_of_id(1)),
             [&](std::string &value) { value = string_of(altered.record); });
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "it has changed since it was signed");

    cache.signer = nullptr;
    ASSERT_OK(store(1));
    EXPECT_FAILURE(find(1), STATUS_CORRUPT, "it is not signed");
}

TEST_F(Sealed, ASignatureSurvivesTheLocalTierAndFitsNoOtherEntry) {
    const Signer ours = signer("ours");
    const std::string file = seal(pack(&pool, 1, parts), &ours);
    trust(ours);
    const Database database = cache_local(&cache);
    Entry read, copied;
    ASSERT_OK(sealed_read(&pool, bytes_of(file), digest_of_id(1), &cache.trust, &read));
    const Trust anyone = {};
    ASSERT_OK(local_put(&database, &anyone, &read, 1));
    ASSERT_OK(local_get(&database, &pool, digest_of_id(1), &cache.trust, &copied));
    EXPECT_TRUE(seal(copied) == file);

    Entry other = pack(&pool, 2, parts);
    other.signature = copied.signature;
    Bytes unused;
    EXPECT_FAILURE(sealed_write(&pool, &other, nullptr, &unused), STATUS_CORRUPT, "--sign");
    Signature swapped = copied.signature;
    std::memcpy(swapped.of_file, swapped.of_record, sizeof swapped.of_file);
    EXPECT_FALSE(signature_holds(&swapped, SIGNED_FILE, copied.record));
}
