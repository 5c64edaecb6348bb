#include "tools/command/command.h"

static Status run(Invocation *call) {
    (void)call;
    return FAILURE(STATUS_INVALID, "this megaaot has no compare command");
}

const Command compare_command = {.name = "compare", .operands = "", .run = run};
