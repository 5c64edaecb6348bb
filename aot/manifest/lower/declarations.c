#include "aot/manifest/lower/declarations.h"

#include <inttypes.h>

static const Declaration unknown = {0};

static const Declaration *parameter_of(const Lowering *lowering, const Step *step, size_t index) {
    const Prototype *prototype = &lowering->kernels[step->kernel].prototype;
    return index < prototype->count ? &prototype->parameters[index] : &unknown;
}

// The first of the struct's members that ends after `offset`, or NULL.
static const Declaration *member_from(const Declaration *parameter, uint64_t offset) {
    size_t low = 0, high = parameter->member_count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (parameter->members[middle].offset + parameter->members[middle].size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low < parameter->member_count ? &parameter->members[low] : NULL;
}

// A tensor map, or a pointer in a struct whose members aren't known, has its parameter's usage.
static const Declaration *declaration_of(const Declaration *parameter, const Leaf *leaf) {
    const Declaration *member = member_from(parameter, leaf->offset);
    return member && member->kind == DECLARED_POINTER && member->offset == leaf->offset ? member
                                                                                        : parameter;
}

// `out` is taken as `inout` where the kernel only adds, so that what it adds to must be zeroed.
static void bind(Argument *argument, const Declaration *declaration) {
    argument->declaration = declaration;
    argument->is_only_written = declaration->flags & DECLARED_NEVER_READ;
    if (argument->use == USE_OUT && declaration->flags & DECLARED_ACCUMULATES)
        argument->use = USE_INOUT;
}

static Status bind_steps(const Lowering *lowering, const GraphSpec *graph) {
    for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
        Leaf *leaves;
        size_t count;
        if (step->kind != STEP_LAUNCH) continue;
        TRY(leaves_list(lowering->step_pool, step, &leaves, &count));
        for (const Leaf *leaf = leaves; leaf < leaves + count; leaf++)
            if (is_tensor(leaf->argument))
                bind(leaf->argument,
                     declaration_of(parameter_of(lowering, step, leaf->parameter), leaf));
        pool_free(lowering->step_pool);
    }
    return STATUS_OK;
}

Status declarations_bind(const Lowering *lowering) {
    const Unrolled *program = lowering->program;
    for (size_t g = 0; g < program->graph_count; g++)
        TRY(bind_steps(lowering, &program->graphs[g]));
    for (size_t i = 0; i < program->gradient_count; i++) {
        TRY(bind_steps(lowering, &program->gradients[i].before));
        TRY(bind_steps(lowering, &program->gradients[i].after));
    }
    return bind_steps(lowering, &program->compression);
}

typedef struct {
    const Lowering *lowering;
    const Step *step;
} LaunchCheck;

// "argument 2 of 'k'", or "member 'x' of argument 2 of 'k'". `member` may also be the parameter.
static const char *title(LaunchCheck launch, const Leaf *leaf, const Declaration *member) {
    Text text = {.pool = launch.lowering->pool};
    if (member && member->size) text_format(&text, "member '%s' of ", member->name);
    text_format(&text, "argument %zu of '%s'", leaf->parameter + 1,
                launch.lowering->manifest->kernels[launch.step->kernel].name);
    return text_string(&text);
}

static DeclaredKind kind_of(const Argument *argument) {
    if (argument->use == USE_VALUE)
        return argument->type == TYPE_F32 || argument->type == TYPE_F64 ? DECLARED_FLOAT
                                                                        : DECLARED_INTEGER;
    return argument->map || argument->use == USE_OPEN ? DECLARED_STRUCT : DECLARED_POINTER;
}

static const char *kind_name(uint32_t kind) {
    switch (kind) {
    case DECLARED_POINTER: return "a pointer";
    case DECLARED_FLOAT: return "a float";
    case DECLARED_INTEGER: return "an integer";
    default: return "a struct";
    }
}

static const char *argument_name(const Argument *argument) {
    if (argument->map) return "tensor map";
    if (argument->use == USE_VALUE) return type_names[argument->type];
    if (argument->use == USE_NULL) return "null pointer";
    return argument->use == USE_OPEN ? "struct" : "tensor's pointer";
}

// `argument`, of `given` bytes, is passed for something of `taken` bytes.
static Status check_size_and_kind(LaunchCheck launch, const Leaf *leaf, const Declaration *declared,
                                  const Argument *argument, uint64_t given, uint32_t taken) {
    if (given != taken)
        return MISTAKE(argument->place, "%s is %u byte%s, and this %s is %" PRIu64,
                       title(launch, leaf, declared), taken, taken == 1 ? "" : "s",
                       argument_name(argument), given);
    if (declared->kind == DECLARED_UNKNOWN || declared->kind == DECLARED_STRUCT ||
        declared->kind == kind_of(argument))
        return STATUS_OK;
    return MISTAKE(argument->place, "%s is %s, and this is %s", title(launch, leaf, declared),
                   kind_name(declared->kind), kind_name(kind_of(argument)));
}

// A tensor map fills a struct of integers, and so may an integer that is given for a whole struct.
static bool may_span(const Leaf *leaf, const Declaration *member) {
    if (member->kind == DECLARED_UNKNOWN) return true;
    if (leaf->argument->map) return member->kind == DECLARED_INTEGER;
    return leaf->argument == leaf->whole && kind_of(leaf->argument) == DECLARED_INTEGER &&
           member->kind != DECLARED_POINTER && member->size < leaf->size;
}

// `from` is where the leaf before it ended, and `is_last` whether the struct has no more.
static Status check_member(LaunchCheck launch, const Leaf *leaf, const Declaration *parameter,
                           uint64_t from, bool is_last) {
    const Argument *argument = leaf->argument;
    const Declaration *end = parameter->members + parameter->member_count;
    const uint64_t leaf_end = leaf->offset + leaf->size;
    bool is_padding = true;
    for (const Declaration *member = member_from(parameter, from);
         member && member < end && (is_last || member->offset < leaf_end); member++) {
        const bool is_met =
            member->offset < leaf_end && member->offset + member->size > leaf->offset;
        is_padding &= !is_met;
        if (is_met && member->flags & DECLARED_SMALL_FLOAT && kind_of(argument) == DECLARED_FLOAT)
            return MISTAKE(argument->place,
                           "%s holds floats of 8 or 16 bits, and this is an %s; pass the integer "
                           "of their bits",
                           title(launch, leaf, member), argument_name(argument));
        if (is_met ? may_span(leaf, member) : member->kind == DECLARED_UNKNOWN) continue;
        if (member->offset != leaf->offset)
            return MISTAKE(argument->place,
                           "%s starts at byte %u, and no member here does; list every member in "
                           "order, with the padding that alignas or a vector type adds",
                           title(launch, leaf, member), member->offset);
        TRY(check_size_and_kind(launch, leaf, member, argument, leaf->size, member->size));
    }
    if (!is_padding || !is_tensor(argument)) return STATUS_OK;
    return MISTAKE(argument->place,
                   "%s has no member at byte %" PRIu64 ", where this would be; write out the "
                   "padding that alignas or a vector type adds",
                   title(launch, leaf, NULL), leaf->offset);
}

static Status check_pointee(LaunchCheck launch, const Leaf *leaf) {
    const Argument *argument = leaf->argument;
    const Declaration *pointer = argument->declaration;
    const char *name = argument->reference->name;
    const Type type = lowering_type(launch.lowering, argument);
    if (!declaration_takes(pointer, type)) {
        const bool is_type = name_index(type_names, pointer->pointee) >= 0;
        return MISTAKE(
            argument->place,
            "%s points to %s, and '%s' is %s%s; change one of them or, to pass its bytes "
            "as they are, write `%s as %s`",
            title(launch, leaf, pointer), pointer->pointee, name,
            argument->is_cast ? "cast to " : "", type_names[type], name,
            is_type ? pointer->pointee : "TYPE");
    }
    const uint64_t offset = lowering_address(launch.lowering, argument).offset;
    const uint32_t alignment = pointer->alignment ? pointer->alignment : type_size(type);
    if (offset % alignment == 0) return STATUS_OK;
    return MISTAKE(argument->place,
                   "%s must be aligned to %u bytes, and this slice starts at byte %" PRIu64
                   " of '%s'",
                   title(launch, leaf, pointer), alignment, offset, name);
}

static bool is_only_read(const Declaration *pointer) {
    return pointer->flags & DECLARED_CONST || pointer->usage == USAGE_READS;
}

// `inout` on what is only read just orders more steps. But beside an `in` that may be written, it
// shows two arguments in each other's place.
static Status check_directions(LaunchCheck launch, const Leaf *leaves, size_t count) {
    const Leaf *only_read = NULL, *written = NULL;
    for (const Leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        const Argument *argument = leaf->argument;
        if (!is_tensor(argument)) continue;
        const Declaration *pointer = argument->declaration;
        if (argument->use == USE_OUT && is_only_read(pointer))
            return MISTAKE(argument->place,
                           "%s %s, so it can't write '%s'; check the order of the arguments, or "
                           "mark this `in`",
                           title(launch, leaf, pointer),
                           pointer->flags & DECLARED_CONST ? "points to const" : "is only read",
                           argument->reference->name);
        const bool is_own = pointer->kind == DECLARED_POINTER || leaf->size == leaf->whole_size;
        if (argument->use == USE_IN && is_own && pointer->usage == USAGE_WRITES)
            return MISTAKE(argument->place,
                           "%s is written, and '%s' is marked `in`; check the order of the "
                           "arguments, or mark this out or inout",
                           title(launch, leaf, pointer), argument->reference->name);
        if (argument->use == USE_INOUT && is_only_read(pointer)) only_read = leaf;
        if (argument->use == USE_IN && is_own && may_write(argument)) written = leaf;
    }
    if (!only_read || !written) return STATUS_OK;
    return MISTAKE(only_read->argument->place,
                   "%s is only read, and '%s' is marked inout, while '%s' is marked `in` where the "
                   "kernel may write; check the order of the arguments",
                   title(launch, only_read, only_read->argument->declaration),
                   only_read->argument->reference->name, written->argument->reference->name);
}

Status declarations_check(const Lowering *lowering, const Step *step, const Leaf *leaves,
                          size_t count) {
    const LaunchCheck launch = {lowering, step};
    const CubinKernel *kernel = &lowering->details[step->kernel];
    const size_t given = count ? leaves[count - 1].parameter + 1 : 0;
    if (given != kernel->parameter_count)
        return MISTAKE(step->place, "'%s' takes %zu argument%s, and this gives %zu",
                       lowering->manifest->kernels[step->kernel].name, kernel->parameter_count,
                       kernel->parameter_count == 1 ? "" : "s", given);
    for (const Leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        const Declaration *parameter = parameter_of(lowering, step, leaf->parameter);
        const bool is_first = leaf == leaves || leaf[-1].whole != leaf->whole;
        const bool is_last = leaf + 1 == leaves + count || leaf[1].whole != leaf->whole;
        if (is_first)
            TRY(check_size_and_kind(launch, leaf, parameter, leaf->whole, leaf->whole_size,
                                    kernel->parameters[leaf->parameter].size));
        if (parameter->member_count)
            TRY(check_member(launch, leaf, parameter,
                             is_first ? 0 : leaf[-1].offset + leaf[-1].size, is_last));
        if (is_tensor(leaf->argument) && !leaf->argument->map) TRY(check_pointee(launch, leaf));
    }
    return check_directions(launch, leaves, count);
}
