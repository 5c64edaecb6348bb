#include "aot/prototype/prototype.h"

#include <string.h>

static void code_declaration(Codec *codec, Declaration *declaration) {
    codec_u32(codec, &declaration->kind);
    codec_string(codec, &declaration->pointee);
    codec_u32(codec, &declaration->usage);
    codec_u32(codec, &declaration->flags);
    codec_u32(codec, &declaration->alignment);
    codec_string(codec, &declaration->name);
    codec_u32(codec, &declaration->offset);
    codec_u32(codec, &declaration->size);
}

static void code_parameter(Codec *codec, Declaration *parameter) {
    code_declaration(codec, parameter);
    CODEC_LIST(codec, parameter->members, parameter->member_count, code_declaration);
}

void prototype_code(Codec *codec, Prototype *prototype) {
    CODEC_LIST(codec, prototype->parameters, prototype->count, code_parameter);
}

// One type for all those that fit each other.
static Type family_of(Type type) {
    if (type >= TYPE_U8 && type <= TYPE_U64) return type - TYPE_U8 + TYPE_I8;
    if (type == TYPE_BOOL) return TYPE_I8;
    if (type == TYPE_C64) return TYPE_F32;
    return type == TYPE_C128 ? TYPE_F64 : type;
}

bool declaration_takes(const Declaration *pointer, Type type) {
    const char *pointee = pointer->pointee;
    if (!pointee || !pointee[0]) return true;
    if (strcmp(pointee, "b16") == 0) return type_size(type) == 2;
    const int index = name_index(type_names, pointee);
    return index >= 0 && family_of((Type)index) == family_of(type);
}

bool declaration_may_write(const Declaration *declaration) {
    return declaration->usage == USAGE_WRITES ||
           (declaration->usage == USAGE_UNKNOWN && !(declaration->flags & DECLARED_CONST));
}
