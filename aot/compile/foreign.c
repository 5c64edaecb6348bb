// Sources that aren't CUDA: a cubin or a fatbin, PTX for ptxas, and Triton for the user's Python.
// Each is hashed with its compiler's version, and is a unit like any other.
#include <string.h>

#include "aot/compile/compilers.h"
#include "aot/compile/fatbin.h"
#include "aot/compile/file_guard.h"
#include "aot/compile/tool.h"
#include "aot/prototype/debug_types.h"
#include "aot/prototype/mangled.h"
#include "aot/prototype/ptx_usage.h"
#include "base/file.h"
#include "bundle/cubin.h"

enum { FILE_BYTES_MAX = 1 << 30 };

// Identifies ptxas by its contents, and by its version too, since it may be a script that runs
// another.
static Status identify_assembler(SourceReader *reader) {
    ToolRun run;
    const char *path;
    Bytes program;
    if (reader->ptxas_identity) return STATUS_OK;
    if (tool_run(reader->pool, (const char *[]){reader->toolkit->files.ptxas, "--version", NULL},
                 (Bytes){0}, &run))
        return FAILURE(STATUS_ENVIRONMENT,
                       "PTX needs ptxas: %s; install it in the toolkit (conda's cuda-nvcc-tools "
                       "has it), or put it on PATH",
                       failure_message());
    if (!run.succeeded || !run.log[0])
        return FAILURE(STATUS_ENVIRONMENT, "%s doesn't give its version: %s",
                       reader->toolkit->files.ptxas, run.log);
    TRY(tool_find(reader->pool, reader->toolkit->files.ptxas, &path));
    TRY(file_read(reader->pool, path, FILE_BYTES_MAX, &program));
    NEED(reader->ptxas_identity =
             pool_format(reader->pool, "%s %s", digest_hex(digest_of(program)).text, run.log));
    return STATUS_OK;
}

Status foreign_read(SourceReader *reader, SourceRequest request, Sources *sources) {
    Pool *pool = reader->pool;
    const char *path = request.path, *text, *assembler = "";
    APPEND(pool, sources->names, sources->count, path_name(path));
    if (sources->kind == SOURCE_PTX || sources->kind == SOURCE_TRITON) {
        TRY(file_read_text(pool, path, FILE_BYTES_MAX, &text));
        sources->bytes = bytes_of_string(text);
    } else if (file_read(pool, path, FILE_BYTES_MAX, &sources->bytes)) {
        return STATUS_INVALID;
    }
    if (sources->kind == SOURCE_TRITON) return triton_read(reader, request, sources);
    if (sources->kind == SOURCE_PTX) {
        TRY(identify_assembler(reader));
        sources->tool = reader->toolkit->files.ptxas;
        assembler = reader->ptxas_identity;
    }
    NEED(text = pool_format(pool, "%s %s %s", source_suffixes[sources->kind],
                            digest_hex(digest_of(sources->bytes)).text, assembler));
    sources->digest = digest_of(bytes_of_string(text));
    return STATUS_OK;
}

static Status assemble(Pool *pool, const Unit *unit, UnitResult *result) {
    const char *arch = pool_format(pool, "-arch=%s", target_name(unit->target).text);
    const char *named;
    ToolRun run;
    NEED(arch);
    TRY(file_guard_named(pool, unit, &named));
    if (named) return file_guard_explain(pool, named, result);
    const char *start[] = {unit->sources->tool, arch, TOOL_INPUT, "-o", TOOL_OUTPUT}, **words;
    NEW(pool, words, LENGTH(start) + unit->option_count + 1);
    for (size_t i = 0; i < LENGTH(start) + unit->option_count; i++)
        words[i] = i < LENGTH(start) ? start[i] : unit->options[i - LENGTH(start)];
    TRY(tool_run(pool, words, unit->sources->bytes, &run));
    Text log = {.pool = pool};
    for (const char *at; (at = strstr(run.log, TOOL_INPUT)); run.log = at + strlen(TOOL_INPUT))
        text_format(&log, "%.*s%s", (int)(at - run.log), run.log, unit->sources->names[0]);
    text_add(&log, run.log);
    // The exit code is lost if SIGCHLD is ignored, so the output must be there too.
    result->outcome = run.succeeded && run.output.size ? UNIT_COMPILED : UNIT_HAS_ERRORS;
    result->cubin = run.output;
    return text_to_string(&log, &result->log);
}

static Status check_cubin(Bytes image, Target target) {
    Cubin cubin;
    if (cubin_open(image, &cubin))
        return FAILURE(STATUS_INVALID, "%s; make it with nvcc -cubin or -fatbin, without -rdc",
                       failure_message());
    if (target_serves(cubin.target, target)) return STATUS_OK;
    const TargetName made = target_name(cubin.target), wanted = target_name(target);
    if (target_runs_on(cubin.target, target.sm))
        return FAILURE(STATUS_INVALID,
                       "its machine code is for %s alone, and a bundle for %s is also loaded on "
                       "later GPUs of that generation; put %s in `arch` instead",
                       made.text, wanted.text, made.text);
    return FAILURE(STATUS_INVALID,
                   "it is for %s, not %s; change `arch`, or use a fatbin that has both", made.text,
                   wanted.text);
}

// Machine code tells only what its mangled names do. PTX also shows what it loads and stores.
static Status declare(Pool *pool, const Sources *sources, CompiledEntry *entry) {
    Demangled demangled;
    bool is_whole;
    TRY(demangle(pool, entry->symbol, &demangled));
    TRY(prototype_from_types(pool, demangled.parameters, &entry->prototype, &is_whole));
    if (sources->kind != SOURCE_PTX) return STATUS_OK;
    const char *ptx = (const char *)sources->bytes.data;
    TRY(prototype_from_debug(pool, ptx, entry->symbol, &entry->prototype));
    return prototype_add_ptx(pool, ptx, entry->symbol, &entry->prototype);
}

static Status take_or_assemble(Pool *pool, const Unit *unit, UnitResult *result) {
    const Sources *sources = unit->sources;
    *result = (UnitResult){.log = "", .cubin = sources->bytes, .entry_count = unit->entry_count};
    NEW(pool, result->entries, unit->entry_count);
    for (size_t i = 0; i < unit->entry_count; i++) {
        result->entries[i] = (CompiledEntry){.symbol = unit->entries[i]};
        TRY(declare(pool, sources, &result->entries[i]));
    }
    return sources->kind == SOURCE_PTX ? assemble(pool, unit, result) : STATUS_OK;
}

Status foreign_compile(Pool *pool, const Unit *unit, UnitResult *result) {
    const Sources *sources = unit->sources;
    TRY(sources->kind == SOURCE_TRITON ? triton_compile(pool, unit, result)
                                       : take_or_assemble(pool, unit, result));
    Status status = STATUS_OK;
    if (sources->kind == SOURCE_FATBIN)
        status = fatbin_extract(pool, sources->bytes, unit->target, &result->cubin);
    if (!status && result->outcome == UNIT_COMPILED)
        status = check_cubin(result->cubin, unit->target);
    if (status != STATUS_INVALID) return status;
    *result =
        (UnitResult){.outcome = UNIT_IS_UNUSABLE, .log = pool_string(pool, failure_message())};
    NEED(result->log);
    return STATUS_OK;
}
