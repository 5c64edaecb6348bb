#include "aot/prototype/ptx_tokens.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool is_word_character(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '$' || c == '%' || c == '.';
}

static const char *skip_blanks(const char *at) {
    for (;;) {
        while (isspace((unsigned char)*at)) at++;
        if (at[0] != '/' || (at[1] != '/' && at[1] != '*')) return at;
        const char *closing = at[1] == '/' ? "\n" : "*/", *end = strstr(at + 2, closing);
        at = end ? end + strlen(closing) : at + strlen(at);
    }
}

bool ptx_next(PtxToken *token) {
    const char *start = skip_blanks(token->text + token->length), *end = start;
    while (is_word_character(*end) || (end > start && end[0] == ':' && end[1] == ':'))
        end += *end == ':' ? 2 : 1;
    if (*start == '"') end += 1 + strcspn(start + 1, "\"\n");
    if (*end && (end == start || *start == '"')) end++;
    *token = (PtxToken){start, (size_t)(end - start)};
    return token->length > 0;
}

bool ptx_find(PtxToken *token, const char *text) {
    while (ptx_next(token))
        if (ptx_is(*token, text)) return true;
    return false;
}

bool ptx_is(PtxToken token, const char *text) {
    return strlen(text) == token.length && memcmp(token.text, text, token.length) == 0;
}

bool ptx_has(PtxToken token, const char *part) {
    for (size_t start = 0, end = 0; end <= token.length; end++) {
        if (end < token.length && token.text[end] != '.' && token.text[end] != ':') continue;
        if (ptx_is((PtxToken){token.text + start, end - start}, part)) return true;
        start = end + 1;
    }
    return false;
}

bool ptx_is_name(PtxToken token) {
    const char first = token.text[0];
    return token.length && is_word_character(first) && first != '.' &&
           !isdigit((unsigned char)first);
}

uint64_t ptx_number(PtxToken token) {
    return isdigit((unsigned char)token.text[0]) ? strtoull(token.text, NULL, 0) : 0;
}
