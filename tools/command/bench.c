#include "tools/command/command.h"

static Status run(Invocation *call) {
    (void)call;
    return FAILURE(STATUS_INVALID, "this megaaot has no bench command");
}

const Command bench_command = {.name = "bench", .operands = "", .run = run};
