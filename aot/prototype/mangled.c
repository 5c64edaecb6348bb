#include "aot/prototype/mangled.h"

#include <stdlib.h>
#include <string.h>

#include "aot/prototype/known_types.h"

// Going backwards, how a character changes the depth of brackets.
static int closes(char c) { return (strchr(")]>}", c) != NULL) - (strchr("([<{", c) != NULL); }

static bool cut_suffix(char *text, const char *suffix) {
    const size_t length = strlen(text), its = strlen(suffix);
    if (length < its || strcmp(text + length - its, suffix) != 0) return false;
    text[length - its] = '\0';
    return true;
}

// If the text ends with the bracket `closing`, cuts that list off and splits it at its own commas.
static Status cut_list(Pool *pool, char *text, char closing, Spellings *list) {
    char *end = text + strlen(text), *start = end;
    if (end == text || end[-1] != closing) return STATUS_OK;
    int depth = 0;
    do depth += closes(*--start);
    while (depth > 0 && start > text);
    *start++ = end[-1] = '\0';
    cut_suffix(start, " ");
    depth = 0;
    for (char *at = start; *start; at++) {
        if (*at && (*at != ',' || depth)) {
            depth += closes(*at);
            continue;
        }
        APPEND(pool, list->items, list->count, start + (*start == ' '));
        start = at + (*at != '\0');
        *at = '\0';
    }
    return STATUS_OK;
}

Status demangle(Pool *pool, const char *symbol, Demangled *demangled) {
    *demangled = (Demangled){.name = symbol};
    if (strncmp(symbol, "_Z", 2) != 0) return STATUS_OK;
    int outcome;
    char *made = __cxa_demangle(symbol, NULL, NULL, &outcome);
    demangled->name = NULL;
    if (!made) return outcome == -1 ? NO_MEMORY() : STATUS_OK;
    char *text = pool_string(pool, made);
    free(made);
    NEED(text);
    TRY(cut_list(pool, text, ')', &demangled->parameters));
    TRY(cut_list(pool, text, '>', &demangled->template_arguments));
    demangled->name = strncmp(text, "void ", 5) == 0 ? text + 5 : text;
    return STATUS_OK;
}

Status spellings_of_parameters(Pool *pool, const char *type, Spellings *parameters) {
    char *text = pool_string(pool, type);
    NEED(text);
    *parameters = (Spellings){0};
    return cut_list(pool, text, ')', parameters);
}

// Returns whether one of them was const.
static bool cut_qualifiers(char *type) {
    bool is_const = false;
    for (;;) {
        if (cut_suffix(type, " const"))
            is_const = true;
        else if (!cut_suffix(type, " volatile") && !cut_suffix(type, " restrict"))
            return is_const;
    }
}

// `float (&) [4]` and `float (*) [2][2]` are pointers to floats.
static bool cut_pointer(char *type) {
    if (cut_suffix(type, "*") || cut_suffix(type, "&")) return true;
    char *array = strstr(type, " (&) [");
    if (!array) array = strstr(type, " (*) [");
    if (!array || type[strlen(type) - 1] != ']') return false;
    *array = '\0';
    return true;
}

static bool look_up(const char *type, KnownType *known) {
    const char *colon = strrchr(type, ':');
    return known_type(colon ? colon + 1 : type, known);
}

// Fills in a declaration from its type's name. Returns false if debug information could tell more.
static bool declare(char *type, Declaration *declaration) {
    KnownType known;
    cut_qualifiers(type);
    if (!cut_pointer(type)) {
        if (!look_up(type, &known)) return false;
        declaration->kind = known.kind;
        return known.kind != DECLARED_STRUCT;
    }
    declaration->kind = DECLARED_POINTER;
    if (cut_qualifiers(type)) declaration->flags |= DECLARED_CONST;
    if (cut_pointer(type))
        known = (KnownType){.element = "u64"};
    else if (!look_up(type, &known))
        return false;
    declaration->pointee = known.element;
    declaration->alignment = known.alignment;
    return true;
}

Status prototype_from_types(Pool *pool, Spellings types, Prototype *prototype, bool *is_whole) {
    *prototype = (Prototype){.count = types.count};
    *is_whole = true;
    NEW(pool, prototype->parameters, types.count);
    for (size_t i = 0; i < types.count; i++) {
        char *type = pool_string(pool, types.items[i]);
        NEED(type);
        *is_whole &= declare(type, &prototype->parameters[i]);
    }
    return STATUS_OK;
}
