// megaaot replay: the fresh process in which a recording is verified. Only the recorder starts it.
#include "aot/record/verify/replay.h"

#include "tools/command/cli/command.h"

static Status run(Invocation *call) { return replay_serve(call->pool); }

const Command replay_command = {.name = "replay", .operands = "", .run = run};
