#include "tests/fuzz/mutate.h"

#include <ctype.h>
#include <string.h>

#include "tests/fuzz/coverage.h"

typedef struct {
    size_t at, size;
} Span;

// SplitMix64.
static uint64_t next(Mutant *mutant) {
    uint64_t z = mutant->random += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

size_t mutant_below(Mutant *mutant, size_t limit) { return limit ? next(mutant) % limit : 0; }

static Bytes own(const Mutant *mutant) { return (Bytes){mutant->data, mutant->size}; }

static Bytes part(Bytes bytes, Span span) { return (Bytes){bytes.data + span.at, span.size}; }

// `with` must lie outside the mutant.
static void replace(Mutant *mutant, Span span, Bytes with) {
    if (mutant->size - span.size + with.size > MUTANT_BYTES_MAX) return;
    uint8_t *at = mutant->data + span.at;
    if (with.size != span.size)
        memmove(at + with.size, at + span.size, mutant->size - span.at - span.size);
    if (with.size) memcpy(at, with.data, with.size);
    mutant->size += with.size - span.size;
}

// Binary files are mostly padding, so this looks for a place near a byte that isn't zero.
static Span pick(Mutant *mutant, Bytes bytes, size_t size) {
    size_t at = mutant_below(mutant, bytes.size);
    for (int i = 0; i < 64 && bytes.size && !bytes.data[at]; i++)
        at = mutant_below(mutant, bytes.size);
    if (mutant_below(mutant, 3) == 0) at = (at + mutant_below(mutant, 16)) % (bytes.size + 1);
    return (Span){at, size < bytes.size - at ? size : bytes.size - at};
}

static bool in_word(uint8_t c) { return isalnum(c) || c == '_'; }

static bool in_line(uint8_t c) { return c != '\n'; }

static bool in_clause(uint8_t c) { return !strchr(",:(){}[]\n", c); }

static Span widen(Bytes bytes, Span span, bool (*belongs)(uint8_t)) {
    size_t end = span.at + span.size;
    while (span.at && belongs(bytes.data[span.at - 1])) span.at--;
    while (end < bytes.size && belongs(bytes.data[end])) end++;
    return (Span){span.at, end - span.at};
}

static Span pick_lines(Mutant *mutant, Bytes bytes) {
    const size_t more = mutant_below(mutant, 3) ? 0 : mutant_below(mutant, 200);
    Span span = widen(bytes, pick(mutant, bytes, more), in_line);
    span.size += span.at + span.size < bytes.size;
    return span;
}

static Span pick_number(Mutant *mutant) {
    Span span = pick(mutant, own(mutant), 0);
    while (span.at < mutant->size && !isdigit(mutant->data[span.at])) span.at++;
    return widen(own(mutant), span, in_word);
}

static void use_comparison(Mutant *mutant, bool of_strings, bool is_text) {
    const Comparison *pair = coverage_comparison(next(mutant), of_strings);
    if (!pair) return;
    const size_t side = mutant_below(mutant, 2);
    const Bytes from = {pair->bytes[side], pair->sizes[side]},
                to = {pair->bytes[!side], pair->sizes[!side]};
    Span span = pick(mutant, own(mutant), is_text ? 0 : to.size);
    const uint8_t *found =
        memmem(mutant->data + span.at, mutant->size - span.at, from.data, from.size);
    if (!found) found = memmem(mutant->data, mutant->size, from.data, from.size);
    if (found) span = (Span){(size_t)(found - mutant->data), from.size};
    replace(mutant, span, to);
}

static void change_text(Mutant *mutant, Bytes donor) {
    static const char *const numbers[] = {"0",
                                          "1",
                                          "2",
                                          "3",
                                          "7",
                                          "8",
                                          "16",
                                          "17",
                                          "33",
                                          "255",
                                          "256",
                                          "1025",
                                          "65536",
                                          "-1",
                                          "0.5",
                                          "1e-4",
                                          "1e308",
                                          "1e-320",
                                          "-0.0",
                                          "1_0",
                                          "0x10",
                                          "1048577",
                                          "2147483647",
                                          "2147483648",
                                          "4294967296",
                                          "17592186044416",
                                          "9223372036854775807",
                                          "(-9223372036854775807 - 1)",
                                          "18446744073709551616"};
    static const char *const symbols[] = {"[",        "]",
                                          "{",        "}",
                                          "(",        ")",
                                          ",",        ":",
                                          ": ",       "- ",
                                          "\n",       "  ",
                                          "\t",       "\r\n",
                                          "\"",       "'",
                                          "#",        "&a ",
                                          "*a",       "<<: ",
                                          "!!str ",   "~",
                                          "null",     "[]",
                                          "{}",       "\"\"",
                                          "\\",       "\\\n",
                                          "/*",       "*/",
                                          ".",        "[0]",
                                          "[:]",      "[1:2]",
                                          "^T",       " * ",
                                          " / ",      " % ",
                                          " + ",      " - ",
                                          " < ",      " == ",
                                          " and ",    "not ",
                                          "true",     "\xef\xbb\xbf",
                                          "\xff\xfe", "\xc3\xa9",
                                          "\xf0\x9f"};
    const Bytes text = own(mutant);
    const Span point = pick(mutant, text, 0), theirs = pick(mutant, donor, 0);
    const Bytes symbol = bytes_of_string(symbols[mutant_below(mutant, LENGTH(symbols))]);
    const Span word = widen(text, point, in_word), lines = pick_lines(mutant, text);
    const Bytes their_lines = part(donor, pick_lines(mutant, donor));
    switch (mutant_below(mutant, 12)) {
    case 0:
    case 1: {
        const char *number = numbers[mutant_below(mutant, LENGTH(numbers))];
        replace(mutant, pick_number(mutant), bytes_of_string(number));
        break;
    }
    case 2:
    case 3: replace(mutant, word, part(donor, widen(donor, theirs, in_word))); break;
    case 4:
        replace(mutant, widen(text, point, in_clause),
                part(donor, widen(donor, theirs, in_clause)));
        break;
    case 5: replace(mutant, lines, (Bytes){0}); break;
    case 6: replace(mutant, (Span){lines.at, 0}, their_lines); break;
    case 7: replace(mutant, lines, their_lines); break;
    case 8: replace(mutant, (Span){word.at + word.size, 0}, symbol); break;
    case 9: replace(mutant, widen(text, point, in_clause), symbol); break;
    default: use_comparison(mutant, true, true);
    }
}

static void change_bytes(Mutant *mutant, Bytes donor) {
    const size_t width = (size_t)1 << mutant_below(mutant, 4), run = 1 + mutant_below(mutant, 64);
    Span field = pick(mutant, own(mutant), width);
    if (mutant_below(mutant, 2)) field.at -= field.at % width;
    uint64_t value = 0;
    memcpy(&value, mutant->data + field.at, field.size);
    const Bytes theirs = part(donor, pick(mutant, donor, run));
    switch (mutant_below(mutant, 16)) {
    case 0:
    case 1: value ^= UINT64_C(1) << mutant_below(mutant, 8 * width); break;
    case 2:
    case 3:
    case 4: value += mutant_below(mutant, 17) - 8; break;
    case 5:
    case 6: value = mutant_below(mutant, 8) - 2; break;
    case 7:
        value = (UINT64_C(1) << mutant_below(mutant, 8 * width)) - mutant_below(mutant, 2);
        break;
    case 8: value = next(mutant); break;
    case 9:
        value = mutant->size - field.at * mutant_below(mutant, 2) - mutant_below(mutant, 64);
        break;
    case 10: replace(mutant, pick(mutant, own(mutant), theirs.size), theirs); return;
    case 11: replace(mutant, (Span){field.at, 0}, theirs); return;
    case 12:
        replace(mutant, pick(mutant, own(mutant), run < 8 ? SIZE_MAX : run), (Bytes){0});
        return;
    default: use_comparison(mutant, mutant_below(mutant, 4) == 0, false); return;
    }
    memcpy(mutant->data + field.at, &value, field.size);
}

void mutate(Mutant *mutant, bool is_text, Bytes parent, Bytes donor) {
    mutant->size = 0;
    replace(mutant, (Span){0, 0}, parent);
    // Most changes spoil an input, so few at a time get furthest.
    do {
        const Bytes from = mutant_below(mutant, 2) ? parent : donor;
        (is_text && mutant_below(mutant, 10) ? change_text : change_bytes)(mutant, from);
    } while (mutant_below(mutant, 5) < 2);
}
