// What a megaaot_bundle holds, for the loader and the recorder.
#pragma once

#include "loader/lookup.h"
#include "loader/request.h"
#include "runtime/program.h"

struct megaaot_graph {
    Program *program;
    size_t index;
};

struct megaaot_bundle {
    Pool pool;
    Found found;
    Program program;
    DigestHex key;
    megaaot_tensor *tensors;
    megaaot_graph *graphs;
    struct Enrollment *enrollment;
};

// The failure of a public function that was given NULL.
#define NULL_ARGUMENT() ((megaaot_status)FAILURE(STATUS_INVALID, "%s was given NULL", __func__))
