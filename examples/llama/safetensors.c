#include "examples/llama/safetensors.h"

#include <inttypes.h>

#include "examples/trainer/support.h"

#define MARK "megaaot_trainer"

static const char *const type_names[FLOAT_TYPES] = {"F32", "BF16", "F16"};

size_t float_size(FloatType type) { return type == FLOAT_F32 ? 4 : 2; }

// A file's tensors needn't be aligned. A bf16 is the upper half of an f32.
float float_at(const void *elements, FloatType type, size_t index) {
    const size_t size = float_size(type);
    const char *element = (const char *)elements + index * size;
    _Float16 half;
    float value = 0;
    if (type != FLOAT_F16) {
        memcpy((char *)&value + sizeof value - size, element, size);
        return value;
    }
    memcpy(&half, element, sizeof half);
    return (float)half;
}

size_t entry_elements(const Entry *entry) {
    return (entry->rows ? entry->rows : 1) * entry->columns;
}

static size_t bytes_of(const Entry *entry) {
    return entry_elements(entry) * float_size(entry->type);
}

void safetensors_open(Safetensors *opened, const char *path) {
    uint64_t length = UINT64_MAX;
    const Mapping file = file_map(path);
    if (file.size > sizeof length) memcpy(&length, file.bytes, sizeof length);
    if (length >= file.size || sizeof length + length > file.size)
        fail("%s is cut short or is not safetensors, as when Git LFS hasn't fetched it", path);
    const unsigned char *header = file.bytes + sizeof length;
    opened->path = path_format("%s", path);
    opened->file = file;
    opened->data = (Mapping){header + length, file.size - sizeof length - length};
    opened->header = json_parse(&opened->json, path, header, length);
}

void safetensors_close(Safetensors *opened) {
    yaml_document_delete(&opened->json);
    file_unmap(opened->file);
}

// -1 if there is none.
static double number_in(Json *json, JsonValue tensor, const char *list, size_t index) {
    return json_number(json_item(json, json_member(json, tensor, list), index), -1);
}

const void *safetensors_elements(Safetensors *opened, Entry *entry) {
    Json *json = &opened->json;
    const char *path = opened->path.text;
    JsonValue tensor = json_member(json, opened->header, entry->name);
    const char *type = json_text(json_member(json, tensor, "dtype"), "");
    for (entry->type = 0; strcmp(type, type_names[entry->type]) != 0;)
        if (++entry->type == FLOAT_TYPES)
            fail("%s has %s as '%s'; save it as F32, BF16 or F16", path, entry->name, type);
    const double rows = (double)entry->rows, columns = (double)entry->columns;
    const double shape[] = {rows, columns, -1, -1}, *wanted = shape + !entry->rows;
    for (size_t axis = 0; axis < 3; axis++)
        if (number_in(json, tensor, "shape", axis) != wanted[axis])
            fail("%s has another shape of %s than the folder's config.json gives", path,
                 entry->name);
    const double first = number_in(json, tensor, "data_offsets", 0),
                 end = number_in(json, tensor, "data_offsets", 1);
    if (!(first >= 0 && end - first == (double)bytes_of(entry) && end <= (double)opened->data.size))
        fail("%s is cut short or damaged at %s; copy it again", path, entry->name);
    return opened->data.bytes + (size_t)first;
}

const char *safetensors_run(Safetensors *opened) {
    Json *json = &opened->json;
    return json_text(json_member(json, json_member(json, opened->header, "__metadata__"), MARK),
                     NULL);
}

void safetensors_write_header(FILE *file, const Entry *entries, size_t count, uint64_t run) {
    char *text;
    size_t length, offset = 0;
    FILE *header = open_memstream(&text, &length);
    if (!header) fail("there is no memory for a header");
    fprintf(header, "{\"__metadata__\":{\"format\":\"pt\",\"" MARK "\":\"%" PRIu64 "\"}", run);
    for (const Entry *entry = entries; entry < entries + count; offset += bytes_of(entry++)) {
        fprintf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", entry->name,
                type_names[entry->type]);
        if (entry->rows) fprintf(header, "%zu,", entry->rows);
        fprintf(header, "%zu],\"data_offsets\":[%zu,%zu]}", entry->columns, offset,
                offset + bytes_of(entry));
    }
    // The spaces align the tensors to 8 bytes.
    fprintf(header, "%-*s", (int)(8 - ftell(header) % 8), "}");
    if (fclose(header) != 0) fail("there is no memory for a header");
    fwrite(&(uint64_t){length}, sizeof(uint64_t), 1, file);
    fwrite(text, length, 1, file);
    free(text);
}
