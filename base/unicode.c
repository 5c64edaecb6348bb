#include "base/unicode.h"

#include <stdio.h>
#include <string.h>
#include <unicode/utf16.h>
#include <unicode/utf8.h>
#include <unistd.h>

static bool starts_with(Bytes bytes, const char *mark) {
    return bytes.size >= strlen(mark) && memcmp(bytes.data, mark, strlen(mark)) == 0;
}

static Status from_utf16(Pool *pool, bool is_big_endian, Bytes *bytes) {
    const size_t count = bytes->size / 2;
    uint16_t *units = pool_copy(pool, bytes->data, bytes->size);
    uint8_t *utf8 = pool_alloc(pool, count, 3); // one unit makes 3 bytes at most, and a pair 4
    NEED(units && utf8);
    if (is_big_endian) swab(bytes->data, units, (ssize_t)bytes->size);
    bool is_malformed = bytes->size % 2;
    size_t size = 0;
    for (size_t at = 0; at < count;) {
        UChar32 code;
        U16_NEXT(units, at, count, code);
        U8_APPEND_UNSAFE(utf8, size, code);
        is_malformed |= U_IS_SURROGATE(code);
    }
    *bytes = (Bytes){utf8, size};
    return is_malformed ? FAILURE(STATUS_INVALID, "it is malformed UTF-16; save it as UTF-8")
                        : STATUS_OK;
}

static void end_lines_with_lf(char *text) {
    char *to = strchrnul(text, '\r');
    for (const char *from = to; *from; from++) {
        if (*from != '\r')
            *to++ = *from;
        else if (from[1] != '\n')
            *to++ = '\n';
    }
    *to = '\0';
}

Status unicode_normalise(Pool *pool, Bytes saved, const char **text) {
    const bool is_big_endian = starts_with(saved, "\xfe\xff");
    if (is_big_endian || starts_with(saved, "\xff\xfe"))
        TRY(from_utf16(pool, is_big_endian, &saved));
    if (saved.size && memchr(saved.data, 0, saved.size))
        return FAILURE(STATUS_INVALID, "it holds zero bytes, as UTF-32 does, and UTF-16 with no "
                                       "byte order mark; save it as UTF-8 text");
    const size_t mark = starts_with(saved, "\ufeff") ? 3 : 0;
    char *copy = pool_copy(pool, saved.data + mark, saved.size - mark);
    NEED(copy);
    end_lines_with_lf(copy);
    *text = copy;
    return STATUS_OK;
}

Utf8Character utf8_first(const char *string) {
    int32_t size = 0;
    UChar32 code;
    // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): inside ICU's macro
    U8_NEXT(string, size, -1, code); // a length of -1 stands for a C string
    return (Utf8Character){code, code < 0 ? 1 : (size_t)size};
}

bool utf8_is_valid(const char *string) {
    for (Utf8Character next; *string; string += next.size) {
        next = utf8_first(string);
        if (next.code < 0) return false;
    }
    return true;
}

EscapedText utf8_escaped(const char *string, size_t size) {
    EscapedText shown = {""};
    char *to = shown.text;
    for (size_t at = 0; at < size && string[at];) {
        const size_t room = sizeof shown.text - (size_t)(to - shown.text);
        if (room < sizeof "\\U0010ffff...") {
            snprintf(to, room, "...");
            break;
        }
        const Utf8Character next = utf8_first(string + at);
        if (next.code < 0)
            to += snprintf(to, room, "\\x%02x", (uint8_t)string[at]);
        else if (next.code == '\n')
            to += snprintf(to, room, "\\n");
        else if (next.code < ' ' || next.code > '~')
            to += snprintf(to, room, next.code > 0xffff ? "\\U%08x" : "\\u%04x", next.code);
        else
            *to++ = string[at];
        at += next.size;
    }
    return shown;
}
