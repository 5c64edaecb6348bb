#include "aot/manifest/lower/leaves.h"

#include "base/round.h"

// As CUDA 13 declares CUtensorMap.
enum { TENSOR_MAP_ALIGNMENT = 128 };

// A struct is `length` of the step's arguments.
typedef struct {
    uint64_t size, alignment;
    size_t length;
} Layout;

static Layout layout_of(const Argument *argument) {
    if (argument->map) return (Layout){TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT, 1};
    if (argument->use == USE_VALUE)
        return (Layout){type_size(argument->type), type_size(argument->type), 1};
    if (argument->use != USE_OPEN) return (Layout){sizeof(uint64_t), sizeof(uint64_t), 1};
    Layout whole = {0, 1, 1};
    while (argument[whole.length].use != USE_CLOSE) {
        const Layout member = layout_of(&argument[whole.length]);
        whole.size = round_up(whole.size, member.alignment) + member.size;
        whole.length += member.length;
        if (member.alignment > whole.alignment) whole.alignment = member.alignment;
    }
    return (Layout){round_up(whole.size, whole.alignment), whole.alignment, whole.length + 1};
}

// Adds `leaf` or, if it is a struct, its members.
static void add(Leaf leaf, Leaf *leaves, size_t *count) {
    if (leaf.argument->use != USE_OPEN) {
        leaves[(*count)++] = leaf;
        return;
    }
    const uint64_t start = leaf.offset;
    uint64_t offset = 0;
    for (leaf.argument++; leaf.argument->use != USE_CLOSE;) {
        const Layout layout = layout_of(leaf.argument);
        offset = round_up(offset, layout.alignment);
        leaf.offset = start + offset;
        leaf.size = layout.size;
        add(leaf, leaves, count);
        offset += layout.size;
        leaf.argument += layout.length;
    }
}

Status leaves_list(Pool *pool, const Step *step, Leaf **leaves, size_t *count) {
    *count = 0;
    NEW(pool, *leaves, step->argument_count);
    for (size_t i = 0, parameter = 0; i < step->argument_count; parameter++) {
        Argument *argument = &step->arguments[i];
        const Layout layout = layout_of(argument);
        add((Leaf){argument, argument, parameter, 0, layout.size, layout.size}, *leaves, count);
        i += layout.length;
    }
    return STATUS_OK;
}
