#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool reserve(Text *text, size_t more) {
    if (!text->failed && more >= text->capacity - text->size) {
        const size_t capacity = 2 * text->capacity + more + 128;
        char *data = pool_resize(text->pool, text->data, capacity);
        text->failed = !data;
        if (data) {
            text->data = data;
            text->capacity = capacity;
        }
    }
    return !text->failed;
}

void text_write(Text *text, const void *data, size_t size) {
    if (!reserve(text, size)) return;
    if (size) memcpy(text->data + text->size, data, size);
    text->size += size;
    text->data[text->size] = '\0';
}

void text_add(Text *text, const char *string) { text_write(text, string, strlen(string)); }

void text_format(Text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length < 0) text->failed = true;
    if (!reserve(text, (size_t)length)) return;
    va_start(arguments, format);
    vsnprintf(text->data + text->size, (size_t)length + 1, format, arguments);
    va_end(arguments);
    text->size += (size_t)length;
}

const char *text_string(const Text *text) { return text->data ? text->data : ""; }

Status text_to_string(const Text *text, const char **string) {
    if (text->failed) return NO_MEMORY();
    *string = text_string(text);
    return STATUS_OK;
}

Status text_to_bytes(const Text *text, Bytes *bytes) {
    if (text->failed) return NO_MEMORY();
    *bytes = (Bytes){(const uint8_t *)text_string(text), text->size};
    return STATUS_OK;
}

Bytes bytes_of_string(const char *string) {
    return (Bytes){(const uint8_t *)string, strlen(string)};
}

bool bytes_equal(Bytes a, Bytes b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}
