#include "aot/manifest/expression.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/suggest.h"

// This also bounds the depth of every recursion here.
enum { TERMS_MAX = 256 };

// The rest of the operations are their own characters.
enum { LITERAL = 1, NAME, NEGATE, CEIL_DIV, MIN, MAX };

static const char *const function_names[] = {"ceil_div", "min", "max", NULL};

struct Expression {
    int operation;
    Place place, start;
    Value literal;
    const char *name;
    size_t field;
    const Expression *left, *right;
};

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

static size_t name_length(const char *at) {
    size_t length = 0;
    while (((at[length] | 0x20) >= 'a' && (at[length] | 0x20) <= 'z') || at[length] == '_' ||
           is_digit(at[length]))
        length++;
    return length;
}

bool is_identifier(const char *name) {
    return name[0] && !is_digit(name[0]) && !name[name_length(name)];
}

Place cursor_place(Cursor *cursor) {
    cursor->at += strspn(cursor->at, " \t\n");
    return item_place_at(cursor->scalar, (size_t)(cursor->at - cursor->scalar->text));
}

bool cursor_accept(Cursor *cursor, char symbol) {
    cursor_place(cursor);
    if (*cursor->at != symbol) return false;
    cursor->at++;
    return true;
}

static Status unexpected(Cursor *cursor, const char *expected) {
    const Place place = cursor_place(cursor);
    if (*cursor->at) return MISTAKE(place, "expected %s, and found '%.20s'", expected, cursor->at);
    return MISTAKE(place,
                   "expected %s, but '%.60s' ends here; inside YAML's [ ] or { }, quote a value "
                   "that has commas",
                   expected, cursor->scalar->text);
}

Status cursor_expect(Cursor *cursor, char symbol) {
    return cursor_accept(cursor, symbol) ? STATUS_OK
                                         : unexpected(cursor, (char[]){'\'', symbol, '\'', '\0'});
}

Status cursor_expect_end(Cursor *cursor) {
    cursor_place(cursor);
    return *cursor->at ? unexpected(cursor, "nothing more") : STATUS_OK;
}

Status cursor_name(Cursor *cursor, const char *what, const char **name) {
    cursor_place(cursor);
    const size_t length = name_length(cursor->at);
    if (length == 0 || is_digit(*cursor->at)) return unexpected(cursor, what);
    NEED(*name = pool_copy(cursor->pool, cursor->at, length));
    cursor->at += length;
    return STATUS_OK;
}

static Status make(Cursor *cursor, Expression made, const Expression **out) {
    made.start = made.left && made.operation > MAX ? made.left->start : made.place;
    NEED(*out = pool_copy(cursor->pool, &made, sizeof made));
    return STATUS_OK;
}

static Status parse_sum(Cursor *cursor, const Expression **out);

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
    return make(cursor, (Expression){.operation = LITERAL, .place = place, .literal = value}, out);
}

static Status parse_call(Cursor *cursor, Place place, const char *name, const Expression **out) {
    int index = 0;
    while (function_names[index] && strcmp(function_names[index], name) != 0) index++;
    if (!function_names[index]) {
        const Status status = MISTAKE(place, "there is no function '%s'", name);
        suggest_from(name, function_names);
        return status;
    }
    TRY(parse_sum(cursor, out));
    TRY(cursor_expect(cursor, ','));
    do {
        Expression call = {.operation = CEIL_DIV + index, .place = place, .left = *out};
        TRY(parse_sum(cursor, &call.right));
        TRY(make(cursor, call, out));
    } while (CEIL_DIV + index != CEIL_DIV && cursor_accept(cursor, ','));
    return cursor_expect(cursor, ')');
}

static Status parse_name(Cursor *cursor, Place place, const Expression **out) {
    const char *name = "";
    TRY(cursor_name(cursor, "a number or a name", &name));
    if (cursor_accept(cursor, '(')) return parse_call(cursor, place, name, out);
    const Field *field = field_find(cursor->fields, cursor->field_count, name);
    if (field)
        return make(cursor,
                    (Expression){.operation = NAME,
                                 .place = place,
                                 .name = name,
                                 .field = (size_t)(field - cursor->fields)},
                    out);
    Value value;
    TRY(value_parse(name, &value));
    if (value.type == VALUE_BOOL)
        return make(cursor, (Expression){.operation = LITERAL, .place = place, .literal = value},
                    out);
    Suggestion suggestion = {.wanted = name};
    for (size_t i = 0; i < cursor->field_count; i++)
        suggestion_offer(&suggestion, cursor->fields[i].name);
    const Status status = MISTAKE(place, "there is no dim or config value '%s'", name);
    suggestion_explain(&suggestion);
    return status;
}

static Status parse_unary(Cursor *cursor, const Expression **out) {
    const Place place = cursor_place(cursor);
    if (++cursor->terms > TERMS_MAX)
        return MISTAKE(place, "an expression can have at most %d terms", TERMS_MAX);
    if (cursor_accept(cursor, '+')) return parse_unary(cursor, out);
    if (cursor_accept(cursor, '-')) {
        TRY(parse_unary(cursor, out));
        return make(cursor, (Expression){.operation = NEGATE, .place = place, .left = *out}, out);
    }
    if (cursor_accept(cursor, '(')) {
        TRY(parse_sum(cursor, out));
        return cursor_expect(cursor, ')');
    }
    return is_digit(*cursor->at) || *cursor->at == '.' ? parse_number(cursor, place, out)
                                                       : parse_name(cursor, place, out);
}

static Status parse_chain(Cursor *cursor, const char *operators,
                          Status (*operand)(Cursor *, const Expression **),
                          const Expression **out) {
    TRY(operand(cursor, out));
    for (;;) {
        Expression binary = {.place = cursor_place(cursor), .left = *out};
        if (!*cursor->at || !strchr(operators, *cursor->at)) return STATUS_OK;
        binary.operation = (unsigned char)*cursor->at++;
        TRY(operand(cursor, &binary.right));
        TRY(make(cursor, binary, out));
    }
}

static Status parse_product(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, "*/%", parse_unary, out);
}

static Status parse_sum(Cursor *cursor, const Expression **out) {
    return parse_chain(cursor, "+-", parse_product, out);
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
    if (operation >= CEIL_DIV && operation <= MAX)
        text_add(text, function_names[operation - CEIL_DIV]);
    text_add(text, "(");
    expression_write(text, expression->left);
    if (expression->right) {
        text_format(text, "%c", operation <= MAX ? ',' : operation);
        expression_write(text, expression->right);
    }
    text_add(text, ")");
}

static Status apply_to_integers(const Expression *expression, int64_t a, int64_t b, bool exact,
                                Value *value) {
    const int operation = expression->operation;
    int64_t result = 0;
    bool overflow = false;
    switch (operation) {
    case '+': overflow = __builtin_add_overflow(a, b, &result); break;
    case NEGATE:
    case '-': overflow = __builtin_sub_overflow(a, b, &result); break;
    case '*': overflow = __builtin_mul_overflow(a, b, &result); break;
    case MIN: result = a < b ? a : b; break;
    case MAX: result = a > b ? a : b; break;
    default:
        if (b == 0) return MISTAKE(expression->place, "this divides by zero");
        overflow = a == INT64_MIN && b == -1;
        if (overflow) break;
        if (operation == '/' && exact && a % b)
            return MISTAKE(expression->place,
                           "%" PRId64 " / %" PRId64
                           " would drop its remainder; make one side a float, as in 1.0 * a / b",
                           a, b);
        result = operation == '%' ? a % b
                                  : a / b + (operation == CEIL_DIV && a % b && (a < 0) == (b < 0));
    }
    *value = value_int(result);
    return overflow ? MISTAKE(expression->place, "this overflows a 64-bit integer") : STATUS_OK;
}

static Status apply_to_floats(const Expression *expression, double a, double b, Value *value) {
    double result;
    switch (expression->operation) {
    case '+': result = a + b; break;
    case '-': result = a - b; break;
    case NEGATE: result = -b; break;
    case '*': result = a * b; break;
    case MIN: result = fmin(a, b); break;
    case MAX: result = fmax(a, b); break;
    case '/':
        if (b == 0) return MISTAKE(expression->place, "this divides by zero");
        result = a / b;
        break;
    default: return MISTAKE(expression->place, "%% and ceil_div take integers, not floats");
    }
    *value = value_float(result);
    return isfinite(result) ? STATUS_OK : MISTAKE(expression->place, "this overflows a float");
}

const char *value_kind(Value value) {
    if (value.type == VALUE_STRING && value_looks_numeric(value.string))
        return "a string (drop the quotes around its value)";
    return value_type_name(value.type);
}

static Status operand(const Expression *expression, const Field *fields, bool exact, Value *value) {
    TRY(expression_evaluate(expression, fields, exact, value));
    if (value->type == VALUE_INT || value->type == VALUE_FLOAT) return STATUS_OK;
    return MISTAKE(expression->start, "this is %s, and arithmetic takes numbers",
                   value_kind(*value));
}

Status expression_evaluate(const Expression *expression, const Field *fields, bool exact,
                           Value *value) {
    if (!expression->left) {
        *value = expression->operation == LITERAL ? expression->literal
                                                  : fields[expression->field].value;
        return STATUS_OK;
    }
    // Negating is subtracting from zero.
    Value a = value_int(0), b;
    if (expression->right) TRY(operand(expression->left, fields, exact, &a));
    TRY(operand(expression->right ? expression->right : expression->left, fields, exact, &b));
    if (a.type == VALUE_INT && b.type == VALUE_INT)
        return apply_to_integers(expression, a.integer, b.integer, exact, value);
    return apply_to_floats(expression, value_real(a), value_real(b), value);
}

Status expression_integer(const Expression *expression, const Field *fields, const char *what,
                          int64_t least, int64_t most, int64_t *integer) {
    Value value;
    TRY(expression_evaluate(expression, fields, false, &value));
    if (value.type != VALUE_INT)
        return MISTAKE(expression->start, "%s must be an integer, and this is %s", what,
                       value_kind(value));
    if (value.integer < least || value.integer > most)
        return MISTAKE(expression->start,
                       "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, what,
                       value.integer, least, most);
    *integer = value.integer;
    return STATUS_OK;
}

Status expression_real(const Expression *expression, const Field *fields, const char *what,
                       double least, double most, double *real) {
    Value value;
    TRY(expression_evaluate(expression, fields, true, &value));
    if (value.type != VALUE_INT && value.type != VALUE_FLOAT)
        return MISTAKE(expression->start, "%s must be a number, and this is %s", what,
                       value_kind(value));
    *real = value_real(value);
    if (*real < least || *real > most)
        return MISTAKE(expression->start, "%s is %g; it must be from %g to %g", what, *real, least,
                       most);
    return STATUS_OK;
}
