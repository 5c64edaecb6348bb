// JSON, as libyaml reads it. A value that is absent or null is NULL, which every function takes.
#ifndef EXAMPLES_LLAMA_JSON_H
#define EXAMPLES_LLAMA_JSON_H

#include <yaml.h>

typedef yaml_document_t Json;
typedef const yaml_node_t *JsonValue;

// Each returns the root, and exits on a mistake. yaml_document_delete frees what it has made.
JsonValue json_parse(Json *json, const char *path, const unsigned char *text, size_t size);
JsonValue json_read(Json *json, const char *path);

JsonValue json_member(Json *json, JsonValue object, const char *name);
// The name of an object's member, or NULL after the last.
const char *json_name(Json *json, JsonValue object, size_t index);
JsonValue json_item(Json *json, JsonValue array, size_t index);

// A string, or a number or a boolean as it is written.
const char *json_text(JsonValue value, const char *otherwise);
// NaN if it is there and is no number.
double json_number(JsonValue value, double otherwise);

#endif
