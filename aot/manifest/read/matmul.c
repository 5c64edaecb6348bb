// Reads a `matmul` step.
#include <string.h>

#include "aot/manifest/read/step_kinds.h"

// Reads one tensor as the step's next argument, with its ^T if it is a factor.
static Status read_part(const Scope *scope, Cursor *cursor, MatmulPart part, MatmulSpec *spec,
                        Step *step) {
    Use use = matmul_writes(spec->activation, part) ? USE_OUT : USE_IN;
    if (part == MATMUL_RESULT && spec->accumulates) use = USE_INOUT;
    spec->parts[spec->part_count++] = part;
    TRY(scope_read_tensor(scope, cursor, cursor_place(cursor), use, step));
    if (part > MATMUL_B || !cursor_accept(cursor, '^')) return STATUS_OK;
    spec->is_transposed[part] = true;
    return cursor_expect(cursor, 'T');
}

static Status read_formula(const Scope *scope, const Item *item, MatmulSpec *spec, Step *step) {
    Cursor cursor;
    TRY(scope_cursor(scope, item, "matmul", &cursor));
    spec->accumulates = strstr(item->text, "+=") != NULL;
    TRY(read_part(scope, &cursor, MATMUL_RESULT, spec, step));
    if (spec->accumulates) TRY(cursor_expect(&cursor, '+'));
    TRY(cursor_expect(&cursor, '='));
    TRY(read_part(scope, &cursor, MATMUL_A, spec, step));
    TRY(cursor_expect(&cursor, '@'));
    TRY(read_part(scope, &cursor, MATMUL_B, spec, step));
    return cursor_expect_end(&cursor);
}

Status matmul_read(const Scope *scope, const Item *item, GraphSpec *graph) {
    const Item *formula = item_member(item, "matmul"), *scale = item_member(item, "scale");
    Cursor cursor;
    MatmulSpec *spec;
    NEW(scope->pool, spec, 1);
    Step step = {STEP_MATMUL, formula->place, .matmul = spec};
    TRY(manifest_choice(item, "activation", activation_names, &spec->activation));
    const Status status = read_formula(scope, formula, spec, &step);
    if (status == STATUS_INVALID)
        failure_append(" (a matmul is written like `y = x @ w^T` or `dw += dy^T @ x`)");
    TRY(status);
    for (MatmulPart part = MATMUL_ADDEND; part < MATMUL_PART_COUNT; part++) {
        const Item *tensor = item_member(item, matmul_part_names[part]);
        if (!tensor) continue;
        if (part == MATMUL_ADDEND && spec->accumulates)
            return MISTAKE(tensor->place, "a matmul adds one matrix; use += or add, not both");
        TRY(scope_cursor(scope, tensor, matmul_part_names[part], &cursor));
        TRY(read_part(scope, &cursor, part, spec, &step));
        TRY(cursor_expect_end(&cursor));
    }
    if (scale) {
        TRY(scope_cursor(scope, scale, "scale", &cursor));
        TRY(expression_parse(&cursor, &spec->scale));
        TRY(cursor_expect_end(&cursor));
    }
    APPEND(scope->pool, graph->steps, graph->step_count, step);
    return STATUS_OK;
}
