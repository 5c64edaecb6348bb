#include "base/json.h"

#include <inttypes.h>
#include <math.h>

#include "base/unicode.h"

// JSON allows these as they are, but a YAML reader, as for lock files, refuses or folds them.
static bool needs_escape(int32_t code) {
    return (code >= 0x80 && code < 0xa0) || code == 0x2028 || code == 0x2029 || code == 0xfeff ||
           code == 0xfffe || code == 0xffff;
}

static void write_string(Json *json, const char *string) {
    Text quoted = {.pool = json->text.pool};
    value_write(&quoted, value_string(string));
    json->text.failed |= quoted.failed;
    for (const char *at = text_string(&quoted); *at;) {
        const Utf8Character next = utf8_first(at);
        if (next.code < 0)
            text_add(&json->text, "\ufffd");
        else if (needs_escape(next.code))
            text_format(&json->text, "\\u%04x", next.code);
        else
            text_write(&json->text, at, next.size);
        at += next.size;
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
