#include "aot/prototype/known_types.h"

#include <string.h>

// Each list has a space around every name, and '_' for a space within one.
static const struct {
    const char *names;
    KnownType type;
} table[] = {
    {" void ", {DECLARED_UNKNOWN, "", 0}},
    {" char unsigned_char byte char8_t ", {DECLARED_INTEGER, "", 0}},
    {" bool ", {DECLARED_INTEGER, "bool", 0}},
    {" signed_char ", {DECLARED_INTEGER, "i8", 0}},
    {" short ", {DECLARED_INTEGER, "i16", 0}},
    {" unsigned_short char16_t ", {DECLARED_INTEGER, "u16", 0}},
    {" int wchar_t ", {DECLARED_INTEGER, "i32", 0}},
    {" unsigned_int char32_t ", {DECLARED_INTEGER, "u32", 0}},
    {" long long_long ", {DECLARED_INTEGER, "i64", 0}},
    {" unsigned_long unsigned_long_long ", {DECLARED_INTEGER, "u64", 0}},
    {" __int128 unsigned___int128 ", {DECLARED_UNKNOWN, "", 16}},
    {" float ", {DECLARED_FLOAT, "f32", 0}},
    {" double ", {DECLARED_FLOAT, "f64", 0}},
    {" __half __half_raw half_t Half ", {DECLARED_STRUCT, "f16", 0}},
    {" __half2 __half2_raw ", {DECLARED_STRUCT, "f16", 4}},
    {" __nv_bfloat16 __nv_bfloat16_raw bfloat16_t BFloat16 bf16 ", {DECLARED_STRUCT, "bf16", 0}},
    {" __nv_bfloat162 __nv_bfloat162_raw ", {DECLARED_STRUCT, "bf16", 4}},
    {" __nv_fp8_e4m3 __nv_fp8x2_e4m3 __nv_fp8x4_e4m3 float_e4m3_t Float8_e4m3fn ",
     {DECLARED_STRUCT, "f8e4m3", 0}},
    {" __nv_fp8_e5m2 __nv_fp8x2_e5m2 __nv_fp8x4_e5m2 float_e5m2_t Float8_e5m2 ",
     {DECLARED_STRUCT, "f8e5m2", 0}},
};

// float4, uint2, double4_32a and the like.
static bool known_vector(const char *name, KnownType *type) {
    static const struct {
        const char *stem, *element;
        uint32_t size;
    } stems[] = {{"char", "", 1},      {"uchar", "", 1},     {"short", "i16", 2},
                 {"ushort", "u16", 2}, {"int", "i32", 4},    {"uint", "u32", 4},
                 {"long", "i64", 8},   {"ulong", "u64", 8},  {"longlong", "i64", 8},
                 {"float", "f32", 4},  {"double", "f64", 8}, {"ulonglong", "u64", 8}};
    for (size_t i = 0; i < LENGTH(stems); i++) {
        const size_t length = strlen(stems[i].stem);
        if (strncmp(name, stems[i].stem, length) != 0 || name[length] < '1' || name[length] > '4')
            continue;
        const char *rest = name + length + 1;
        if (*rest && strcmp(rest, "_16a") != 0 && strcmp(rest, "_32a") != 0) continue;
        const uint32_t count = (uint32_t)(name[length] - '0'), bytes = count * stems[i].size;
        *type = (KnownType){DECLARED_STRUCT, stems[i].element, bytes < 16 ? bytes : 16};
        if (count == 3) type->alignment = 0;
        return true;
    }
    return false;
}

bool known_type(const char *name, KnownType *type) {
    char word[32] = " ";
    const size_t length = strlen(name);
    if (length == 0 || length + 3 > sizeof word) return false;
    for (size_t i = 0; i < length; i++) word[i + 1] = (char)(name[i] == ' ' ? '_' : name[i]);
    word[length + 1] = ' ';
    for (size_t i = 0; i < LENGTH(table); i++) {
        if (!strstr(table[i].names, word)) continue;
        *type = table[i].type;
        return true;
    }
    return known_vector(name, type);
}
