// The nodes of an expression's tree. Only the parser and the evaluator look inside one.
#ifndef AOT_MANIFEST_SYNTAX_EXPRESSION_TREE_H
#define AOT_MANIFEST_SYNTAX_EXPRESSION_TREE_H

#include "base/document.h"

// An arithmetic operator is its own character, such as '+'. These are the other operations.
enum { LITERAL = 1, NAME, NEGATE, NOT, CEIL_DIV, MIN, MAX };
enum { EQUAL = 128, UNEQUAL, AT_MOST, AT_LEAST, LESS, MORE, AND, OR };

struct Expression {
    int operation;
    Place place, start;
    Value literal;
    const char *name;
    size_t field;
    const struct Expression *left, *right;
};

#endif
