// Checks a launch of a built-in kernel against its contract.
#ifndef AOT_MANIFEST_LOWER_CONTRACT_CHECKS_H
#define AOT_MANIFEST_LOWER_CONTRACT_CHECKS_H

#include "aot/manifest/lower/lowering.h"

// The arguments have been checked against the prototype, and `launch` has the step's grid and
// block. Fills in those that the step leaves out, and each tensor's `spare_bytes`.
Status contract_apply(const Lowering *lowering, const Step *step, Launch *launch);

#endif
