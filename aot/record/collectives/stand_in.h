// Runs a collective's stand-in for a trainer, as verification's replay does for the plan.
#pragma once

#include "bundle/collective.h"
#include "runtime/device.h"

// The collective has live addresses. With no device, it is the one whose context is current.
Status stand_in_queue(const Device *device, const Collective *collective, CUstream stream);
