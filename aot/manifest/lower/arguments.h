// Lays a launch's arguments out as its kernel's machine code takes them.
#ifndef AOT_MANIFEST_LOWER_ARGUMENTS_H
#define AOT_MANIFEST_LOWER_ARGUMENTS_H

#include "aot/manifest/lower/lowering.h"

// Writes the bytes of one value, if it fits the type.
Status value_encode(const Lowering *lowering, Type type, const Expression *expression, uint8_t *to);
Status arguments_lower(const Lowering *lowering, const Step *step, Launch *launch);

#endif
