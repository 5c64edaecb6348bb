// Checks a launch of a built-in kernel against its contract.
#include "aot/manifest/lower/launch_parts.h"
#include <inttypes.h>
#include <string.h>

// The kernels move 16 bytes at a time.
enum { VECTOR_BYTES = 16 };

// One launch. Each of its arguments is a parameter, since a built-in kernel takes no struct.
typedef struct {
    const Lowering *lowering;
    const Step *step;
    const Contract *contract;
    Field *fields; // the contract's, with this launch's values
} Binding;

static const Term *term_of(const Binding *binding, size_t index) {
    return &binding->contract->terms[CONTRACT_PARAMETERS + index];
}

static Field *field_of(const Binding *binding, size_t index) {
    return &binding->fields[CONTRACT_PARAMETERS + index];
}

// A hook's bucket and wire have one axis.
static uint64_t bytes_of(const Lowering *lowering, const Argument *argument) {
    Argument uncast = *argument;
    uncast.is_cast = false;
    return type_size(lowering_type(lowering, &uncast)) *
           (argument->tensor < TENSOR_WIRE ? view_count(argument->view) : lowering->bucket->length);
}

static Status set_value(const Binding *binding, size_t index) {
    const Lowering *lowering = binding->lowering;
    const Argument *argument = &binding->step->arguments[index];
    Value *value = &field_of(binding, index)->value;
    if (is_tensor(argument))
        value->integer =
            (int64_t)(bytes_of(lowering, argument) / type_size(lowering_type(lowering, argument)));
    if (argument->use != USE_VALUE) return STATUS_OK;
    TRY(expression_evaluate(argument->value, lowering->fields, false, value));
    if (argument->type == TYPE_BOOL || value->type == VALUE_BOOL)
        *value = value_int(value->integer);
    return STATUS_OK;
}

// Appends the values of the names in one of the contract's expressions: " (rows is 8, Width is
// 64)".
static void append_values(const Binding *binding, const char *text) {
    size_t shown = 0;
    for (size_t i = 0; i < binding->contract->field_count; i++) {
        const Field *field = &binding->fields[i];
        bool is_named = false;
        for (const char *at = text; *at; at += name_length(at) ? name_length(at) : 1)
            is_named |= name_length(at) == strlen(field->name) &&
                        strncmp(at, field->name, name_length(at)) == 0;
        if (is_named && binding->contract->terms[i].use == USE_VALUE)
            failure_append("%s%s is %s", shown++ ? ", " : " (", field->name,
                           value_show(binding->lowering->pool, field->value));
    }
    if (shown) failure_append(")");
}

// `first` is CONTRACT_GRID or CONTRACT_BLOCK.
static Status choose_extents(const Binding *binding, size_t first, const Extents *given,
                             uint32_t sizes[3]) {
    const Contract *contract = binding->contract;
    const char *what = first == CONTRACT_GRID ? "grid" : "block";
    for (size_t i = 0; i < 3; i++) {
        Value usual = value_int(1);
        if (contract->extents[first + i])
            TRY(at_place(given->place, expression_evaluate(contract->extents[first + i],
                                                           binding->fields, false, &usual)));
        // A tensor that is too small for one block gets its own message later.
        const int64_t size = usual.integer < 1           ? 1
                             : usual.integer > INT32_MAX ? INT32_MAX
                                                         : usual.integer;
        if (!given->sizes[0]) sizes[i] = (uint32_t)size;
        if (sizes[i] != size && !(contract->terms[first + i].flags & TERM_FREE))
            return MISTAKE(given->place,
                           "the %s's %c size is %u, and %s needs %" PRId64
                           "; leave `%s` out to get the right one",
                           what, (char)('x' + i), sizes[i], contract->name, size, what);
        binding->fields[first + i].value = value_int(sizes[i]);
    }
    return STATUS_OK;
}

static Status check_requirement(const Binding *binding, Condition requirement) {
    bool holds;
    TRY(at_place(binding->step->place,
                 expression_truth(requirement.expression, binding->fields, "require", &holds)));
    if (holds) return STATUS_OK;
    const bool is_grid = strstr(requirement.text, "grid_");
    const Status status =
        MISTAKE(is_grid ? binding->step->launch->grid.place : binding->step->place, "%s needs %s",
                binding->contract->name, requirement.text);
    append_values(binding, requirement.text);
    if (is_grid) failure_append("; leave `grid` out to get the right one");
    return status;
}

static Status check_use(const Binding *binding, size_t index) {
    Argument *argument = &binding->step->arguments[index];
    const Term *term = term_of(binding, index);
    const char *kernel = binding->contract->name, *name = field_of(binding, index)->name;
    if (argument->use == USE_NULL)
        return term->flags & TERM_OPTIONAL
                   ? STATUS_OK
                   : MISTAKE(argument->place, "%s needs a tensor for `%s`, and this is null",
                             kernel, name);
    Value adds = value_int(0);
    if (term->adds.expression)
        TRY(expression_evaluate(term->adds.expression, binding->fields, false, &adds));
    const Use use = adds.integer ? USE_INOUT : term->use;
    argument->is_only_written = use == USE_OUT;
    if (argument->use == use || argument->use == USE_INOUT) return STATUS_OK;
    static const char *const verbs[] = {"only reads", "writes", "reads and writes"};
    return MISTAKE(argument->place,
                   "%s %s `%s`%s%s; mark '%s' %s, or check the order of the arguments", kernel,
                   verbs[use], name, adds.integer ? " when it is told to " : "",
                   adds.integer ? term->adds.text : "", argument->reference->name, use_names[use]);
}

// Whether some of the view's last axes together have `row` elements.
static bool has_rows_of(View view, uint64_t row) {
    uint64_t length = 1;
    for (size_t a = view.rank; a-- > 0 && length < row;) length *= view.axes[a].size;
    return length == row;
}

// Whether a view with exactly the contract's elements also has its shape. The view may join axes of
// the contract, as [batch * sequence, width] does, or split one, as [..., heads, size] does. `rows`
// are as `measure` gives them.
static bool has_shape_of(View view, const uint64_t *rows) {
    for (size_t r = 1; r < CONTRACT_RANK_MAX; r++) {
        // Take the view's axes from the last, until they hold a row of the contract. `outer` counts
        // their elements, and `inner` those without the axis that was taken last.
        uint64_t inner = 1, outer = 1;
        for (size_t a = view.rank; a-- > 0 && outer < rows[r];) {
            inner = outer;
            outer *= view.axes[a].size;
        }
        // If the row ends inside that axis, the axis must be made of whole axes of the contract.
        bool is_start = inner == 1, is_end = false;
        for (size_t other = 0; other < CONTRACT_RANK_MAX; other++) {
            is_start |= rows[other] == inner;
            is_end |= rows[other] == outer;
        }
        if (outer != rows[r] && !(is_start && is_end)) return false;
    }
    return true;
}

// `rows[a]` gets the elements of the axes from `a` on, or UINT64_MAX if they are too many to count.
static Status measure(const Binding *binding, size_t index, uint64_t rows[CONTRACT_RANK_MAX + 1]) {
    const Term *term = term_of(binding, index);
    rows[CONTRACT_RANK_MAX] = 1;
    for (size_t a = CONTRACT_RANK_MAX; a-- > 0;) {
        Value size;
        rows[a] = rows[a + 1];
        if (!term->axes[a]) continue;
        TRY(at_place(binding->step->place,
                     expression_evaluate(term->axes[a], binding->fields, false, &size)));
        if (size.integer < 0) {
            const Status status =
                MISTAKE(binding->step->place, "%s can't take a negative size for `%s`",
                        binding->contract->name, field_of(binding, index)->name);
            append_values(binding, term->size->text);
            return status;
        }
        if (__builtin_mul_overflow(rows[a], (uint64_t)size.integer, &rows[a])) rows[a] = UINT64_MAX;
    }
    return STATUS_OK;
}

static Status check_tensor(const Binding *binding, size_t index) {
    const Lowering *lowering = binding->lowering;
    Argument *argument = &binding->step->arguments[index];
    const Term *term = term_of(binding, index);
    const Field *field = field_of(binding, index);
    const uint64_t count = (uint64_t)field->value.integer;
    const View view = argument->view;
    if (argument->tensor < TENSOR_WIRE && !view_is_dense(view))
        return MISTAKE(argument->place,
                       "this slice of '%s' has gaps, and %s takes `%s` with none; copy it to a "
                       "tensor of its own",
                       argument->reference->name, binding->contract->name, field->name);
    uint64_t rows[CONTRACT_RANK_MAX + 1];
    TRY(measure(binding, index, rows));
    const uint64_t needed = rows[0];
    const bool is_whole = term->flags & TERM_WHOLE;
    // A flat tensor says nothing of rows, and nor does the shape of one that is cast.
    const bool is_flat = view.rank < 2 || argument->is_cast;
    const bool fits =
        count == needed ? has_shape_of(view, rows) : !is_whole && has_rows_of(view, rows[1]);
    if (count < needed || !(is_flat || fits)) {
        const Status status = MISTAKE(argument->place, "%s takes `%s` as [%s]",
                                      binding->contract->name, field->name, term->size->text);
        append_values(binding, term->size->text);
        failure_append(", which is %" PRIu64 " element%s, and '%s' has %" PRIu64 " here", needed,
                       needed == 1 ? "" : "s", argument->reference->name, count);
        if (count > needed) failure_append("; correct the sizes, or pass a slice");
        if (count == needed)
            failure_append(
                ", in rows of another length; correct the sizes or, to pass it as a flat "
                "array, write `%s as TYPE`",
                argument->reference->name);
        return status;
    }
    const uint32_t size = type_size(lowering_type(lowering, argument));
    const uint64_t offset = lowering_address(lowering, argument).offset;
    argument->spare_bytes = needed ? (count - needed) * size : 0;
    if (offset % VECTOR_BYTES == 0 || needed == 1 || term->flags & TERM_UNALIGNED) return STATUS_OK;
    return MISTAKE(
        argument->place,
        "%s needs `%s` aligned to %d bytes, and this slice starts at byte %" PRIu64 " of '%s'",
        binding->contract->name, field->name, VECTOR_BYTES, offset, argument->reference->name);
}

static Status check_overlap(const Binding *binding, size_t first, size_t second) {
    const Lowering *lowering = binding->lowering;
    const Argument *a = &binding->step->arguments[first], *b = &binding->step->arguments[second];
    const Term *a_term = term_of(binding, first), *b_term = term_of(binding, second);
    const int writers = (a_term->use != USE_IN) + (b_term->use != USE_IN);
    if (!is_tensor(a) || !is_tensor(b) || writers == 0) return STATUS_OK;
    const Address from = lowering_address(lowering, a), to = lowering_address(lowering, b);
    if (from.kind != to.kind || from.index != to.index ||
        from.offset + bytes_of(lowering, a) - a->spare_bytes <= to.offset ||
        to.offset + bytes_of(lowering, b) - b->spare_bytes <= from.offset)
        return STATUS_OK;
    if (writers == 1 && a_term->flags & b_term->flags & TERM_IN_PLACE && from.offset == to.offset &&
        lowering_type(lowering, a) == lowering_type(lowering, b))
        return STATUS_OK;
    return MISTAKE(b->place,
                   "`%s` and `%s` overlap in '%s', and %s would overwrite one while it uses the "
                   "other; give each its own memory",
                   field_of(binding, first)->name, field_of(binding, second)->name,
                   b->reference->name, binding->contract->name);
}

Status contract_apply(const Lowering *lowering, const Step *step, Launch *launch) {
    const Contract *contract = lowering->contracts[step->kernel];
    const size_t count = contract->parameter_count;
    Binding binding = {lowering, step, contract, NULL};
    if (step->argument_count != count)
        return MISTAKE(step->place, "%s takes %zu arguments, and no struct", contract->name, count);
    TRY(fields_extend(lowering->step_pool, contract->fields, contract->field_count, 0,
                      &binding.fields));
    for (size_t i = 0; i < count; i++) {
        if ((step->arguments[i].use == USE_VALUE) != (term_of(&binding, i)->use == USE_VALUE))
            return MISTAKE(step->arguments[i].place, "this is not what %s takes for `%s`",
                           contract->name, field_of(&binding, i)->name);
        TRY(set_value(&binding, i));
    }
    for (size_t i = 0; i < count; i++)
        if (term_of(&binding, i)->use != USE_VALUE) TRY(check_use(&binding, i));
    TRY(choose_extents(&binding, CONTRACT_BLOCK, &step->launch->block, launch->block));
    TRY(choose_extents(&binding, CONTRACT_GRID, &step->launch->grid, launch->grid));
    for (size_t i = 0; i < contract->requirement_count; i++)
        TRY(check_requirement(&binding, contract->requirements[i]));
    for (size_t i = 0; i < count; i++)
        if (is_tensor(&step->arguments[i])) TRY(check_tensor(&binding, i));
    for (size_t i = 0; i < count; i++)
        for (size_t earlier = 0; earlier < i; earlier++) TRY(check_overlap(&binding, earlier, i));
    return STATUS_OK;
}
