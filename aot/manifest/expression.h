// The manifest's one expression grammar, and the cursor that reads it out of a scalar.
//
//     sum     = product {("+" | "-") product}
//     product = unary {("*" | "/" | "%") unary}
//     unary   = ("-" | "+") unary | number | name | "(" sum ")" | function "(" sum {"," sum} ")"
#ifndef AOT_MANIFEST_EXPRESSION_H
#define AOT_MANIFEST_EXPRESSION_H

#include "base/document.h"
#include "bundle/key.h"

typedef struct Expression Expression;

typedef struct {
    Pool *pool;
    const Item *scalar;
    const char *at;
    // The names that expressions can use. Evaluating takes the same fields, in the same order.
    const Field *fields;
    size_t field_count;
    int terms; // in the expression being read
} Cursor;

// Each skips spaces first.
Place cursor_place(Cursor *cursor);
bool cursor_accept(Cursor *cursor, char symbol);
Status cursor_expect(Cursor *cursor, char symbol);
Status cursor_expect_end(Cursor *cursor);
Status cursor_name(Cursor *cursor, const char *what, const char **name);

bool is_identifier(const char *name);

Status expression_parse(Cursor *cursor, const Expression **expression);
Place expression_place(const Expression *expression);
// One spelling for all the ways to write it.
void expression_write(Text *text, const Expression *expression);

// What a value is, for a message about its type.
const char *value_kind(Value value);

// Integers divide as in C. With `exact`, a division that would drop a remainder is a mistake.
Status expression_evaluate(const Expression *expression, const Field *fields, bool exact,
                           Value *value);
Status expression_integer(const Expression *expression, const Field *fields, const char *what,
                          int64_t least, int64_t most, int64_t *integer);
// An integer or a float.
Status expression_real(const Expression *expression, const Field *fields, const char *what,
                       double least, double most, double *real);

#endif
