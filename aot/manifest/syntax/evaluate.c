#include "aot/manifest/syntax/evaluate.h"

#include <inttypes.h>
#include <math.h>

#include "aot/manifest/syntax/expression_tree.h"

static Status apply_to_integers(const Expression *expression, int64_t a, int64_t b, bool exact,
                                Value *value) {
    const int operation = expression->operation;
    int64_t result = 0;
    bool overflow = false;
    switch (operation) {
    case ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case NEGATE:
    case SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case MIN: result = a < b ? a : b; break;
    case MAX: result = a > b ? a : b; break;
    default:
        if (b == 0) return MISTAKE(expression->place, "this divides by zero");
        overflow = a == INT64_MIN && b == -1;
        if (overflow) break;
        if (operation == DIVIDE && exact && a % b)
            return MISTAKE(expression->place,
                           "%" PRId64 " / %" PRId64
                           " would drop its remainder; make one side a float, as in 1.0 * a / b",
                           a, b);
        result = operation == REMAINDER
                     ? a % b
                     : a / b + (operation == CEIL_DIV && a % b && (a < 0) == (b < 0));
    }
    *value = value_int(result);
    return overflow ? MISTAKE(expression->place, "this overflows a 64-bit integer") : STATUS_OK;
}

static Status apply_to_floats(const Expression *expression, double a, double b, Value *value) {
    double result;
    switch (expression->operation) {
    case ADD: result = a + b; break;
    case SUBTRACT: result = a - b; break;
    case NEGATE: result = -b; break;
    case MULTIPLY: result = a * b; break;
    case MIN: result = fmin(a, b); break;
    case MAX: result = fmax(a, b); break;
    case DIVIDE:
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
    if (value_is_number(*value)) return STATUS_OK;
    return MISTAKE(expression->start, "this is %s, and arithmetic takes numbers",
                   value_kind(*value));
}

static Status compare(const Expression *expression, const Field *fields, bool *truth) {
    const int operation = expression->operation;
    Value a, b;
    TRY(expression_evaluate(expression->left, fields, false, &a));
    TRY(expression_evaluate(expression->right, fields, false, &b));
    int order;
    if (a.type == VALUE_INT && b.type == VALUE_INT)
        order = (a.integer > b.integer) - (a.integer < b.integer);
    else if (value_is_number(a) && value_is_number(b))
        order = (value_real(a) > value_real(b)) - (value_real(a) < value_real(b));
    else if (a.type == b.type && operation <= UNEQUAL)
        order = !value_equal(a, b);
    else
        return MISTAKE(expression->place, "this compares %s with %s; %s", value_kind(a),
                       value_kind(b),
                       a.type == b.type ? "only numbers have an order" : "give both one type");
    const bool answers[] = {order == 0, order != 0, order <= 0, order >= 0, order < 0, 0 < order};
    *truth = answers[operation - EQUAL];
    return STATUS_OK;
}

// The right side of `and` and `or` is left alone when the left one decides.
static Status decide(const Expression *expression, const Field *fields, bool *truth) {
    const int operation = expression->operation;
    if (operation != NOT && operation < AND) return compare(expression, fields, truth);
    TRY(expression_truth(expression->left, fields, "a condition", truth));
    if (operation == NOT)
        *truth = !*truth;
    else if (*truth == (operation == AND))
        TRY(expression_truth(expression->right, fields, "a condition", truth));
    return STATUS_OK;
}

Status expression_evaluate(const Expression *expression, const Field *fields, bool exact,
                           Value *value) {
    if (!expression->left) {
        *value = expression->operation == LITERAL ? expression->literal
                                                  : fields[expression->field].value;
        return STATUS_OK;
    }
    if (expression->operation == NOT || expression->operation >= EQUAL) {
        bool truth = false;
        TRY(decide(expression, fields, &truth));
        *value = value_bool(truth);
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
    if (!expression) return STATUS_OK;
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
    if (!expression) return STATUS_OK;
    Value value;
    TRY(expression_evaluate(expression, fields, true, &value));
    if (!value_is_number(value))
        return MISTAKE(expression->start, "%s must be a number, and this is %s", what,
                       value_kind(value));
    *real = value_real(value);
    if (*real < least || *real > most)
        return MISTAKE(expression->start, "%s is %g; it must be from %g to %g", what, *real, least,
                       most);
    return STATUS_OK;
}

Status expression_truth(const Expression *expression, const Field *fields, const char *what,
                        bool *truth) {
    if (!expression) return STATUS_OK;
    Value value;
    TRY(expression_evaluate(expression, fields, false, &value));
    *truth = value.integer;
    if (value.type == VALUE_BOOL) return STATUS_OK;
    return MISTAKE(expression->start, "%s must be true or false, and this is %s", what,
                   value_kind(value));
}
