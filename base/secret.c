#include "base/secret.h"

#include <string.h>
#include <unistd.h>

// Longer than a word or a 128-bit digest in a path, and shorter than a key in hex or base64.
enum { SECRET_RUN_MIN = 40 };
enum { KEY_DIGITS = 64 };

static bool is_between(char character, char first, char last) {
    return character >= first && character <= last;
}

// Unlike those of ctype.h, these don't depend on the trainer's locale.
static char lower(char character) {
    return (char)(is_between(character, 'A', 'Z') ? character - 'A' + 'a' : character);
}

static bool is_digit_up_to(char character, char last_letter) {
    return is_between(character, '0', '9') || is_between(lower(character), 'a', last_letter);
}

size_t secret_filter_end(SecretFilter *filter, char shown[SECRET_DIGITS_MIN]) {
    const bool is_key = filter->digit_count == SECRET_DIGITS_MIN;
    const size_t count = is_key ? sizeof SECRET_HIDDEN - 1 : filter->digit_count;
    memcpy(shown, is_key ? SECRET_HIDDEN : filter->digits, count);
    filter->digit_count = 0;
    return count;
}

size_t secret_filter_put(SecretFilter *filter, char character, char shown[SECRET_DIGITS_MIN]) {
    const bool follows_prefix = filter->matched == strlen(SECRET_KEY_PREFIX);
    if (follows_prefix && is_digit_up_to(character, 'f')) {
        if (filter->digit_count < SECRET_DIGITS_MIN)
            filter->digits[filter->digit_count++] = character;
        return 0;
    }
    const size_t count = follows_prefix ? secret_filter_end(filter, shown) : 0;
    if (follows_prefix || lower(character) != SECRET_KEY_PREFIX[filter->matched])
        filter->matched = 0;
    filter->matched += lower(character) == SECRET_KEY_PREFIX[filter->matched];
    shown[count] = character;
    return count + 1;
}

void secret_hide(char *text) {
    SecretFilter filter = {0};
    char shown[SECRET_DIGITS_MIN], *to = text;
    for (char character = 1; character;) {
        character = *text++;
        const size_t count = secret_filter_put(&filter, character, shown);
        memcpy(to, shown, count);
        to += count;
    }
}

// Passes over the public keys that start here. Their digits are no secret.
static const char *skip_public_key(const char *at) {
    while (strncmp(at, PUBLIC_KEY_PREFIX, strlen(PUBLIC_KEY_PREFIX)) == 0) {
        at += strlen(PUBLIC_KEY_PREFIX);
        for (int i = 0; i < KEY_DIGITS && is_digit_up_to(*at, 'f'); i++) at++;
    }
    return at;
}

bool secret_is_likely(const char *value) {
    size_t run = 0;
    for (const char *at = skip_public_key(value); *at && run < SECRET_RUN_MIN;
         at = skip_public_key(at + 1))
        run = is_digit_up_to(*at, 'z') ? run + 1 : 0;
    return run == SECRET_RUN_MIN && access(value, F_OK) != 0;
}
