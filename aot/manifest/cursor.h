// Reads the words and symbols of one of a manifest's scalars.
#ifndef AOT_MANIFEST_CURSOR_H
#define AOT_MANIFEST_CURSOR_H

#include "base/document.h"
#include "bundle/key.h"

typedef struct {
    Pool *pool;
    const Item *scalar;
    const char *at;
    // The names that expressions can use. Evaluating takes the same fields, in the same order.
    const Field *fields;
    size_t field_count;
    struct DerivedValues *derived; // or NULL
    int terms;                     // in the expression being read
} Cursor;

// Each skips spaces first.
Place cursor_place(Cursor *cursor);
bool cursor_is_at(Cursor *cursor, char symbol);
bool cursor_accept(Cursor *cursor, char symbol);
// A whole name, or some symbols.
bool cursor_accept_word(Cursor *cursor, const char *word);
Status cursor_expect(Cursor *cursor, char symbol);
Status cursor_expect_end(Cursor *cursor);
Status cursor_name(Cursor *cursor, const char *what, const char **name);
// Always fails, saying what is there instead.
Status cursor_unexpected(Cursor *cursor, const char *expected);

static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
// Of the run of letters, digits and '_'.
size_t name_length(const char *at);
bool is_identifier(const char *name);

#endif
