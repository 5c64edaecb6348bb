#include "aot/compile/scan.h"

#include <string.h>

typedef struct {
    Pool *pool;
    const char *text, *at;
    Mention *mentions;
    size_t count;
} Scanner;

size_t scan_word(const char *at) {
    size_t length = 0;
    for (char c; (c = at[length]); length++)
        if (!(((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || (c >= '0' && c <= '9') || c == '_'))
            break;
    return length;
}

static bool word_is(const char *at, const char *word) {
    return strncmp(at, word, strlen(word)) == 0 && !scan_word(at + strlen(word));
}

// Skips spaces, comments and continued lines, but not the end of a line.
static const char *skip_blank(const char *at) {
    for (;;) {
        at += strspn(at, " \t\f\v");
        if (at[0] == '\\' && at[1] == '\n') {
            at += 2;
        } else if (at[0] == '/' && at[1] == '*') {
            const char *end = strstr(at + 2, "*/");
            at = end ? end + 2 : at + strlen(at);
        } else if (at[0] == '/' && at[1] == '/') {
            do at = strchrnul(at + 1, '\n');
            while (*at && at[-1] == '\\');
        } else {
            return at;
        }
    }
}

// An unclosed literal ends with its line: text under `#if 0` needn't be well formed.
static const char *skip_literal(const char *at) {
    const char quote = *at++;
    for (; *at && *at != quote && *at != '\n'; at++) at += at[0] == '\\' && at[1];
    return at + (*at == quote);
}

static const char *skip_raw_literal(const char *at) {
    const size_t length = strcspn(at + 1, "( \n");
    for (const char *end = at + 1 + length; length <= 16 && (end = strchr(end, ')')); end++)
        if (strncmp(end + 1, at + 1, length) == 0 && end[1 + length] == '"')
            return end + 2 + length;
    return skip_literal(at);
}

static Status add(Scanner *scanner, Mention mention) {
    APPEND(scanner->pool, scanner->mentions, scanner->count, mention);
    return STATUS_OK;
}

// Adds the mention, and moves past the name, if a header's name stands at `at`.
static Status read_header(Scanner *scanner, const char *at, Mention mention) {
    if (*at != '"' && *at != '<') return STATUS_OK;
    const size_t length = strcspn(at + 1, *at == '"' ? "\"\n" : ">\n");
    if (length == 0 || at[1 + length] == '\n' || !at[1 + length]) return STATUS_OK;
    NEED(mention.name = pool_copy(scanner->pool, at + 1, length));
    mention.quoted = *at == '"';
    mention.start = (size_t)(at - scanner->text);
    mention.end = mention.start + length + 2;
    if (mention.kind == MENTION_HEADER) scanner->at = scanner->text + mention.end;
    return add(scanner, mention);
}

// Reads MACRO or MACRO(argument), and moves `at` past it.
static Status read_macro(Scanner *scanner, const char **at, Mention *mention) {
    NEED(mention->macro = pool_copy(scanner->pool, *at, scan_word(*at)));
    *at += strlen(mention->macro);
    if (**at != '(') return STATUS_OK;
    *at = skip_blank(*at + 1);
    NEED(mention->argument = pool_copy(scanner->pool, *at, strcspn(*at, ") \t\n")));
    *at = skip_blank(*at + strlen(mention->argument));
    *at += **at == ')';
    return STATUS_OK;
}

// Adds the mention if all that is left of the line could be part of a path.
static Status read_part(Scanner *scanner, const char *at, Mention mention) {
    const char *end = at;
    while (scan_word(end) || (*end && strchr("/.-", *end) && skip_blank(end) == end))
        end += scan_word(end) ? scan_word(end) : 1;
    const char next = *skip_blank(end);
    if (end == at || mention.argument || (next && next != '\n')) return STATUS_OK;
    mention.kind = MENTION_PART;
    NEED(mention.name = pool_copy(scanner->pool, at, (size_t)(end - at)));
    return add(scanner, mention);
}

// The compiler might open a file for this directive, and there is no telling which.
static Status add_unfollowed(Scanner *scanner, const char *hash, const char *end) {
    return add(scanner, (Mention){.kind = MENTION_COMPUTED,
                                  .start = (size_t)(hash - scanner->text),
                                  .end = (size_t)(end - scanner->text),
                                  .macro = "this directive"});
}

// Starts at '#' or its other spelling, "%:".
static Status read_directive(Scanner *scanner) {
    const char *hash = scanner->at, *word = skip_blank(hash + (*hash == '#' ? 1 : 2)),
               *at = skip_blank(word + scan_word(word));
    scanner->at++;
    if (word_is(word, "define") && scan_word(at)) {
        Mention mention = {.kind = MENTION_MACRO};
        TRY(read_macro(scanner, &at, &mention));
        at = skip_blank(at);
        return (*at == '"' || *at == '<' ? read_header : read_part)(scanner, at, mention);
    }
    const size_t length = scan_word(word);
    const bool is_split = length && length < strlen("include") &&
                          strncmp(word, "include", length) == 0 && word[length] == '\\' &&
                          scan_word(at);
    if (is_split || word_is(word, "include_next"))
        return add_unfollowed(scanner, hash, word + length);
    if (!word_is(word, "include")) return STATUS_OK;
    if (!scan_word(at)) {
        TRY(read_header(scanner, at, (Mention){.kind = MENTION_HEADER}));
        return scanner->at > at ? STATUS_OK : add_unfollowed(scanner, hash, word + length);
    }
    Mention mention = {.kind = MENTION_COMPUTED, .start = (size_t)(hash - scanner->text)};
    TRY(read_macro(scanner, &at, &mention));
    mention.end = (size_t)(at - scanner->text);
    scanner->at = at;
    return add(scanner, mention);
}

// The name is the first word before a '(' that isn't an attribute such as __launch_bounds__.
static Status read_kernel(Scanner *scanner) {
    for (const char *at = scanner->at; *at && *at != ';' && *at != '{' && at < scanner->at + 512;) {
        const size_t length = scan_word(at);
        if (length && at[length + strspn(at + length, " \t\n")] == '(' &&
            strncmp(at, "__", 2) != 0) {
            Mention mention = {.kind = MENTION_KERNEL,
                               .name = pool_copy(scanner->pool, at, length)};
            NEED(mention.name);
            return add(scanner, mention);
        }
        at += length ? length : 1;
    }
    return STATUS_OK;
}

static Status read_word(Scanner *scanner) {
    const char *word = scanner->at;
    const size_t length = scan_word(word);
    scanner->at += length;
    if (*word >= '0' && *word <= '9') {
        while (*scanner->at == '\'' && scan_word(scanner->at + 1))
            scanner->at += 1 + scan_word(scanner->at + 1);
    } else if (*scanner->at == '"' && length <= 3 && word[length - 1] == 'R') {
        scanner->at = skip_raw_literal(scanner->at);
    } else if (word[0] == '_' && word_is(word, "__global__")) {
        return read_kernel(scanner);
    } else if (word[0] == '_' &&
               (word_is(word, "__has_include") || word_is(word, "__has_include_next")) &&
               *skip_blank(scanner->at) == '(') {
        const char *name = skip_blank(skip_blank(scanner->at) + 1);
        const size_t start = (size_t)(word - scanner->text);
        if (!word_is(word, "__has_include") || (*name != '"' && *name != '<'))
            return add(scanner,
                       (Mention){.kind = MENTION_PROBE, .start = start, .end = start + length});
        return read_header(scanner, name, (Mention){.kind = MENTION_HEADER});
    }
    return STATUS_OK;
}

Status scan_source(Pool *pool, const char *text, Mention **mentions, size_t *count) {
    Scanner scanner = {.pool = pool, .text = text, .at = skip_blank(text)};
    for (bool starts_line = true; *scanner.at; scanner.at = skip_blank(scanner.at)) {
        const char next = *scanner.at;
        if (starts_line && (next == '#' || (next == '%' && scanner.at[1] == ':')))
            TRY(read_directive(&scanner));
        else if (next == '"' || next == '\'')
            scanner.at = skip_literal(scanner.at);
        else if (scan_word(scanner.at))
            TRY(read_word(&scanner));
        else
            scanner.at++;
        starts_line = next == '\n';
    }
    *mentions = scanner.mentions;
    *count = scanner.count;
    return STATUS_OK;
}
