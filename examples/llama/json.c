#include "examples/llama/json.h"

#include <math.h>
#include <stdbool.h>

#include "examples/trainer/files.h"
#include "examples/trainer/support.h"

JsonValue json_parse(Json *json, const char *path, const unsigned char *text, size_t size) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) fail("there is no memory to read %s", path);
    yaml_parser_set_input_string(&parser, text, size);
    if (!yaml_parser_load(&parser, json))
        fail("%s has a mistake in line %zu of its JSON: %s", path, parser.problem_mark.line + 1,
             parser.problem);
    yaml_parser_delete(&parser);
    return yaml_document_get_root_node(json);
}

JsonValue json_read(Json *json, const char *path) {
    const Mapping file = file_map(path);
    JsonValue root = json_parse(json, path, file.bytes, file.size);
    file_unmap(file);
    return root;
}

const char *json_name(Json *json, JsonValue object, size_t index) {
    if (!object || object->type != YAML_MAPPING_NODE) return NULL;
    const yaml_node_pair_t *pair = object->data.mapping.pairs.start + index;
    if (pair >= object->data.mapping.pairs.top) return NULL;
    return json_text(yaml_document_get_node(json, pair->key), "");
}

JsonValue json_member(Json *json, JsonValue object, const char *name) {
    const char *found;
    for (size_t i = 0; (found = json_name(json, object, i)); i++) {
        JsonValue value = yaml_document_get_node(json, object->data.mapping.pairs.start[i].value);
        if (strcmp(found, name) == 0) return strcmp(json_text(value, ""), "null") ? value : NULL;
    }
    return NULL;
}

JsonValue json_item(Json *json, JsonValue array, size_t index) {
    if (!array || array->type != YAML_SEQUENCE_NODE) return NULL;
    const yaml_node_item_t *item = array->data.sequence.items.start + index;
    return item < array->data.sequence.items.top ? yaml_document_get_node(json, *item) : NULL;
}

const char *json_text(JsonValue value, const char *otherwise) {
    const bool is_text = value && value->type == YAML_SCALAR_NODE;
    return is_text ? (const char *)value->data.scalar.value : otherwise;
}

double json_number(JsonValue value, double otherwise) {
    char *end;
    const char *text = json_text(value, "");
    const double number = strtod(text, &end);
    return !value ? otherwise : end == text || *end ? NAN : number;
}
