// Makes the nodes of `zero` and `copy` steps.
#include "aot/manifest/lower/nodes.h"

// Describes the slice as evenly spaced rows, in bytes.
static Status find_rows(const Lowering *lowering, const Argument *argument, Rows *rows) {
    const uint32_t size = type_size(lowering->plan->tensors[argument->tensor].type);
    if (!view_as_rows(argument->view, rows))
        return MISTAKE(argument->place,
                       "this slice isn't evenly spaced rows; use a repeat over its first axis");
    rows->width *= size;
    rows->pitch *= size;
    if (rows->height > 1 && rows->pitch > INT32_MAX)
        return MISTAKE(argument->place,
                       "this slice's rows are 2 GiB or more apart; use a repeat over them");
    return STATUS_OK;
}

Status zero_lower(const Lowering *lowering, const Step *step, Node *node) {
    const Address to = lowering_address(lowering, step->arguments);
    Rows rows;
    TRY(find_rows(lowering, step->arguments, &rows));
    const uint32_t size = (rows.width | rows.pitch | to.offset) % 4 ? 1 : 4;
    *node = (Node){NODE_MEMSET, .memset = {.to = to,
                                           .element_size = size,
                                           .width = rows.width / size,
                                           .height = rows.height,
                                           .pitch = rows.height > 1 ? rows.pitch : 0}};
    return STATUS_OK;
}

Status copy_lower(const Lowering *lowering, const Step *step, Node *node) {
    const Argument *sides = step->arguments;
    const Tensor *tensors = lowering->plan->tensors;
    const Tensor source = view_as_tensor(sides[0].view, &tensors[sides[0].tensor]),
                 target = view_as_tensor(sides[1].view, &tensors[sides[1].tensor]);
    Rows from, to;
    if (source.type != target.type || view_count(sides[0].view) != view_count(sides[1].view))
        return MISTAKE(step->place, "this copies %s to %s; both need one type and as many elements",
                       tensor_show(lowering->pool, &source), tensor_show(lowering->pool, &target));
    if (sides[0].tensor == sides[1].tensor && views_overlap(sides[0].view, sides[1].view))
        return MISTAKE(step->place,
                       "both sides are in one stretch of '%s'; copy through another tensor",
                       source.name);
    TRY(find_rows(lowering, &sides[0], &from));
    TRY(find_rows(lowering, &sides[1], &to));
    // A dense side can be cut as the other is.
    if (from.height == 1) from = (Rows){to.width, to.height, to.width};
    if (to.height == 1) to = (Rows){from.width, from.height, from.width};
    if (from.width != to.width)
        return MISTAKE(
            step->place,
            "both slices have gaps, and their rows differ in length; give them one shape");
    *node =
        (Node){NODE_COPY,
               .copy = {.to = {lowering_address(lowering, &sides[1]), to.pitch, to.height},
                        .from = {lowering_address(lowering, &sides[0]), from.pitch, from.height},
                        .width = to.width,
                        .height = to.height,
                        .depth = 1}};
    return STATUS_OK;
}
