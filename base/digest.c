#include "base/digest.h"

#include <string.h>
#include <xxhash.h>

Digest digest_of(Bytes bytes) {
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data, bytes.size));
    Digest digest;
    memcpy(digest.bytes, canonical.digest, sizeof digest.bytes);
    return digest;
}

bool digest_equal(Digest a, Digest b) { return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0; }

DigestHex digest_hex(Digest digest) {
    DigestHex hex;
    hex_format(digest.bytes, sizeof digest.bytes, hex.text);
    return hex;
}

bool digest_parse(const char *hex, Digest *digest) {
    return hex_parse(hex, digest->bytes, sizeof digest->bytes);
}

void hex_format(const uint8_t *bytes, size_t size, char *hex) {
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < size; i++) {
        hex[2 * i] = digits[bytes[i] >> 4];
        hex[2 * i + 1] = digits[bytes[i] & 15];
    }
    hex[2 * size] = '\0';
}

static int nibble(char digit) { return digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10; }

bool hex_parse(const char *hex, uint8_t *bytes, size_t size) {
    if (strspn(hex, "0123456789abcdefABCDEF") != 2 * size || hex[2 * size]) return false;
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(nibble(hex[2 * i]) << 4 | nibble(hex[2 * i + 1]));
    return true;
}
