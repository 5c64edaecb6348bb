// The file that a model is trained on, as a row of tokens.
#ifndef EXAMPLES_TRAINER_TOKENS_H
#define EXAMPLES_TRAINER_TOKENS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *path;
    const unsigned char *bytes;
    size_t count, width; // the width is in bytes
    bool is_signed, is_text;
} Tokens;

// A file of NumPy's or llm.c's says how wide its tokens are. Any other has tokens of `width` bytes,
// or if that is 0, is text whose bytes are the tokens.
Tokens tokens_open(const char *path, size_t width);
// Exits if the token is not in the vocabulary.
int32_t tokens_at(const Tokens *tokens, size_t index, int64_t vocabulary);

#endif
