#include "aot/manifest/lower/contract.h"

#include <string.h>

#include "aot/prototype/mangled.h"

#define OPENING "/* contract\n"

static Status add_name(Pool *pool, Contract *contract, const char *name, Term term) {
    size_t count = contract->field_count;
    APPEND(pool, contract->terms, count, term);
    APPEND(pool, contract->fields, contract->field_count, (Field){FIELD_DIM, name, value_int(0)});
    return STATUS_OK;
}

static Status start(Pool *pool, const Contract *contract, const Item *item, Cursor *cursor) {
    return cursor_start(pool, item, "a part of a contract", contract->fields, contract->field_count,
                        cursor);
}

static Status read_parameter(Cursor *cursor, Contract *contract) {
    const char *name;
    Term term = {.use = USE_VALUE};
    TRY(cursor_name(cursor, "a parameter", &name));
    if (name_index(use_names, name) >= 0) {
        term.use = (Use)name_index(use_names, name);
        TRY(cursor_name(cursor, "a tensor", &name));
    }
    if (cursor_accept(cursor, '?')) term.flags = TERM_OPTIONAL;
    contract->parameter_count++;
    return add_name(cursor->pool, contract, name, term);
}

static Status read_kernel(Pool *pool, const Item *item, Spellings arguments, Contract *contract) {
    static const char *const extents[] = {"grid_x",  "grid_y",  "grid_z",
                                          "block_x", "block_y", "block_z"};
    Cursor cursor;
    for (size_t i = 0; i < LENGTH(extents); i++)
        TRY(add_name(pool, contract, extents[i], (Term){.use = USE_VALUE}));
    TRY(start(pool, contract, item, &cursor));
    TRY(cursor_name(&cursor, "a kernel", &contract->name));
    Cursor list = cursor;
    list.at += strcspn(list.at, "(");
    TRY(cursor_expect(&list, '('));
    do {
        TRY(read_parameter(&list, contract));
    } while (cursor_accept(&list, ','));
    TRY(cursor_expect(&list, ')'));
    for (size_t i = 0; i < arguments.count; i++) {
        const char *name;
        TRY(cursor_expect(&cursor, i ? ',' : '<'));
        TRY(cursor_name(&cursor, "a template parameter", &name));
        TRY(add_name(pool, contract, name, (Term){.use = USE_VALUE}));
        TRY(value_parse(arguments.items[i], &contract->fields[contract->field_count - 1].value));
    }
    return STATUS_OK;
}

// One to three expressions, with commas between them.
static Status read_axes(Pool *pool, const Contract *contract, const Item *item,
                        const Expression *axes[3]) {
    Cursor cursor;
    size_t count = 0;
    TRY(start(pool, contract, item, &cursor));
    do {
        TRY(expression_parse(&cursor, &axes[count++]));
    } while (count < 3 && cursor_accept(&cursor, ','));
    return cursor_expect_end(&cursor);
}

static Status read_condition(Pool *pool, const Contract *contract, const Item *item,
                             Condition *condition) {
    Cursor cursor;
    condition->text = item->text;
    TRY(start(pool, contract, item, &cursor));
    TRY(condition_parse(&cursor, &condition->expression));
    return cursor_expect_end(&cursor);
}

// Gives each name in the list all that `more` has.
static Status add_to_terms(Pool *pool, const Contract *contract, const Item *list,
                           const Term *more) {
    Cursor cursor;
    TRY(start(pool, contract, list, &cursor));
    do {
        const char *name;
        TRY(cursor_name(&cursor, "a name", &name));
        const Field *field = field_find(contract->fields, contract->field_count, name);
        if (!field) return MISTAKE(list->place, "there is no '%s'", name);
        Term *term = &contract->terms[field - contract->fields];
        term->flags |= more->flags;
        if (more->size) {
            term->size = more->size;
            for (size_t i = 0; i < CONTRACT_RANK_MAX; i++) term->axes[i] = more->axes[i];
        }
        if (more->adds.expression) term->adds = more->adds;
    } while (cursor_accept(&cursor, ','));
    return cursor_expect_end(&cursor);
}

static Status read_terms(Pool *pool, const Item *root, const Contract *contract) {
    static const struct {
        const char *key;
        uint32_t flag;
    } lists[] = {{"whole", TERM_WHOLE},
                 {"unaligned", TERM_UNALIGNED},
                 {"in_place", TERM_IN_PLACE},
                 {"free", TERM_FREE}};
    const Item *sizes, *adds = item_member(root, "adds");
    for (size_t i = 0; i < LENGTH(lists); i++) {
        const Item *list = item_member(root, lists[i].key);
        if (list) TRY(add_to_terms(pool, contract, list, &(Term){.flags = lists[i].flag}));
    }
    TRY(item_require(root, "a contract", "sizes", &sizes));
    for (size_t i = 0; i < sizes->count; i++) {
        Term more = {.size = sizes->members[i].value};
        TRY(read_axes(pool, contract, more.size, more.axes));
        TRY(add_to_terms(pool, contract, sizes->members[i].name, &more));
    }
    for (size_t i = 0; adds && i < adds->count; i++) {
        Term more = {0};
        TRY(read_condition(pool, contract, adds->members[i].value, &more.adds));
        TRY(add_to_terms(pool, contract, adds->members[i].name, &more));
    }
    for (size_t i = 0; i < contract->field_count; i++)
        if (contract->terms[i].use != USE_VALUE && !contract->terms[i].size)
            return MISTAKE(sizes->place, "'%s' has no size", contract->fields[i].name);
    return STATUS_OK;
}

static Status read_contract(Pool *pool, const Item *root, Spellings arguments, Contract *contract) {
    static const char *const keys[] = {"kernel", "sizes", "whole", "unaligned", "adds", "in_place",
                                       "grid",   "block", "free",  "require",   NULL};
    const Item *grid, *block, *conditions = item_member(root, "require");
    TRY(item_expect_members(root, "a contract", keys));
    TRY(read_kernel(pool, item_member(root, "kernel"), arguments, contract));
    TRY(read_terms(pool, root, contract));
    TRY(item_require(root, "a contract", "grid", &grid));
    TRY(item_require(root, "a contract", "block", &block));
    TRY(read_axes(pool, contract, grid, &contract->extents[CONTRACT_GRID]));
    TRY(read_axes(pool, contract, block, &contract->extents[CONTRACT_BLOCK]));
    for (size_t i = 0; i < item_count(conditions); i++) {
        Condition requirement;
        TRY(read_condition(pool, contract, item_at(conditions, i), &requirement));
        APPEND(pool, contract->requirements, contract->requirement_count, requirement);
    }
    return STATUS_OK;
}

Status contract_read(Pool *pool, const KernelSpec *kernel, const char *symbol,
                     const Contract **contract) {
    Demangled demangled;
    TRY(demangle(pool, symbol, &demangled));
    const char *name = demangled.name ? demangled.name : symbol, *at = kernel->text;
    const char *head = pool_format(pool, OPENING "kernel: %s%c", name,
                                   demangled.template_arguments.count ? '<' : '(');
    NEED(head);
    at = strstr(at, head);
    if (!at) return FAILURE(STATUS_INVALID, "%s has no contract for '%s'", kernel->source, name);
    at += strlen(OPENING);
    const char *text = pool_copy(pool, at, (size_t)(strstr(at, "*/") - at));
    const char *file = pool_format(pool, "the contract of %s", name);
    const Item *root;
    Contract *made;
    NEED(text && file);
    NEW(pool, made, 1);
    TRY(document_parse(pool, file, text, &root));
    *contract = made;
    return read_contract(pool, root, demangled.template_arguments, made);
}
