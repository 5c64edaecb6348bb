#include "tools/command/cli/printable.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/secret.h"
#include "base/unicode.h"

typedef struct {
    char text[8];
    size_t taken; // bytes of the original
} Character;

static bool is_unsafe(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069) || code == 0xfffe || code == 0xffff;
}

static Character first_character(const char *at) {
    const Utf8Character first = utf8_first(at);
    Character character = {.taken = first.size};
    if (first.code < 0)
        snprintf(character.text, sizeof character.text, "\\x%02x", (uint8_t)at[0]);
    else if (is_unsafe((uint32_t)first.code))
        snprintf(character.text, sizeof character.text, "\\u%04x", (uint16_t)first.code);
    else
        memcpy(character.text, at, first.size);
    return character;
}

const char *printable(Pool *pool, const char *text) {
    return printable_within(pool, text, SIZE_MAX);
}

const char *printable_within(Pool *pool, const char *text, size_t most) {
    Text shown = {.pool = pool};
    size_t width = 0, before_dots = 0;
    while (*text && width <= most) {
        const Character character = first_character(text);
        text_add(&shown, character.text);
        text += character.taken;
        width += character.text[0] == '\\' ? strlen(character.text) : 1;
        if (width + 3 <= most) before_dots = shown.size;
    }
    if (width > most) {
        shown.size = before_dots;
        text_add(&shown, "...");
    }
    return text_string(&shown);
}

typedef struct {
    FILE *raw;
    int error;
    char held[5]; // a character can arrive in two writes
    size_t held_size;
    SecretFilter secrets;
} Filter;

static Filter output, messages;

static void pass_on(Filter *filter, const char *data, size_t size) {
    char shown[SECRET_DIGITS_MIN];
    for (size_t i = 0; i < size; i++) {
        const size_t count = secret_filter_put(&filter->secrets, data[i], shown);
        for (size_t at = 0; at < count; at++) putc(shown[at], filter->raw);
    }
}

static void release(Filter *filter) {
    filter->held[filter->held_size] = '\0';
    for (size_t at = 0; at < filter->held_size;) {
        const Character character = first_character(filter->held + at);
        const bool is_layout = filter->held[at] == '\n' || filter->held[at] == '\t';
        const char *text = is_layout ? filter->held + at : character.text;
        pass_on(filter, text, strlen(text));
        at += character.taken;
    }
    filter->held_size = 0;
}

static void flush(Filter *filter) {
    if ((fflush(filter->raw) != 0 || ferror(filter->raw)) && !filter->error)
        filter->error = errno ? errno : EIO;
}

static ssize_t write_filtered(void *cookie, const char *data, size_t size) {
    Filter *filter = cookie;
    for (size_t i = 0; i < size; i++) {
        if ((data[i] & 0xc0) != 0x80) release(filter);
        filter->held[filter->held_size++] = data[i];
        const uint8_t lead = (uint8_t)filter->held[0];
        if (filter->held_size == 1U + (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0))
            release(filter);
    }
    flush(filter);
    return (ssize_t)size;
}

static Status filter_stream(FILE **stream, Filter *filter, int buffering) {
    FILE *filtered = fopencookie(filter, "w", (cookie_io_functions_t){.write = write_filtered});
    NEED(filtered);
    // Each write is flushed whole, so the messages of ranks that share a log don't mix in a line.
    setvbuf(*stream, NULL, _IOFBF, BUFSIZ);
    setvbuf(filtered, NULL, buffering, BUFSIZ);
    filter->raw = *stream;
    *stream = filtered;
    return STATUS_OK;
}

Status streams_install_filter(void) {
    TRY(filter_stream(&stdout, &output, isatty(STDOUT_FILENO) ? _IOLBF : _IOFBF));
    return filter_stream(&stderr, &messages, _IONBF);
}

void stream_write_raw(FILE *stream, Bytes bytes) {
    Filter *filter = stream == stdout ? &output : &messages;
    if (!filter->raw) filter->raw = stream;
    fflush(stream);
    release(filter);
    pass_on(filter, (const char *)bytes.data, bytes.size);
    char rest[SECRET_DIGITS_MIN];
    fwrite(rest, 1, secret_filter_end(&filter->secrets, rest), filter->raw);
    flush(filter);
}

Status streams_finish(void) {
    stream_write_raw(stdout, bytes_of_string(""));
    return output.error ? SYSTEM_FAILURE(output.error, "cannot write the result") : STATUS_OK;
}
