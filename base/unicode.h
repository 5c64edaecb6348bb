// Text as editors save it.
#ifndef BASE_UNICODE_H
#define BASE_UNICODE_H

#include "base/text.h"

// The length of the well-formed UTF-8 character at the start of a C string, or 0.
size_t utf8_length(const char *at);
// The code point of that character, or 0.
uint32_t utf8_code(const char *at);
bool utf8_is_valid(const char *string);

// Converts UTF-16 to UTF-8, drops a byte order mark, and ends lines with LF alone.
Status unicode_normalise(Pool *pool, Bytes saved, const char **text);

#endif
