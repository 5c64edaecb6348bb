#include "tools/command/printable.h"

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
} Guard;

static Guard output, messages;

static void pass_on(Guard *guard, const char *data, size_t size) {
    char shown[SECRET_DIGITS_MIN];
    for (size_t i = 0; i < size; i++) {
        const size_t count = secret_filter_put(&guard->secrets, data[i], shown);
        for (size_t at = 0; at < count; at++) putc(shown[at], guard->raw);
    }
}

static void release(Guard *guard) {
    guard->held[guard->held_size] = '\0';
    for (size_t at = 0; at < guard->held_size;) {
        const Character character = first_character(guard->held + at);
        const bool is_layout = guard->held[at] == '\n' || guard->held[at] == '\t';
        const char *text = is_layout ? guard->held + at : character.text;
        pass_on(guard, text, strlen(text));
        at += character.taken;
    }
    guard->held_size = 0;
}

static void flush(Guard *guard) {
    if ((fflush(guard->raw) != 0 || ferror(guard->raw)) && !guard->error)
        guard->error = errno ? errno : EIO;
}

static ssize_t write_guarded(void *cookie, const char *data, size_t size) {
    Guard *guard = cookie;
    for (size_t i = 0; i < size; i++) {
        if ((data[i] & 0xc0) != 0x80) release(guard);
        guard->held[guard->held_size++] = data[i];
        const uint8_t lead = (uint8_t)guard->held[0];
        if (guard->held_size == 1U + (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0))
            release(guard);
    }
    flush(guard);
    return (ssize_t)size;
}

static Status guard_stream(FILE **stream, Guard *guard, int buffering) {
    FILE *guarded = fopencookie(guard, "w", (cookie_io_functions_t){.write = write_guarded});
    NEED(guarded);
    // Each write is flushed whole, so the messages of ranks that share a log don't mix in a line.
    setvbuf(*stream, NULL, _IOFBF, BUFSIZ);
    setvbuf(guarded, NULL, buffering, BUFSIZ);
    guard->raw = *stream;
    *stream = guarded;
    return STATUS_OK;
}

Status streams_guard(void) {
    TRY(guard_stream(&stdout, &output, isatty(STDOUT_FILENO) ? _IOLBF : _IOFBF));
    return guard_stream(&stderr, &messages, _IONBF);
}

void stream_write_raw(FILE *stream, Bytes bytes) {
    Guard *guard = stream == stdout ? &output : &messages;
    if (!guard->raw) guard->raw = stream;
    fflush(stream);
    release(guard);
    pass_on(guard, (const char *)bytes.data, bytes.size);
    char rest[SECRET_DIGITS_MIN];
    fwrite(rest, 1, secret_filter_end(&guard->secrets, rest), guard->raw);
    flush(guard);
}

Status streams_finish(void) {
    stream_write_raw(stdout, bytes_of_string(""));
    return output.error ? SYSTEM_FAILURE(output.error, "cannot write the result") : STATUS_OK;
}
