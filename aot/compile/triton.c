#include "aot/compile/triton.h"

#include <string.h>

#include "aot/compile/embedded_file.h"
#include "aot/compile/tool.h"
#include "base/codec.h"

enum { SM_MAX = 999 };

typedef struct {
    const char **words;
    size_t count;
} CommandLine;

static Status add_words(Pool *pool, CommandLine *line, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++) APPEND(pool, line->words, line->count, words[i]);
    return STATUS_OK;
}

// The driver's modules go on the command line, as start.py describes.
static Status run_driver(Pool *pool, const char *python, const CommandLine *command, Bytes input,
                         ToolRun *run) {
    CommandLine line = {0};
    const EmbeddedFile *start = triton_driver_files;
    while (strcmp(start->name, "start") != 0) start++;
    TRY(add_words(pool, &line, (const char *[]){python, "-c", start->text}, 3));
    for (const EmbeddedFile *file = triton_driver_files; file->name; file++)
        TRY(add_words(pool, &line, (const char *[]){file->name, file->text}, 2));
    APPEND(pool, line.words, line.count, "--");
    TRY(add_words(pool, &line, command->words, command->count));
    APPEND(pool, line.words, line.count, NULL);
    return tool_run(pool, line.words, input, run);
}

static Status list_targets(Pool *pool, const char **list) {
    Text text = {.pool = pool};
    for (uint32_t sm = 0; sm <= SM_MAX; sm++)
        if (target_shared_limit((Target){sm, false}))
            text_format(&text, "%s%u", text.size ? "," : "", sm);
    return text_to_string(&text, list);
}

Status triton_read(SourceReader *reader, const char *path, const char *const *include,
                   size_t include_count, Sources *sources) {
    Pool *pool = reader->pool;
    const char *python = reader->toolkit->python, *targets, *description;
    CommandLine command = {0};
    ToolRun run;
    TRY(list_targets(pool, &targets));
    const char *milliseconds = pool_format(pool, "%.0f", reader->time_limit * 1000);
    NEED(milliseconds);
    TRY(add_words(pool, &command, (const char *[]){"gather", targets, milliseconds, path}, 4));
    TRY(add_words(pool, &command, include, include_count));
    Status status = run_driver(pool, python, &command, (Bytes){0}, &run);
    if (!status && !run.output.size)
        status = FAILURE(STATUS_ENVIRONMENT, "%s says: %s", python, run.log);
    if (status)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s needs a Python that has Triton 3.6 or later; name one with "
                       "MEGAAOT_PYTHON\n  %s",
                       path, failure_message());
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
    CommandLine command = {0};
    ToolRun run;
    TRY(add_words(pool, &command, (const char *[]){"compile", target.text}, 2));
    TRY(add_words(pool, &command, unit->options, unit->option_count));
    TRY(run_driver(pool, unit->sources->tool, &command, unit->sources->bytes, &run));
    *result = (UnitResult){.outcome = UNIT_HAS_ERRORS, .log = run.log};
    // The exit code is lost if SIGCHLD is ignored.
    if (run.succeeded && run.output.size) TRY(unit_result_decode(pool, run.output, result));
    if (result->outcome == UNIT_COMPILED) result->log = run.log;
    return STATUS_OK;
}
