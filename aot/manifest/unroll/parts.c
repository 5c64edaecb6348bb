#include "aot/manifest/unroll/parts.h"

#include <string.h>

#include "aot/passes/layout.h"

enum { PARTS_MAX = 1 << 18, TENSORS_MAX = 1 << 20 };

typedef struct {
    Pool *pool;
    const Manifest *manifest;
    Unrolled *program;
    size_t part_count;
} PartBuilder;

// Says which part a mistake is in.
static Status in_part(const Instance *instance, Status status) {
    if (status == STATUS_INVALID && instance->prefix[0])
        failure_append(" (in %.*s)", (int)strlen(instance->prefix) - 1, instance->prefix);
    return status;
}

static Status make_shape(Pool *pool, const TensorSpec *spec, const Field *fields, Tensor *tensor) {
    NEW(pool, tensor->axes, spec->rank);
    uint64_t elements = 1;
    for (size_t a = spec->rank; a-- > 0;) {
        int64_t size;
        TRY(expression_integer(spec->shape[a], fields, "a tensor's size", 1, PLAN_BYTES_MAX,
                               &size));
        tensor->axes[a] = (Axis){(uint64_t)size, elements};
        if (__builtin_mul_overflow(elements, size, &elements) ||
            elements > PLAN_BYTES_MAX / type_size(spec->type))
            return MISTAKE(spec->place, "tensor '%s' is larger than 16 TiB", spec->name);
    }
    while (tensor->alignment > tensor_bytes(tensor)) tensor->alignment /= 2;
    return STATUS_OK;
}

Status instance_add_tensor(Pool *pool, const Instance *instance, const TensorSpec *spec, size_t run,
                           Unrolled *program, size_t *tensor_number) {
    Tensor tensor = {.role = spec->role,
                     .type = spec->type,
                     .rank = spec->rank,
                     .alignment = TENSOR_ALIGNMENT,
                     .region = REGION_NONE};
    size_t count = program->tensor_count;
    if (count == TENSORS_MAX)
        return MISTAKE(spec->place, "a program can have at most %d tensors", TENSORS_MAX);
    NEED(tensor.name = run ? pool_format(pool, "%s%s@%zu", instance->prefix, spec->name, run)
                           : pool_format(pool, "%s%s", instance->prefix, spec->name));
    TRY(make_shape(pool, spec, instance->fields, &tensor));
    if (spec->group) {
        GradientSpec *group = &program->gradients[spec->group - 1];
        APPEND(pool, group->tensors, group->tensor_count,
               (Argument){spec->place, USE_OUT, .tensor = count, .view = view_of(&tensor)});
    }
    APPEND(pool, program->specs, count, spec);
    APPEND(pool, program->tensors, program->tensor_count, tensor);
    *tensor_number = count;
    return STATUS_OK;
}

static Status fill(PartBuilder *builder, Instance *instance, int depth);

static Status make_row(PartBuilder *builder, const Instance *owner, const PartSpec *part, int depth,
                       Row *row) {
    const size_t shared = builder->manifest->field_count;
    int64_t count = 1;
    Field *fields;
    if (depth == NESTING_MAX)
        return MISTAKE(part->place, "parts are nested more than %d deep; is '%s' a part of itself?",
                       NESTING_MAX, owner->layer->name);
    TRY(in_part(owner, expression_integer(part->count, owner->fields, "the number of parts", 0,
                                          PARTS_MAX, &count)));
    row->count = (size_t)count;
    builder->part_count += row->count;
    if (builder->part_count > PARTS_MAX)
        return MISTAKE(part->place, "a program can have at most %d parts", PARTS_MAX);
    TRY(unrolled_grow(builder->program, part->place,
                      1 + shared + part->value_count + row->count * part->layer->tensor_count));
    TRY(fields_extend(builder->pool, owner->fields, shared, part->value_count, &fields));
    for (size_t i = 0; i < part->value_count; i++)
        TRY(in_part(owner, expression_evaluate(part->values[i], owner->fields, true,
                                               &fields[shared + i].value)));
    NEW(builder->pool, row->instances, row->count);
    for (size_t i = 0; i < row->count; i++) {
        Instance *instance = &row->instances[i];
        *instance =
            (Instance){part->layer, .fields = fields, .field_count = shared + part->value_count};
        NEED(instance->prefix =
                 part->count ? pool_format(builder->pool, "%s%s.%zu.", owner->prefix, part->name, i)
                             : pool_format(builder->pool, "%s%s.", owner->prefix, part->name));
        TRY(fill(builder, instance, depth + 1));
    }
    return STATUS_OK;
}

static Status fill(PartBuilder *builder, Instance *instance, int depth) {
    const Layer *layer = instance->layer;
    NEW(builder->pool, instance->tensors, layer->tensor_count);
    NEW(builder->pool, instance->rows, layer->part_count);
    for (size_t i = 0; i < layer->tensor_count; i++) {
        const TensorSpec *spec = &layer->tensors[i];
        if (depth == 0 || spec->role != ROLE_SCRATCH || spec->group)
            TRY(in_part(instance, instance_add_tensor(builder->pool, instance, spec, 0,
                                                      builder->program, &instance->tensors[i])));
    }
    for (size_t i = 0; i < layer->part_count; i++)
        TRY(make_row(builder, instance, &layer->parts[i], depth, &instance->rows[i]));
    return STATUS_OK;
}

Status parts_make(Pool *pool, const Manifest *manifest, const Field *fields, Unrolled *program,
                  Instance *root) {
    PartBuilder builder = {pool, manifest, program, 0};
    *root = (Instance){&manifest->root, "", .field_count = manifest->field_count};
    TRY(fields_extend(pool, fields, root->field_count, 0, &root->fields));
    return fill(&builder, root, 0);
}

Status instance_follow(const Path *path, const Field *fields, Instance **instance) {
    for (size_t i = 0; i < path->count; i++) {
        const PathSegment segment = path->segments[i];
        const Row row = (*instance)->rows[segment.part];
        int64_t index = 0;
        TRY(expression_integer(segment.index, fields, "the part's index", 0, (int64_t)row.count - 1,
                               &index));
        *instance = &row.instances[index];
    }
    return STATUS_OK;
}
