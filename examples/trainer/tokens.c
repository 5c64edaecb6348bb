#include "examples/trainer/tokens.h"

#include <inttypes.h>
#include <string.h>

#include "examples/trainer/files.h"
#include "examples/trainer/support.h"

enum {
    SNIFFED_BYTES = 64 << 10,
    NPY_START = 12,
    LLM_C_HEADER = 1024,
    LLM_C_16_BITS = 20240520,
    LLM_C_32_BITS = 20240801
};

static uint64_t number_at(const unsigned char *bytes, size_t width) {
    uint64_t number = 0;
    memcpy(&number, bytes, width);
    return number;
}

// Returns the size of the header, whose text is a Python dict with its keys in order.
static size_t read_npy_header(Mapping file, Tokens *tokens) {
    const size_t length_bytes = file.bytes[6] == 1 ? 2 : 4, start = 8 + length_bytes;
    const size_t length = number_at(file.bytes + 8, length_bytes);
    char text[64] = "", order, kind, width, is_by_columns;
    if (start + length > file.size) fail("%s ends inside its header", tokens->path);
    memcpy(text, file.bytes + start, length < sizeof text ? length : sizeof text - 1);
    if (sscanf(text, "{'descr': '%c%c%c', 'fortran_order': %c", &order, &kind, &width,
               &is_by_columns) != 4 ||
        order == '>' || (kind != 'i' && kind != 'u') || !strchr("1248", width) ||
        is_by_columns != 'F')
        fail("%s must hold little-endian integers in C's order, and its header is %s", tokens->path,
             text);
    tokens->width = (size_t)(width - '0');
    tokens->is_signed = kind == 'i';
    return start + length;
}

// Returns its size, or 0 if there is none.
static size_t read_header(Mapping file, Tokens *tokens) {
    if (file.size >= NPY_START && memcmp(file.bytes, "\x93NUMPY", 6) == 0)
        return read_npy_header(file, tokens);
    const uint64_t magic = file.size >= LLM_C_HEADER ? number_at(file.bytes, 4) : 0;
    if (magic != LLM_C_16_BITS && magic != LLM_C_32_BITS) return 0;
    tokens->width = magic == LLM_C_16_BITS ? 2 : 4;
    return LLM_C_HEADER;
}

Tokens tokens_open(const char *path, size_t width) {
    const Mapping file = file_map(path);
    Tokens tokens = {.path = path, .width = width};
    const size_t header = read_header(file, &tokens);
    if (width && tokens.width != width)
        fail("%s says that its tokens have %zu bytes; leave --token-bytes out", path, tokens.width);
    if (tokens.width != 1 && file.size > 4 && memcmp(file.bytes, "PK\3\4", 4) == 0)
        fail("%s is an archive, as of torch.save or numpy.savez; save it with numpy.save", path);
    tokens.is_text = !tokens.width;
    // A NUL byte shows that this is not text. Files of wider tokens have one in each token below
    // 256.
    if (tokens.is_text &&
        memchr(file.bytes, 0, file.size < SNIFFED_BYTES ? file.size : SNIFFED_BYTES))
        fail("%s is not text in UTF-8, and doesn't say how wide its tokens are; give --token-bytes",
             path);
    if (tokens.is_text) tokens.width = 1;
    if ((file.size - header) % tokens.width)
        fail("%s ends inside a token of %zu bytes", path, tokens.width);
    tokens.bytes = file.bytes + header;
    tokens.count = (file.size - header) / tokens.width;
    return tokens;
}

int32_t tokens_at(const Tokens *tokens, size_t index, int64_t vocabulary) {
    const uint64_t bits = number_at(tokens->bytes + index * tokens->width, tokens->width);
    const uint64_t sign = (uint64_t)tokens->is_signed << (8 * tokens->width - 1);
    const int64_t token = (int64_t)((bits ^ sign) - sign);
    if (token < 0 || token >= vocabulary)
        fail("token %zu of %s is %" PRId64 ", and the model's vocabulary has %" PRId64
             "; check --token-bytes, or build with a larger one",
             index, tokens->path, token, vocabulary);
    return (int32_t)token;
}
