#include "base/json.h"

#include <inttypes.h>
#include <math.h>

#include "base/unicode.h"

static void write_string(Json *json, const char *string) {
    Text mended = {.pool = json->text.pool};
    if (!utf8_is_valid(string)) {
        for (size_t length; *string; string += length ? length : 1) {
            length = utf8_length(string);
            text_write(&mended, length ? string : "\xef\xbf\xbd", length ? length : 3);
        }
        string = text_string(&mended);
        json->text.failed |= mended.failed;
    }
    Text quoted = {.pool = json->text.pool};
    value_write(&quoted, value_string(string));
    json->text.failed |= quoted.failed;
    // JSON allows these as they are, but a YAML reader, as for lock files, refuses or folds them.
    for (const char *at = text_string(&quoted); *at; at += utf8_length(at)) {
        const uint8_t *bytes = (const uint8_t *)at;
        const size_t length = utf8_length(at);
        unsigned code = length == 2 ? (bytes[0] & 31U) << 6 | (bytes[1] & 63U) : 0;
        if (length == 3) code = (bytes[0] & 15U) << 12 | (bytes[1] & 63U) << 6 | (bytes[2] & 63U);
        if ((code >= 0x80 && code < 0xa0) || code == 0x2028 || code == 0x2029 || code == 0xfeff ||
            code >= 0xfffe)
            text_format(&json->text, "\\u%04x", code);
        else
            text_write(&json->text, at, length);
    }
}

static void begin_member(Json *json, const char *name) {
    if (json->after_member) text_add(&json->text, ",");
    if (json->depth && json->depth <= json->expand)
        text_format(&json->text, "\n%*s", 2 * json->depth, "");
    else if (json->after_member)
        text_add(&json->text, " ");
    json->after_member = true;
    if (!name) return;
    write_string(json, name);
    text_add(&json->text, ": ");
}

static void begin(Json *json, const char *name, const char *bracket) {
    begin_member(json, name);
    text_add(&json->text, bracket);
    json->depth++;
    json->after_member = false;
}

static void end(Json *json, const char *bracket) {
    if (json->depth-- <= json->expand && json->after_member)
        text_format(&json->text, "\n%*s", 2 * json->depth, "");
    text_add(&json->text, bracket);
    json->after_member = json->depth > 0;
    if (json->depth == 0) text_add(&json->text, "\n");
}

void json_begin_object(Json *json, const char *name) { begin(json, name, "{"); }

void json_end_object(Json *json) { end(json, "}"); }

void json_begin_array(Json *json, const char *name) { begin(json, name, "["); }

void json_end_array(Json *json) { end(json, "]"); }

void json_value(Json *json, const char *name, Value value) {
    begin_member(json, name);
    if (value.type == VALUE_STRING && value.string)
        write_string(json, value.string);
    else if (value.type == VALUE_STRING || (value.type == VALUE_FLOAT && !isfinite(value.real)))
        text_add(&json->text, "null");
    else
        value_write(&json->text, value);
}

void json_string(Json *json, const char *name, const char *string) {
    json_value(json, name, value_string(string));
}

void json_count(Json *json, const char *name, uint64_t count) {
    begin_member(json, name);
    text_format(&json->text, "%" PRIu64, count);
}
