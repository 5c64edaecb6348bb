#include "aot/manifest/syntax/expression.h"

#include <string.h>

#include "aot/manifest/syntax/expression_tree.h"
#include "base/suggest.h"

// This also bounds the depth of every recursion here.
enum { TERMS_MAX = 256 };

static const char *const function_names[] = {"ceil_div", "min", "max", NULL};
// From MULTIPLY on.
static const char *const operator_names[] = {
    "*", "/", "%", "+", "-", "==", "!=", "<=", ">=", "<", ">", "and", "or"};

static Status make(Cursor *cursor, Expression made, const Expression **out) {
    made.start = made.left && made.operation > MAX ? made.left->start : made.place;
    NEED(*out = pool_copy(cursor->pool, &made, sizeof made));
    return STATUS_OK;
}

static Status make_literal(Cursor *cursor, Place place, Value value, const Expression **out) {
    return make(cursor, (Expression){.operation = LITERAL, .place = place, .literal = value}, out);
}

static Status parse_sum(Cursor *cursor, const Expression **out);
static Status parse_any(Cursor *cursor, const Expression **out);

static Status count_terms(Cursor *cursor, int terms) {
    cursor->terms += terms;
    if (cursor->terms <= TERMS_MAX) return STATUS_OK;
    return MISTAKE(cursor_place(cursor), "an expression can have at most %d terms", TERMS_MAX);
}

Derived *derived_find(const DerivedValues *values, const char *name) {
    return values ? (Derived *)named_or_null(NAMED(values->items, values->count), name) : NULL;
}

// Limits the text that derived values expand to, since the revision spells each use out.
static Status count_bytes(Cursor *cursor, size_t bytes) {
    cursor->derived->expanded += bytes;
    if (cursor->derived->expanded <= DOCUMENT_TEXT_MAX) return STATUS_OK;
    return MISTAKE(cursor_place(cursor),
                   "the uses of derived values can stand for at most %d MiB of text",
                   DOCUMENT_TEXT_MAX >> 20);
}

Status derived_read(Cursor *cursor, Derived *derived) {
    if (derived->value) {
        TRY(count_bytes(cursor, derived->bytes));
        return count_terms(cursor, derived->terms);
    }
    if (derived->is_open)
        return MISTAKE(derived->item->place, "'%s' is derived from itself", derived->name);
    Cursor inner = *cursor;
    const Expression *value = NULL;
    TRY(item_expect(derived->item, ITEM_SCALAR, "a derived value"));
    inner.scalar = derived->item;
    inner.at = derived->item->text;
    derived->is_open = true;
    const size_t before = cursor->derived->expanded;
    TRY(count_bytes(cursor, strlen(inner.at)));
    TRY(parse_any(&inner, &value));
    TRY(cursor_expect_end(&inner));
    derived->value = value;
    derived->bytes = cursor->derived->expanded - before;
    derived->terms = inner.terms - cursor->terms;
    cursor->terms = inner.terms;
    return STATUS_OK;
}

static Status parse_string(Cursor *cursor, Place place, const Expression **out) {
    const char *start = cursor->at + 1, *end = strchr(start, *cursor->at);
    if (!end) return MISTAKE(place, "this string has no closing quote");
    const char *text = pool_copy(cursor->pool, start, (size_t)(end - start));
    NEED(text);
    cursor->at = end + 1;
    return make_literal(cursor, place, value_string(text), out);
}

static Status parse_number(Cursor *cursor, Place place, const Expression **out) {
    const char *start = cursor->at, *end = start;
    const bool hex = start[0] == '0' && (start[1] | 0x20) == 'x';
    while (name_length(end) || *end == '.' ||
           (!hex && (*end == '-' || *end == '+') && (end[-1] | 0x20) == 'e'))
        end++;
    const char *text = pool_copy(cursor->pool, start, (size_t)(end - start));
    NEED(text);
    if (!value_looks_numeric(text))
        return MISTAKE(
            place, "'%s' is not a number; write one like 12, 0.5 or 1e-4, with no suffix", text);
    Value value;
    TRY(at_place(place, value_parse(text, &value)));
    cursor->at = end;
    return make_literal(cursor, place, value, out);
}

static Status parse_call(Cursor *cursor, Place place, const char *name, const Expression **out) {
    uint32_t index;
    TRY(choice_find(place, "function", name, function_names, &index));
    TRY(parse_sum(cursor, out));
    TRY(cursor_expect(cursor, ','));
    do {
        Expression call = {.operation = CEIL_DIV + (int)index, .place = place, .left = *out};
        TRY(parse_sum(cursor, &call.right));
        TRY(make(cursor, call, out));
    } while (strcmp(name, "ceil_div") != 0 && cursor_accept(cursor, ','));
    return cursor_expect(cursor, ')');
}

static Status parse_name(Cursor *cursor, Place place, const Expression **out) {
    const char *name = "";
    TRY(cursor_name(cursor, "a number or a name", &name));
    if (cursor_accept(cursor, '(')) return parse_call(cursor, place, name, out);
    // One of Triton's types, such as tl.bfloat16, is a string that needs no quotes.
    if (strcmp(name, "tl") == 0 && cursor_accept(cursor, '.')) {
        TRY(cursor_name(cursor, "one of Triton's types", &name));
        NEED(name = pool_format(cursor->pool, "tl.%s", name));
        return make_literal(cursor, place, value_string(name), out);
    }
    const Field *field = field_find(cursor->fields, cursor->field_count, name);
    if (field)
        return make(cursor,
                    (Expression){.operation = NAME,
                                 .place = place,
                                 .name = name,
                                 .field = (size_t)(field - cursor->fields)},
                    out);
    Derived *derived = derived_find(cursor->derived, name);
    if (derived) {
        TRY(derived_read(cursor, derived));
        *out = derived->value;
        return STATUS_OK;
    }
    Value value;
    TRY(value_parse(name, &value));
    if (value.type == VALUE_BOOL) return make_literal(cursor, place, value, out);
    Suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < cursor->field_count; i++)
        suggestion_offer(&suggestion, cursor->fields[i].name);
    if (cursor->derived)
        suggestion_offer_all(&suggestion, NAMED(cursor->derived->items, cursor->derived->count));
    return SUGGESTING(&suggestion, MISTAKE(place, "there is no dim or config value '%s'", name));
}

static Status parse_unary(Cursor *cursor, const Expression **out) {
    const Place place = cursor_place(cursor);
    TRY(count_terms(cursor, 1));
    if (*cursor->at == '\'' || *cursor->at == '"') return parse_string(cursor, place, out);
    if (cursor_accept(cursor, '+')) return parse_unary(cursor, out);
    if (cursor_accept(cursor, '-')) {
        TRY(parse_unary(cursor, out));
        return make(cursor, (Expression){.operation = NEGATE, .place = place, .left = *out}, out);
    }
    if (cursor_accept(cursor, '(')) {
        TRY(parse_any(cursor, out));
        return cursor_expect(cursor, ')');
    }
    return is_digit(*cursor->at) || *cursor->at == '.' ? parse_number(cursor, place, out)
                                                       : parse_name(cursor, place, out);
}

// Accepts one of the operators from `first` to `last`, and starts its node.
static bool accept_operator(Cursor *cursor, int first, int last, Expression *binary) {
    binary->place = cursor_place(cursor);
    for (binary->operation = first; binary->operation <= last; binary->operation++)
        if (cursor_accept_word(cursor, operator_names[binary->operation - MULTIPLY])) return true;
    return false;
}

// Parses operands with those operators between them, which bind from the left.
static Status parse_chain(Cursor *cursor, int first, int last,
                          Status (*operand)(Cursor *, const Expression **),
                          const Expression **out) {
    TRY(operand(cursor, out));
    for (Expression binary = {0}; accept_operator(cursor, first, last, &binary);) {
        binary.left = *out;
        TRY(operand(cursor, &binary.right));
        TRY(make(cursor, binary, out));
    }
    return STATUS_OK;
}

static Status parse_product(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, MULTIPLY, REMAINDER, parse_unary, out);
}

static Status parse_sum(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, ADD, SUBTRACT, parse_product, out);
}

static Status parse_negation(Cursor *cursor, const Expression **out) {
    const Place place = cursor_place(cursor);
    if (!field_find(cursor->fields, cursor->field_count, "not") &&
        cursor_accept_word(cursor, "not")) {
        TRY(count_terms(cursor, 1));
        TRY(parse_negation(cursor, out));
        return make(cursor, (Expression){.operation = NOT, .place = place, .left = *out}, out);
    }
    TRY(parse_sum(cursor, out));
    Expression comparison = {.left = *out};
    if (accept_operator(cursor, EQUAL, MORE, &comparison)) {
        TRY(parse_sum(cursor, &comparison.right));
        return make(cursor, comparison, out);
    }
    if (*cursor->at && strchr("=&|", *cursor->at))
        return cursor_unexpected(cursor, "==, `and` or `or`");
    return STATUS_OK;
}

static Status parse_all(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, AND, AND, parse_negation, out);
}

static Status parse_any(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, OR, OR, parse_all, out);
}

Status condition_parse(Cursor *cursor, const Expression **expression) {
    cursor->terms = 0;
    return parse_any(cursor, expression);
}

Status expression_parse(Cursor *cursor, const Expression **expression) {
    cursor->terms = 0;
    return parse_sum(cursor, expression);
}

Place expression_place(const Expression *expression) { return expression->start; }

void expression_write(Text *text, const Expression *expression) {
    const int operation = expression->operation;
    if (operation == LITERAL) value_write(text, expression->literal);
    if (operation == NAME) text_add(text, expression->name);
    if (!expression->left) return;
    if (operation == NEGATE) text_add(text, "-");
    if (operation == NOT) text_add(text, "not");
    if (operation >= CEIL_DIV && operation <= MAX)
        text_add(text, function_names[operation - CEIL_DIV]);
    text_add(text, "(");
    expression_write(text, expression->left);
    if (operation > MAX)
        text_format(text, operation >= EQUAL ? " %s " : "%s", operator_names[operation - MULTIPLY]);
    else if (expression->right)
        text_add(text, ",");
    if (expression->right) expression_write(text, expression->right);
    text_add(text, ")");
}
