#include "base/unicode.h"

#include <string.h>

size_t utf8_length(const char *at) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t lead = (uint8_t)at[0];
    if (lead < 0x80) return 1;
    if (lead < 0xc0 || lead >= 0xf8) return 0;
    const size_t length = 2 + (lead >= 0xe0) + (lead >= 0xf0);
    uint32_t code = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80) return 0;
        code = code << 6 | (at[i] & 0x3f);
    }
    const bool surrogate = code >= 0xd800 && code < 0xe000;
    return code < smallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

uint32_t utf8_code(const char *at) {
    const size_t length = utf8_length(at);
    if (length <= 1) return length ? (uint8_t)at[0] : 0;
    uint32_t code = (uint8_t)at[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) code = code << 6 | (at[i] & 0x3f);
    return code;
}

bool utf8_is_valid(const char *string) {
    for (size_t length; *string; string += length) {
        length = utf8_length(string);
        if (length == 0) return false;
    }
    return true;
}

static void write_utf8(Text *text, uint32_t code) {
    const int length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    uint8_t bytes[4];
    for (int i = length - 1; i > 0; i--, code >>= 6) bytes[i] = 0x80 | (code & 0x3f);
    bytes[0] = (uint8_t)(length == 1 ? code : 0xf00U >> length | code);
    text_write(text, bytes, (size_t)length);
}

static Status from_utf16(Pool *pool, Bytes saved, bool big_endian, Bytes *utf8) {
    Text text = {.pool = pool};
    uint32_t high = 0;
    bool broken = saved.size % 2;
    for (size_t at = 0; at < saved.size && !broken; at += 2) {
        const uint32_t unit =
            (uint32_t)saved.data[at + !big_endian] << 8 | saved.data[at + big_endian];
        broken = (unit >= 0xdc00 && unit < 0xe000) != (high != 0);
        if (unit >= 0xd800 && unit < 0xdc00) {
            high = unit;
        } else if (!broken) {
            write_utf8(&text, high ? 0x10000 + ((high & 0x3ff) << 10 | (unit & 0x3ff)) : unit);
            high = 0;
        }
    }
    if (broken || high) return FAILURE(STATUS_INVALID, "it is malformed UTF-16; save it as UTF-8");
    return text_to_bytes(&text, utf8);
}

Status unicode_normalise(Pool *pool, Bytes saved, const char **text) {
    if (saved.size >= 2) {
        // Without a mark, a first character in ASCII gives the byte order away.
        const uint8_t a = saved.data[0], b = saved.data[1];
        if ((a == 0xff && b == 0xfe) || (a && !b))
            TRY(from_utf16(pool, saved, false, &saved));
        else if ((a == 0xfe && b == 0xff) || (!a && b))
            TRY(from_utf16(pool, saved, true, &saved));
    }
    if (saved.size && memchr(saved.data, 0, saved.size))
        return FAILURE(STATUS_INVALID, "it holds zero bytes; save it as UTF-8 text");
    const size_t mark = saved.size >= 3 && memcmp(saved.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    char *copy = pool_copy(pool, saved.data + mark, saved.size - mark);
    NEED(copy);
    *text = copy;
    char *to = strchr(copy, '\r');
    if (!to) return STATUS_OK;
    for (const char *from = to; *from; from++) {
        if (*from != '\r')
            *to++ = *from;
        else if (from[1] != '\n')
            *to++ = '\n';
    }
    *to = '\0';
    return STATUS_OK;
}
