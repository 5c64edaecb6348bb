// The manifest's one expression grammar.
//
//     condition  = all {"or" all}
//     all        = negation {"and" negation}
//     negation   = "not" negation | sum [("==" | "!=" | "<=" | ">=" | "<" | ">") sum]
//     sum        = product {("+" | "-") product}
//     product    = unary {("*" | "/" | "%") unary}
//     unary      = ("-" | "+") unary | number | string | name | "(" condition ")"
//                | function "(" sum {"," sum} ")" | "tl." name
#ifndef AOT_MANIFEST_EXPRESSION_H
#define AOT_MANIFEST_EXPRESSION_H

#include "aot/manifest/cursor.h"

typedef struct Expression Expression;

// A name for an expression, which takes its place wherever it is used.
typedef struct Derived {
    const char *name;
    const Item *item;
    const Expression *value; // NULL until it has been read
    int terms;
    size_t bytes; // of its text, and that of those that it names
    bool is_open; // it is being read
} Derived;

typedef struct DerivedValues {
    Derived *items; // in order of name
    size_t count;
    size_t expanded; // the bytes that all their uses so far stand for
} DerivedValues;

// Reads it, and those that it names, unless that has been done. Its terms count as the cursor's.
Status derived_read(Cursor *cursor, Derived *derived);
Derived *derived_find(const DerivedValues *values, const char *name);

// A sum, for where a '>' may follow, and a condition, for everywhere else.
Status expression_parse(Cursor *cursor, const Expression **expression);
Status condition_parse(Cursor *cursor, const Expression **expression);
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
Status expression_truth(const Expression *expression, const Field *fields, const char *what,
                        bool *truth);
// An integer or a float.
Status expression_real(const Expression *expression, const Field *fields, const char *what,
                       double least, double most, double *real);

#endif
