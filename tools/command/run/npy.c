#include "tools/command/run/npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/plan.h"

#define MAGIC "\x93NUMPY"

enum { NPY_RANK_MAX = 64, HEADER_ALIGNMENT = 64 };

// NumPy has no bf16 or 8-bit floats, so those travel as the unsigned integers of their bits.
static const struct {
    const char *code, *name;
} numpy_types[TYPE_COUNT] = {
    {"b1", "bool"},        {"i1", "int8"},    {"i2", "int16"},  {"i4", "int32"},
    {"i8", "int64"},       {"u1", "uint8"},   {"u2", "uint16"}, {"u4", "uint32"},
    {"u8", "uint64"},      {"f2", "float16"}, {"u2", "uint16"}, {"f4", "float32"},
    {"f8", "float64"},     {"u1", "uint8"},   {"u1", "uint8"},  {"c8", "complex64"},
    {"c16", "complex128"},
};

typedef struct {
    char order;
    const char *code;
    bool is_fortran;
    int64_t shape[NPY_RANK_MAX];
    size_t rank;
    Bytes data;
} Array;

static Status malformed(void) {
    return FAILURE(STATUS_INVALID, "it is not a .npy file of numbers; write it with numpy.save");
}

// The text after 'key': in the header, which is a Python dict.
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at || !at[strlen(key)]) return "";
    at += strlen(key) + 1;
    return at + strspn(at, ": ");
}

static Status parse_shape(const char *at, Array *array) {
    if (*at++ != '(') return malformed();
    for (at += strspn(at, " "); *at != ')'; at += strspn(at, "L, ")) {
        char *end;
        if (*at < '0' || *at > '9' || array->rank == NPY_RANK_MAX) return malformed();
        array->shape[array->rank++] = strtoll(at, &end, 10);
        at = end;
    }
    return STATUS_OK;
}

static Status parse(Pool *pool, Bytes file, Array *array) {
    if (file.size < 12 || memcmp(file.data, MAGIC, strlen(MAGIC)) != 0 || file.data[6] < 1 ||
        file.data[6] > 3)
        return malformed();
    const size_t start = file.data[6] == 1 ? 10 : 12;
    size_t length = 0;
    for (size_t i = start; i-- > 8;) length = length << 8 | file.data[i];
    if (length > file.size - start) return malformed();
    const char *header = pool_copy(pool, file.data + start, length);
    NEED(header);
    const char *type = value_of(header, "descr"), *order = value_of(header, "fortran_order");
    if ((type[0] != '\'' && type[0] != '"') || !type[1] || !strchr("<>|=", type[1]) ||
        (order[0] != 'T' && order[0] != 'F'))
        return malformed();
    *array = (Array){.order = type[1],
                     .is_fortran = order[0] == 'T',
                     .data = {file.data + start + length, file.size - start - length}};
    NEED(array->code = pool_copy(pool, type + 2, strcspn(type + 2, "'\"")));
    return parse_shape(value_of(header, "shape"), array);
}

static void write_shape(Text *text, const int64_t *shape, size_t rank) {
    text_add(text, "(");
    for (size_t i = 0; i < rank; i++) text_format(text, "%s%" PRId64, i ? ", " : "", shape[i]);
    text_add(text, rank == 1 ? ",)" : ")");
}

static Status check_shape(Pool *pool, const Array *array, const megaaot_tensor *tensor) {
    for (size_t a = 0, t = 0;; a++, t++) {
        while (a < array->rank && array->shape[a] == 1) a++;
        while (t < tensor->rank && tensor->shape[t] == 1) t++;
        if (a == array->rank && t == tensor->rank) return STATUS_OK;
        if (a == array->rank || t == tensor->rank || array->shape[a] != tensor->shape[t]) break;
    }
    Text text = {.pool = pool};
    write_shape(&text, array->shape, array->rank);
    text_format(&text, ", and '%s' has ", tensor->name);
    write_shape(&text, tensor->shape, tensor->rank);
    return FAILURE(STATUS_INVALID,
                   "it has the shape %s; reshape it, or choose other dims with --set",
                   text_string(&text));
}

static size_t element_count(const megaaot_tensor *tensor) {
    size_t count = 1;
    for (size_t i = 0; i < tensor->rank; i++) count *= (size_t)tensor->shape[i];
    return count;
}

// Where the file's element number `index` lies in the tensor, in elements.
static size_t position(const megaaot_tensor *tensor, bool is_fortran, size_t index) {
    size_t at = 0;
    for (size_t i = 0; i < tensor->rank; i++) {
        const size_t axis = is_fortran ? i : tensor->rank - 1 - i;
        at += index % (size_t)tensor->shape[axis] * (size_t)tensor->strides[axis];
        index /= (size_t)tensor->shape[axis];
    }
    return at;
}

static Status wrong_type(const Array *array, const megaaot_tensor *tensor, Type type) {
    const char *name = array->code;
    for (int i = TYPE_COUNT; i-- > 0;)
        if (strcmp(numpy_types[i].code, array->code) == 0) name = numpy_types[i].name;
    const bool as_bits = type == TYPE_BF16 || type == TYPE_F8E4M3 || type == TYPE_F8E5M2;
    return FAILURE(STATUS_INVALID, "it holds %s, and '%s' is %s; save it with .%s(\"%s\")", name,
                   tensor->name, tensor->type, as_bits ? "view" : "astype", numpy_types[type].name);
}

Status npy_decode(Pool *pool, Bytes file, const megaaot_tensor *tensor, uint8_t *image) {
    const Type type = (Type)name_index(type_names, tensor->type);
    const size_t size = type_size(type), count = element_count(tensor);
    Array array;
    TRY(parse(pool, file, &array));
    // ml_dtypes saves its bfloat16 as two bytes of no type.
    if (strcmp(array.code, numpy_types[type].code) != 0 &&
        !(type == TYPE_BF16 && strcmp(array.code, "V2") == 0))
        return wrong_type(&array, tensor, type);
    TRY(check_shape(pool, &array, tensor));
    if (array.data.size != count * size)
        return FAILURE(STATUS_INVALID,
                       "it has %zu bytes of data, and its shape needs %zu; save it again",
                       array.data.size, count * size);
    // Each half of a complex number is swapped by itself.
    const size_t flip =
        array.order != '>' ? 0 : (type == TYPE_C64 || type == TYPE_C128 ? size / 2 : size) - 1;
    for (size_t i = 0; i < count; i++) {
        uint8_t *to = image + position(tensor, array.is_fortran, i) * size;
        for (size_t byte = 0; byte < size; byte++)
            to[byte] = array.data.data[i * size + (byte ^ flip)];
    }
    return STATUS_OK;
}

Status npy_encode(Pool *pool, const megaaot_tensor *tensor, const uint8_t *image, Bytes *file) {
    const Type type = (Type)name_index(type_names, tensor->type);
    const size_t size = type_size(type), count = element_count(tensor), start = 10;
    Text header = {.pool = pool}, out = {.pool = pool};
    text_format(&header,
                "{'descr': '%c%s', 'fortran_order': False, 'shape': ", size == 1 ? '|' : '<',
                numpy_types[type].code);
    write_shape(&header, tensor->shape, tensor->rank);
    text_format(&header, "}%*s\n",
                (int)(HEADER_ALIGNMENT - (start + header.size + 2) % HEADER_ALIGNMENT), "");
    out.failed = header.failed;
    text_add(&out, MAGIC);
    text_write(&out, (uint8_t[]){1, 0, (uint8_t)header.size, (uint8_t)(header.size >> 8)}, 4);
    text_add(&out, text_string(&header));
    for (size_t i = 0; i < count; i++)
        text_write(&out, image + position(tensor, false, i) * size, size);
    return text_to_bytes(&out, file);
}
