#include "base/value.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"

#define DIGITS "0123456789"

Value value_int(int64_t integer) { return (Value){.type = VALUE_INT, .integer = integer}; }

Value value_float(double real) { return (Value){.type = VALUE_FLOAT, .real = real}; }

Value value_rounded(double real) { return value_float(round(real * 1e6) / 1e6); }
Value value_bool(bool truth) { return (Value){.type = VALUE_BOOL, .integer = truth}; }

Value value_string(const char *string) { return (Value){.type = VALUE_STRING, .string = string}; }

const char *value_type_name(ValueType type) {
    static const char *const names[] = {"an integer", "a float", "a boolean", "a string"};
    return names[type];
}

bool value_equal(Value a, Value b) {
    if (a.type != b.type) return false;
    if (a.type == VALUE_STRING) return strcmp(a.string, b.string) == 0;
    if (a.type == VALUE_FLOAT) return a.real == b.real && !signbit(a.real) == !signbit(b.real);
    return a.integer == b.integer;
}

bool value_is_number(Value value) { return value.type == VALUE_INT || value.type == VALUE_FLOAT; }

double value_real(Value value) {
    return value.type == VALUE_FLOAT ? value.real : (double)value.integer;
}

// The trainer may have set a locale with a decimal comma. glibc allocates nothing for "C".
static locale_t plain_locale(void) { return newlocale(LC_ALL_MASK, "C", (locale_t)0); }

static double read_real(const char *text) {
    const locale_t locale = plain_locale();
    const double real = strtod_l(text, NULL, locale);
    freelocale(locale);
    return real;
}

static const char *skip_digits(const char *at) {
    return *at >= '0' && *at <= '9' ? at + strspn(at, DIGITS "_") : at;
}

static const char *skip_sign(const char *at) { return at + (*at == '-' || *at == '+'); }

static bool is_hex(const char *at) {
    if (at[0] != '0' || (at[1] | 0x20) != 'x' || !at[2] || at[2] == '_') return false;
    return at[2 + strspn(at + 2, DIGITS "abcdefABCDEF_")] == '\0';
}

bool value_looks_numeric(const char *text) {
    const char *start = skip_sign(text), *at = skip_digits(start);
    if (is_hex(start)) return true;
    const bool has_point = *at == '.';
    if (has_point) at = skip_digits(at + 1);
    if (at - start == has_point) return false;
    if (*at == 'e' || *at == 'E') {
        const char *exponent = skip_sign(at + 1);
        at = skip_digits(exponent);
        if (at == exponent) return false;
    }
    return *at == '\0';
}

static Status parse_number(const char *text, Value *value) {
    char plain[128];
    size_t length = 0;
    for (const char *at = text; *at; at++) {
        if (length + 1 == sizeof plain) return FAILURE(STATUS_INVALID, "this number is too long");
        if (*at != '_') plain[length++] = *at;
    }
    plain[length] = '\0';
    const char *digits = skip_sign(plain);
    const bool hex = is_hex(digits);
    errno = 0;
    if (!hex && strpbrk(plain, ".eE")) {
        *value = value_float(read_real(plain));
        if (errno == ERANGE && (value->real == 0 || !isfinite(value->real)))
            return FAILURE(STATUS_INVALID, "%s is out of a float's range", text);
        return STATUS_OK;
    }
    if (!hex && digits[0] == '0' && digits[1])
        return FAILURE(STATUS_INVALID, "%s may be octal or decimal; drop the leading zero%s", text,
                       strlen(digits) == 3 ? ", or the comma if it ends a number like 1,024" : "");
    *value = value_int(strtoll(plain, NULL, hex ? 16 : 10));
    if (errno == ERANGE) return FAILURE(STATUS_INVALID, "%s overflows a 64-bit integer", text);
    return STATUS_OK;
}

Status value_parse(const char *text, Value *value) {
    if (value_looks_numeric(text)) return parse_number(text, value);
    static const char *const booleans[] = {"false", "true", "False", "True", "FALSE", "TRUE"};
    *value = value_string(text);
    for (size_t i = 0; i < LENGTH(booleans); i++)
        if (strcmp(text, booleans[i]) == 0) *value = value_bool(i % 2);
    return STATUS_OK;
}

static void write_real(Text *text, double real) {
    char digits[40];
    const locale_t locale = plain_locale(), previous = uselocale(locale);
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, real);
        if (strtod(digits, NULL) == real) break;
    }
    uselocale(previous);
    freelocale(locale);
    text_add(text, digits);
    if (!strpbrk(digits, ".en")) text_add(text, ".0");
}

// Writes the characters up to the next that needs an escape. Returns how many there were.
static size_t write_plain(Text *text, const char *start) {
    const char *at = start;
    while ((unsigned char)*at >= 0x20 && *at != 0x7f && *at != '"' && *at != '\\') at++;
    text_write(text, start, (size_t)(at - start));
    return (size_t)(at - start);
}

static void write_string(Text *text, const char *string) {
    text_add(text, "\"");
    for (const char *at = string; *at; at++) {
        if (*at == '"' || *at == '\\')
            text_format(text, "\\%c", *at);
        else if (*at == '\n')
            text_add(text, "\\n");
        else if ((unsigned char)*at < 0x20 || *at == 0x7f)
            text_format(text, "\\u%04x", (unsigned)*at);
        else
            at += write_plain(text, at) - 1;
    }
    text_add(text, "\"");
}

void value_write(Text *text, Value value) {
    switch (value.type) {
    case VALUE_INT: text_format(text, "%" PRId64, value.integer); break;
    case VALUE_FLOAT: write_real(text, value.real); break;
    case VALUE_BOOL: text_add(text, value.integer ? "true" : "false"); break;
    case VALUE_STRING: write_string(text, value.string); break;
    }
}

// Moves `at` from a backslash to the end of its escape. Returns the character, or 0.
static char read_escape(const char **at) {
    const char kind = *++*at;
    if (kind == '"' || kind == '\\') return kind;
    if (kind == 'n') return '\n';
    uint8_t code;
    if (strncmp(*at, "u00", 3) != 0 || strnlen(*at, 5) < 5) return 0;
    if (!hex_parse((char[]){(*at)[3], (*at)[4], '\0'}, &code, 1)) return 0;
    *at += 4;
    return (char)code;
}

Status value_read(Pool *pool, const char *text, Value *value) {
    if (text[0] != '"') return value_parse(text, value);
    char *string;
    NEW(pool, string, strlen(text));
    *value = value_string(string);
    for (const char *at = text + 1; *at != '"' || at[1]; at++) {
        *string = *at;
        if (*at == '\\')
            *string = read_escape(&at);
        else if (*at == '"')
            *string = '\0';
        if (!*string++) return FAILURE(STATUS_INVALID, "%s is not a quoted string", text);
    }
    return STATUS_OK;
}

const char *value_show(Pool *pool, Value value) {
    Text text = {.pool = pool};
    value_write(&text, value);
    return text_string(&text);
}
