#include "base/json_strings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unicode/utf16.h>
#include <yaml.h>

#include "base/unicode.h"

enum { UNIT_BYTES = sizeof "\\ud83d" - 1 };

// The UTF-16 unit of an escape such as \ud83d, or 0.
static uint32_t unit_at(const char *at) {
    char digits[5] = {0};
    if (at[0] != '\\' || at[1] != 'u') return 0;
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)at[2 + i])) return 0;
        digits[i] = at[2 + i];
    }
    return (uint32_t)strtoul(digits, NULL, 16);
}

// The character of a surrogate pair that starts here, or 0.
static uint32_t pair_at(const char *at) {
    const uint32_t high = unit_at(at), low = high ? unit_at(at + UNIT_BYTES) : 0;
    return U16_IS_LEAD(high) && U16_IS_TRAIL(low) ? U16_GET_SUPPLEMENTARY(high, low) : 0;
}

// The character that starts here, if JSON allows it unescaped and YAML doesn't. Otherwise 0.
static uint32_t special_at(const char *at) {
    const int32_t code = utf8_first(at).code;
    const bool is_special = (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029 ||
                            code == 0xfffe || code == 0xffff;
    return is_special ? (uint32_t)code : 0;
}

static bool needs_mending(const char *text) {
    while (*text && !pair_at(text) && !special_at(text)) text++;
    return *text;
}

// Writes the string from `at` to `end`. Returns how many columns shorter its pairs have become.
static int mend_string(Text *mended, const char *at, const char *end) {
    int saved = 0;
    while (at < end) {
        const uint32_t pair = pair_at(at), special = special_at(at);
        size_t length = at[0] == '\\' && at[1] == '\\' ? 2 : 1;
        if (pair) {
            text_format(mended, "\\U%08x", pair);
            length = (size_t)2 * UNIT_BYTES;
            saved += 2;
        } else if (special) {
            text_format(mended, "\\u%04x", special);
            length = utf8_first(at).size;
        } else {
            text_write(mended, at, length);
        }
        at += length;
    }
    return saved;
}

// A copy that libyaml can scan, and in which each character is one byte, so that its marks are
// offsets into the text.
static char *masked_copy(Pool *pool, const char *text) {
    char *copy = pool_string(pool, text);
    for (char *at = copy; at && *at; at++) {
        if ((unsigned char)*at >= 0x7f) *at = 'x';
        if (U16_IS_SURROGATE(unit_at(at))) at[2] = '0';
    }
    return copy;
}

// Only the scanner can tell a double-quoted string from a quote in a comment or in other text.
static Status mend_strings(yaml_parser_t *scanner, const char *text, int depth_max, Text *mended) {
    const char *done = text;
    // Stop where the parser will, since the scanner's time grows with the square of the depth.
    for (int depth = 0; depth <= depth_max + 1;) {
        yaml_token_t token;
        if (!yaml_parser_scan(scanner, &token)) break;
        const yaml_token_type_t type = token.type;
        if (type == YAML_SCALAR_TOKEN &&
            token.data.scalar.style == YAML_DOUBLE_QUOTED_SCALAR_STYLE) {
            const char *start = text + token.start_mark.index, *end = text + token.end_mark.index;
            text_write(mended, done, (size_t)(start - done));
            text_format(mended, "%*s", mend_string(mended, start, end), "");
            done = end;
        }
        yaml_token_delete(&token);
        if (type == YAML_STREAM_END_TOKEN) {
            text_add(mended, done);
            return STATUS_OK;
        }
        depth += type == YAML_FLOW_SEQUENCE_START_TOKEN || type == YAML_FLOW_MAPPING_START_TOKEN;
        depth -=
            depth && (type == YAML_FLOW_SEQUENCE_END_TOKEN || type == YAML_FLOW_MAPPING_END_TOKEN);
    }
    if (scanner->error == YAML_MEMORY_ERROR) return NO_MEMORY();
    // The text has a mistake, and the scanner reads ahead. The parser must meet that mistake, and
    // not a pair that comes before it.
    mend_string(mended, done, done + strlen(done));
    return STATUS_OK;
}

Status json_strings_mend(Pool *pool, const char *text, int depth_max, const char **mended) {
    *mended = text;
    if (!needs_mending(text)) return STATUS_OK;
    const char *masked = masked_copy(pool, text);
    yaml_parser_t scanner;
    Text result = {.pool = pool};
    NEED(masked);
    NEED(yaml_parser_initialize(&scanner));
    yaml_parser_set_input_string(&scanner, (const unsigned char *)masked, strlen(masked));
    const Status status = mend_strings(&scanner, text, depth_max, &result);
    yaml_parser_delete(&scanner);
    return status ? status : text_to_string(&result, mended);
}
