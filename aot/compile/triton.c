// Triton sources, which the user's Python compiles. triton_driver/ is the other side of this.
#include <string.h>

#include "aot/compile/compilers.h"
#include "aot/compile/embedded_file.h"
#include "aot/compile/tool.h"
#include "base/codec.h"

enum { SM_MAX = 999 };

// The driver's modules go on the command line, as start.py describes. After them come `command`,
// which ends with NULL, and its `count` operands.
static Status run_driver(Pool *pool, const char *python, const char *const *command,
                         const char *const *operands, size_t count, Bytes input, ToolRun *run) {
    const char **words = NULL;
    size_t length = 0;
    const EmbeddedFile *start = triton_driver_files;
    while (strcmp(start->name, "start") != 0) start++;
    APPEND(pool, words, length, python);
    APPEND(pool, words, length, "-c");
    APPEND(pool, words, length, start->text);
    for (const EmbeddedFile *file = triton_driver_files; file->name; file++) {
        APPEND(pool, words, length, file->name);
        APPEND(pool, words, length, file->text);
    }
    APPEND(pool, words, length, "--");
    for (; *command; command++) APPEND(pool, words, length, *command);
    for (size_t i = 0; i < count; i++) APPEND(pool, words, length, operands[i]);
    APPEND(pool, words, length, NULL);
    return tool_run(pool, words, input, run);
}

static Status list_targets(Pool *pool, const char **list) {
    Text text = {.pool = pool};
    for (uint32_t sm = 0; sm <= SM_MAX; sm++)
        if (target_shared_limit((Target){sm, TARGET_PLAIN}))
            text_format(&text, "%s%u", text.size ? "," : "", sm);
    return text_to_string(&text, list);
}

Status triton_read(SourceReader *reader, SourceRequest request, Sources *sources) {
    Pool *pool = reader->pool;
    const char *python = reader->toolkit->python, *targets, *description;
    ToolRun run;
    TRY(list_targets(pool, &targets));
    const char *milliseconds = pool_format(pool, "%.0f", reader->time_limit * 1000);
    NEED(milliseconds);
    const char *command[] = {"gather", targets, milliseconds, request.path, NULL};
    Status status =
        run_driver(pool, python, command, request.include, request.include_count, (Bytes){0}, &run);
    if (!status && !run.output.size)
        status = FAILURE(STATUS_ENVIRONMENT, "%s says: %s", python, run.log);
    if (status)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s needs a Python that has Triton 3.6 or later; name one with "
                       "MEGAAOT_PYTHON\n  %s",
                       request.path, failure_message());
    Codec codec = codec_reader(pool, run.output);
    codec_string(&codec, &sources->tool);
    codec_string(&codec, &description);
    codec_bytes(&codec, &sources->bytes);
    TRY(codec_read_all(&codec));
    // The digest covers the description and the driver's own text. `bytes` holds paths, so it is
    // left out.
    Text text = {.pool = pool};
    Bytes whole;
    text_add(&text, description);
    for (const EmbeddedFile *file = triton_driver_files; file->name; file++)
        text_add(&text, file->text);
    TRY(text_to_bytes(&text, &whole));
    sources->digest = digest_of(whole);
    return STATUS_OK;
}

Status triton_compile(Pool *pool, const Unit *unit, UnitResult *result) {
    const TargetName target = target_name(unit->target);
    ToolRun run;
    TRY(run_driver(pool, unit->sources->tool, (const char *[]){"compile", target.text, NULL},
                   unit->options, unit->option_count, unit->sources->bytes, &run));
    *result = (UnitResult){.outcome = UNIT_HAS_ERRORS, .log = run.log};
    // The exit code is lost if SIGCHLD is ignored.
    if (run.succeeded && run.output.size) TRY(unit_result_decode(pool, run.output, result));
    if (result->outcome == UNIT_COMPILED) result->log = run.log;
    return STATUS_OK;
}
