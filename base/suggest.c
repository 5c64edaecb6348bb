#include "base/suggest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/unicode.h"

enum { COMPARED_MAX = 64 };

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

// Edits between two names. Case is ignored, and swapping neighbours counts as one.
static size_t distance(const char *a, const char *b) {
    const size_t rows = strnlen(a, COMPARED_MAX), columns = strnlen(b, COMPARED_MAX);
    unsigned char cost[COMPARED_MAX + 1][COMPARED_MAX + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i && j) {
                best = cost[i - 1][j - 1] + ((a[i - 1] | 0x20) != (b[j - 1] | 0x20));
                best = least(best, least(cost[i - 1][j], cost[i][j - 1]) + 1);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = least(best, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[rows][columns];
}

void suggestion_offer(Suggestion *suggestion, const char *name) {
    const size_t edits = distance(suggestion->wanted, name);
    if (!suggestion->nearest || edits < suggestion->distance) {
        suggestion->nearest = name;
        suggestion->distance = edits;
    }
    const size_t used = strlen(suggestion->choices);
    snprintf(suggestion->choices + used, sizeof suggestion->choices - used, "%s%s",
             suggestion->offered++ ? ", " : "", name);
}

void suggestion_explain(const Suggestion *suggestion) {
    const EscapedText wanted = utf8_escaped(suggestion->wanted, SIZE_MAX);
    if (strstr(wanted.text, "\\u")) failure_append(" (that is, '%s')", wanted.text);
    if (!suggestion->nearest) return;
    const int too_many = strlen(suggestion->choices) + 1 == sizeof suggestion->choices;
    if (suggestion->distance <= (strlen(suggestion->wanted) + 2) / 3 || too_many)
        failure_append("; did you mean '%s'?", suggestion->nearest);
    else
        failure_append("; the choices are %s", suggestion->choices);
}

void suggest_from(const char *wanted, const char *const *names) {
    Suggestion suggestion = {.wanted = wanted};
    for (; *names; names++) suggestion_offer(&suggestion, *names);
    suggestion_explain(&suggestion);
}

int name_index(const char *const *names, const char *name) {
    for (int i = 0; names[i]; i++)
        if (strcmp(names[i], name) == 0) return i;
    return -1;
}

void suggestion_offer_all(Suggestion *suggestion, NamedArray array) {
    for (size_t i = 0; i < array.count; i++)
        suggestion_offer(suggestion,
                         *(const char *const *)((const char *)array.items + i * array.size));
}

int named_compare(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

const void *named_or_null(NamedArray array, const char *name) {
    if (array.count == 0) return NULL;
    return bsearch((const void *)&name, array.items, array.count, array.size, named_compare);
}

Status named_find(NamedArray array, const char *what, const char *name, size_t *index) {
    const char *found = named_or_null(array, name);
    if (found) {
        *index = (size_t)(found - (const char *)array.items) / array.size;
        return STATUS_OK;
    }
    Suggestion suggestion = {.wanted = name};
    suggestion_offer_all(&suggestion, array);
    return SUGGESTING(&suggestion, FAILURE(STATUS_INVALID, "there is no %s '%s'", what, name));
}
