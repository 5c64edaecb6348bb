#include "cache/entry/signature.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/secret.h"

enum { KEY_BYTES = 32, KEY_FILE_BYTES_MAX = 1 << 20 };

// What is signed. The label keeps a signature of one thing from passing for the other.
typedef struct {
    char label[16];
    Fingerprint fingerprint;
} Statement;

static Statement statement_of(SignedThing thing, Bytes bytes) {
    Statement statement = {.fingerprint = fingerprint_of(bytes)};
    memcpy(statement.label, thing == SIGNED_RECORD ? "megaaot record 1" : "megaaot sealed 1",
           sizeof statement.label);
    return statement;
}

static Status start_sodium(void) {
    return sodium_init() < 0 ? FAILURE(STATUS_ENVIRONMENT, "libsodium could not start") : STATUS_OK;
}

static bool parse_key(const char *text, const char *prefix, uint8_t *key) {
    return strncmp(text, prefix, strlen(prefix)) == 0 &&
           hex_parse(text + strlen(prefix), key, KEY_BYTES);
}

PublicKeyText public_key_text(const uint8_t *key) {
    PublicKeyText text = {PUBLIC_KEY_PREFIX};
    hex_format(key, KEY_BYTES, text.text + strlen(PUBLIC_KEY_PREFIX));
    return text;
}

Status trust_add(Pool *pool, Trust *trust, PublicKey key) {
    TRY(start_sodium());
    APPEND(pool, trust->keys, trust->count, key);
    return STATUS_OK;
}

// Cuts the next line off `rest` and returns its first word, which is "" for a comment.
static const char *next_word(char **rest) {
    char *line = strsep(rest, "\n");
    line += strspn(line, " \t");
    line[strcspn(line, " \t#")] = '\0';
    return line;
}

static Status read_key_file(Pool *pool, const char *path, char **text) {
    const char *contents;
    TRY(file_read_text(pool, path, KEY_FILE_BYTES_MAX, &contents));
    NEED(*text = pool_string(pool, contents));
    return STATUS_OK;
}

static Status trust_file(Pool *pool, const char *path, Trust *trust) {
    char *rest;
    TRY(read_key_file(pool, path, &rest));
    const size_t before = trust->count;
    for (int line = 1; rest; line++) {
        const char *word = next_word(&rest);
        PublicKey key;
        if (parse_key(word, PUBLIC_KEY_PREFIX, key.bytes))
            TRY(trust_add(pool, trust, key));
        else if (word[0]) // never quoted: it may be a secret
            return FAILURE(
                STATUS_INVALID,
                "%s:%d: this is not a public key; use the .pub file that `megaaot keygen` wrote",
                path, line);
    }
    return trust->count > before ? STATUS_OK
                                 : FAILURE(STATUS_INVALID, "%s holds no public key", path);
}

static Status trust_item(Pool *pool, const char *item, Trust *trust) {
    PublicKey key;
    if (parse_key(item, PUBLIC_KEY_PREFIX, key.bytes)) return trust_add(pool, trust, key);
    if (strstr(item, SECRET_KEY_PREFIX) && access(item, F_OK) != 0)
        return FAILURE(STATUS_INVALID, "it holds a secret key; give the public one");
    if (secret_is_likely(item))
        return FAILURE(
            STATUS_INVALID,
            "an item is neither a file nor a public key, and isn't shown in case it is a "
            "secret; a public key is " PUBLIC_KEY_PREFIX
            " and 64 hex digits, and ':' separates keys");
    if (strncmp(item, PUBLIC_KEY_PREFIX, strlen(PUBLIC_KEY_PREFIX)) == 0 && access(item, F_OK) != 0)
        return FAILURE(STATUS_INVALID,
                       "'%s' is neither a file nor a key; a key is " PUBLIC_KEY_PREFIX
                       " and 64 hex digits, and ':' separates keys",
                       item);
    return trust_file(pool, item, trust);
}

Status trust_load(Pool *pool, const Settings *settings, Trust *trust) {
    *trust = (Trust){0};
    const char **items;
    size_t count;
    Status status = settings_list(pool, settings, SETTING_TRUSTED_KEYS, &items, &count);
    for (size_t i = 0; !status && i < count; i++) status = trust_item(pool, items[i], trust);
    if (!status && count == 0 && settings_get(settings, SETTING_TRUSTED_KEYS))
        status = FAILURE(STATUS_INVALID, "it names no key");
    if (status) failure_prefix("MEGAAOT_TRUSTED_KEYS: ");
    return status;
}

bool signature_is_present(const Signature *signature) {
    return !sodium_is_zero(signature->signer, sizeof signature->signer);
}

bool signature_holds(const Signature *signature, SignedThing thing, Bytes bytes) {
    const Statement statement = statement_of(thing, bytes);
    return crypto_sign_verify_detached(
               thing == SIGNED_RECORD ? signature->of_record : signature->of_file,
               (const uint8_t *)&statement, sizeof statement, signature->signer) == 0;
}

Status trust_check(const Trust *trust, const Signature *signature, SignedThing thing, Bytes bytes) {
    if (trust->count == 0) return STATUS_OK;
    if (!signature_is_present(signature))
        return FAILURE(STATUS_CORRUPT, "it is not signed, and only signed entries are trusted");
    for (size_t i = 0; i < trust->count; i++) {
        if (memcmp(trust->keys[i].bytes, signature->signer, KEY_BYTES) != 0) continue;
        return signature_holds(signature, thing, bytes)
                   ? STATUS_OK
                   : FAILURE(STATUS_CORRUPT, "it has changed since it was signed");
    }
    return FAILURE(STATUS_CORRUPT, "it is signed by %s, which is not a trusted key",
                   public_key_text(signature->signer).text);
}

Status trust_check_parts(const Trust *trust, const Entry *entry) {
    for (size_t i = 0; trust->count && i < entry->part_count; i++) {
        const Part *part = &entry->parts[i];
        if (memcmp(fingerprint_of(part->stored).bytes, part->fingerprint.bytes,
                   FINGERPRINT_BYTES) != 0)
            return FAILURE(STATUS_CORRUPT, "a part has changed since it was signed");
    }
    return STATUS_OK;
}

static Status write_new_file(const char *path, mode_t mode, const char *line) {
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0 && errno == EEXIST)
        return FAILURE(STATUS_INVALID,
                       "%s exists, and a key is never overwritten; choose another name", path);
    if (descriptor < 0) return SYSTEM_FAILURE(errno, "cannot create %s", path);
    Status status = file_write_open(descriptor, path, bytes_of_string(line));
    if (!status) status = file_write_open(descriptor, path, bytes_of_string("\n"));
    if (!status && fsync(descriptor) != 0) status = SYSTEM_FAILURE(errno, "cannot write %s", path);
    close(descriptor);
    if (status) unlink(path);
    return status;
}

Status signer_create(Pool *pool, const char *path, PublicKey *public_key) {
    TRY(start_sodium());
    const char *public_path = pool_format(pool, "%s.pub", path);
    NEED(public_path);
    uint8_t seed[KEY_BYTES], secret[crypto_sign_SECRETKEYBYTES];
    char line[sizeof SECRET_KEY_PREFIX + 2 * sizeof seed] = SECRET_KEY_PREFIX;
    randombytes_buf(seed, sizeof seed);
    crypto_sign_seed_keypair(public_key->bytes, secret, seed);
    hex_format(seed, sizeof seed, line + strlen(SECRET_KEY_PREFIX));
    TRY(write_new_file(path, 0600, line));
    const Status status =
        write_new_file(public_path, 0644, public_key_text(public_key->bytes).text);
    if (status) unlink(path);
    return status;
}

Status signer_load(Pool *pool, const char *path, Signer *signer) {
    TRY(start_sodium());
    if (secret_is_likely(path))
        return FAILURE(
            STATUS_INVALID,
            "there is no such file; give the path of the secret key's file, not the key itself");
    char *rest;
    TRY(read_key_file(pool, path, &rest));
    uint8_t seed[KEY_BYTES];
    if (!parse_key(next_word(&rest), SECRET_KEY_PREFIX, seed))
        return FAILURE(
            STATUS_INVALID,
            "%s is not a secret key; use the file without .pub that `megaaot keygen` wrote", path);
    crypto_sign_seed_keypair(signer->public_key.bytes, signer->secret, seed);
    return STATUS_OK;
}

bool signer_has_signed(const Signer *signer, const Signature *signature) {
    return memcmp(signer->public_key.bytes, signature->signer, KEY_BYTES) == 0;
}

void signer_sign(const Signer *signer, SignedThing thing, Bytes bytes, Signature *signature) {
    const Statement statement = statement_of(thing, bytes);
    memcpy(signature->signer, signer->public_key.bytes, sizeof signature->signer);
    crypto_sign_detached(thing == SIGNED_RECORD ? signature->of_record : signature->of_file, NULL,
                         (const uint8_t *)&statement, sizeof statement, signer->secret);
}
