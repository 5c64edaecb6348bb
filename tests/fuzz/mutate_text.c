#include "tests/fuzz/mutate_text.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    size_t at, size;
} Span;

static bool belongs(uint8_t c, bool to_line) {
    return to_line ? c != '\n' : isalnum(c) || c == '_';
}

// The word or line around a random place.
static Span pick(const uint8_t *text, size_t size, bool line, unsigned *seed) {
    size_t start = (size_t)rand_r(seed) % (size + 1), end = start;
    while (start > 0 && belongs(text[start - 1], line)) start--;
    while (end < size && belongs(text[end], line)) end++;
    return (Span){start, end - start};
}

size_t mutate_text(uint8_t *text, size_t size, size_t room, unsigned seed) {
    enum { COPY_WORD, COPY_LINE, DELETE_LINE, CHANGE_COUNT };
    const int change = rand_r(&seed) % CHANGE_COUNT;
    const Span to = pick(text, size, change != COPY_WORD, &seed),
               from =
                   change == DELETE_LINE ? (Span){0} : pick(text, size, change != COPY_WORD, &seed);
    uint8_t copy[256];
    if (from.size > sizeof copy || size - to.size + from.size > room) return size;
    memcpy(copy, text + from.at, from.size);
    memmove(text + to.at + from.size, text + to.at + to.size, size - to.at - to.size);
    memcpy(text + to.at, copy, from.size);
    return size - to.size + from.size;
}
