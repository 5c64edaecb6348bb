// An expression as it is read by expression.c, for evaluate.c.
#ifndef AOT_MANIFEST_EXPRESSION_TREE_H
#define AOT_MANIFEST_EXPRESSION_TREE_H

#include "aot/manifest/expression.h"

// The rest of the operations are their own characters.
enum { LITERAL = 1, NAME, NEGATE, NOT, CEIL_DIV, MIN, MAX };
enum { EQUAL = 128, UNEQUAL, AT_MOST, AT_LEAST, LESS, MORE, AND, OR };

struct Expression {
    int operation;
    Place place, start;
    Value literal;
    const char *name;
    size_t field;
    const Expression *left, *right;
};

#endif
