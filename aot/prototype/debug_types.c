#include "aot/prototype/debug_types.h"

#include <string.h>

#include "aot/prototype/dwarf.h"
#include "aot/prototype/known_types.h"
#include "aot/prototype/ptx_usage.h"

// These bound the work for types that are malformed, or larger than any kernel's arguments.
enum { DEPTH_MAX = 64, VISITS_MAX = 1 << 18, STRUCT_BYTES_MAX = 1 << 15 };

typedef struct {
    Pool *pool;
    Declaration *parameter;
    size_t visits;
} Walk;

static const DwarfEntry nothing = {.name = ""};

// The type under its qualifiers and other names.
static const DwarfEntry *plain(const DwarfEntry *type, bool *is_const) {
    for (int depth = 0; type && depth < DEPTH_MAX; depth++, type = type->type) {
        if (type->tag == TAG_CONST && is_const) *is_const = true;
        if (type->tag != TAG_CONST && type->tag != TAG_VOLATILE && type->tag != TAG_RESTRICT &&
            type->tag != TAG_TYPEDEF)
            return type;
    }
    return &nothing;
}

static bool is_pointer(const DwarfEntry *type) {
    return type->tag == TAG_POINTER || type->tag == TAG_REFERENCE;
}

static bool is_struct(const DwarfEntry *type) {
    return type->tag == TAG_STRUCT || type->tag == TAG_CLASS;
}

static bool is_member(const DwarfEntry *entry) {
    return (entry->tag == TAG_MEMBER || entry->tag == TAG_INHERITANCE) && entry->has_offset;
}

// The type of an array's elements, through all its axes. Any other type is an array of one.
static const DwarfEntry *element_of(const DwarfEntry *type, bool *is_const, uint64_t *count) {
    *count = 1;
    type = plain(type, is_const);
    for (int depth = 0; type->tag == TAG_ARRAY && depth < DEPTH_MAX; depth++) {
        for (const DwarfEntry *axis = type->first_child; axis; axis = axis->next_sibling)
            *count *= axis->count;
        type = plain(type->type, is_const);
    }
    return type;
}

static const char *number_name(const DwarfEntry *type) {
    if (type->encoding == ENCODING_BOOLEAN) return "bool";
    const bool is_signed = type->encoding == ENCODING_SIGNED || type->tag == TAG_ENUMERATION;
    Type first = is_signed ? TYPE_I8 : TYPE_U8, last = first + 3;
    if (type->encoding == ENCODING_FLOAT) first = TYPE_F32, last = TYPE_F64;
    for (Type one = first; one <= last; one++)
        if (type_size(one) == type->size) return type_names[one];
    return "";
}

// A struct or union whose members all have one type is a vector of it. Any other takes any tensor.
static const char *pointee_of(Walk *walk, const DwarfEntry *type, int depth) {
    KnownType known;
    uint64_t count;
    type = element_of(type, NULL, &count);
    if (known_type(type->name, &known)) return known.element;
    if (is_pointer(type)) return "u64";
    if (type->tag == TAG_BASE || type->tag == TAG_ENUMERATION) return number_name(type);
    if (!is_struct(type) && type->tag != TAG_UNION) return "";
    if (depth == DEPTH_MAX || walk->visits++ > VISITS_MAX) return "";
    const char *common = NULL;
    for (const DwarfEntry *member = type->first_child; member; member = member->next_sibling) {
        if (!is_member(member)) continue;
        const char *its = pointee_of(walk, member->type, depth + 1);
        // Such a struct is often somebody's own small float.
        if (strcmp(its, "u16") == 0 || strcmp(its, "i16") == 0) its = "b16";
        if (member->is_bit_field || (common && strcmp(common, its) != 0)) return "";
        common = its;
    }
    return common ? common : "";
}

// `type` is plain.
static Declaration declare(Walk *walk, const DwarfEntry *type) {
    if (type->tag == TAG_BASE || type->tag == TAG_ENUMERATION) {
        if (type->size > sizeof(uint64_t)) return (Declaration){0};
        return (Declaration){.kind = type->encoding == ENCODING_FLOAT ? DECLARED_FLOAT
                                                                      : DECLARED_INTEGER};
    }
    if (!is_pointer(type)) return (Declaration){0};
    bool is_const = false;
    uint64_t count;
    KnownType known;
    const DwarfEntry *element = element_of(type->type, &is_const, &count);
    return (Declaration){DECLARED_POINTER, pointee_of(walk, element, 0),
                         .flags = is_const ? DECLARED_CONST : 0,
                         .alignment = known_type(element->name, &known) ? known.alignment : 0};
}

static Status add_leaf(Walk *walk, Declaration leaf, const char *name, uint64_t offset,
                       uint64_t size) {
    Declaration *parameter = walk->parameter;
    const Declaration *last =
        parameter->member_count ? &parameter->members[parameter->member_count - 1] : NULL;
    if (size == 0 || size > STRUCT_BYTES_MAX || offset > STRUCT_BYTES_MAX ||
        (last && offset < last->offset + last->size))
        return STATUS_OK;
    leaf.name = name;
    leaf.offset = (uint32_t)offset;
    leaf.size = (uint32_t)size;
    APPEND(walk->pool, parameter->members, parameter->member_count, leaf);
    return STATUS_OK;
}

// An array of bytes is often padding, so a manifest may give it in any pieces.
static bool is_byte_array(const DwarfEntry *element, uint64_t count) {
    KnownType known;
    return count > 1 && known_type(element->name, &known) &&
           name_index(type_names, known.element) < 0;
}

// Whether it is a float of 8 or 16 bits, or several. A manifest gives those as integers of their
// bits.
static bool is_small_float(const DwarfEntry *element) {
    KnownType known;
    if (!known_type(element->name, &known)) return false;
    const int type = name_index(type_names, known.element);
    return type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_F8E4M3 || type == TYPE_F8E5M2;
}

static Status add_members(Walk *walk, const DwarfEntry *type, const char *name, uint64_t offset,
                          int depth);

static Status add_struct(Walk *walk, const DwarfEntry *type, const char *name, uint64_t offset,
                         int depth) {
    for (const DwarfEntry *member = type->first_child; member; member = member->next_sibling) {
        // Bit fields share their bytes, so they go unchecked, as padding does.
        if (!is_member(member) || member->is_bit_field) continue;
        // NVIDIA's front end makes a member of each base class.
        const bool is_named = member->name[0] && strncmp(member->name, "__b_", 4) != 0;
        const char *path =
            is_named ? pool_format(walk->pool, "%s%s%s", name, name[0] ? "." : "", member->name)
                     : name;
        NEED(path);
        TRY(add_members(walk, member->type, path, offset + member->offset, depth + 1));
    }
    return STATUS_OK;
}

static Status add_members(Walk *walk, const DwarfEntry *type, const char *name, uint64_t offset,
                          int depth) {
    uint64_t count;
    const DwarfEntry *element = element_of(type, NULL, &count);
    const uint64_t size = is_pointer(element) ? sizeof(uint64_t) : element->size;
    const bool is_small = is_small_float(element);
    if (is_small || is_byte_array(element, count))
        return add_leaf(walk, (Declaration){.flags = is_small ? DECLARED_SMALL_FLOAT : 0}, name,
                        offset, count * size);
    for (uint64_t i = 0; i < count && depth < DEPTH_MAX && walk->visits++ < VISITS_MAX; i++) {
        const char *path = count > 1 ? pool_format(walk->pool, "%s[%zu]", name, (size_t)i) : name;
        NEED(path);
        if (is_struct(element))
            TRY(add_struct(walk, element, path, offset + i * size, depth));
        else
            TRY(add_leaf(walk, declare(walk, element), path, offset + i * size, size));
    }
    return STATUS_OK;
}

static Status add_parameter(Pool *pool, const DwarfEntry *type, Prototype *prototype) {
    Declaration parameter = {.kind = DECLARED_STRUCT};
    Walk walk = {pool, &parameter, 0};
    if (is_struct(type))
        TRY(add_struct(&walk, type, "", 0, 0));
    else
        parameter = declare(&walk, type);
    APPEND(pool, prototype->parameters, prototype->count, parameter);
    return STATUS_OK;
}

Status prototype_from_debug(Pool *pool, const char *ptx, const char *symbol, Prototype *prototype) {
    DwarfEntry *entries;
    size_t count, parameter_count;
    TRY(dwarf_read(pool, ptx, &entries, &count));
    TRY(ptx_parameter_count(pool, ptx, symbol, &parameter_count));
    for (size_t i = 0; i < count; i++) {
        if (entries[i].tag != TAG_FUNCTION || strcmp(entries[i].symbol, symbol) != 0) continue;
        Prototype found = {0};
        for (const DwarfEntry *child = entries[i].first_child; child; child = child->next_sibling)
            if (child->tag == TAG_PARAMETER)
                TRY(add_parameter(pool, plain(child->type, NULL), &found));
        if (found.count == parameter_count) *prototype = found;
        break;
    }
    return STATUS_OK;
}
