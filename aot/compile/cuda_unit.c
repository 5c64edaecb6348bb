// Compiles a unit of CUDA source with NVRTC, and finds the types of its entries' parameters.
#include <string.h>

#include "aot/compile/compilers.h"
#include "aot/compile/file_guard.h"
#include "aot/prototype/debug_types.h"
#include "aot/prototype/mangled.h"
#include "aot/prototype/ptx_usage.h"

// Machine code gives the sizes of parameters, but not their types, and nor does the name of an
// extern "C" kernel. So an empty kernel is instantiated for each entry, with those types as its
// template's arguments, which its mangled name spells out.
static const char signature_source[] =
    "\n\n#line 1 \"megaaot\"\n"
    "template <class... __T> __device__ void (*__megaaot_pointer(void (*)(__T...)))(__T...);\n"
    "template <class> __global__ void __megaaot_signature() {}\n";

// Older releases lack these, and are then run without them.
static const char *const preferred_options[] = {
    "--frandom-seed=1", // or names in anonymous namespaces hold the process id
    "--no-cache",       // or NVRTC starts the driver, to use its cache
};

typedef struct {
    Pool *pool;
    const Nvrtc *nvrtc;
    const Unit *unit;
    bool is_dropped[LENGTH(preferred_options)];
    bool without_signatures;
    // Whether names alone leave some types unknown, and whether this is the run that finds those.
    bool needs_debug, is_debug;
    const char *ptx; // of the machine code
    nvrtcProgram program;
    const char **signatures; // the name expression for each entry, or NULL
} Run;

static Status check(const Run *run, nvrtcResult result) {
    return result == NVRTC_SUCCESS ? STATUS_OK
                                   : FAILURE(STATUS_ENVIRONMENT, "NVRTC failed with %s",
                                             run->nvrtc->nvrtcGetErrorString(result));
}

static bool is_mangled(const char *entry) { return strncmp(entry, "_Z", 2) == 0; }

static Status create(Run *run) {
    const Unit *unit = run->unit;
    const Sources *sources = unit->sources;
    const char *source = pool_format(run->pool, "%s%s", sources->texts[0],
                                     run->without_signatures ? "" : signature_source);
    NEED(source);
    TRY(check(run, run->nvrtc->nvrtcCreateProgram(&run->program, source, sources->names[0],
                                                  (int)sources->count - 1, sources->texts + 1,
                                                  sources->names + 1)));
    NEW(run->pool, run->signatures, unit->entry_count);
    for (size_t i = 0; i < unit->entry_count; i++) {
        if (is_mangled(unit->entries[i])) continue;
        TRY(check(run, run->nvrtc->nvrtcAddNameExpression(run->program, unit->entries[i])));
        if (run->without_signatures) continue;
        NEED(run->signatures[i] =
                 pool_format(run->pool, "__megaaot_signature<decltype(__megaaot_pointer(%s))>",
                             unit->entries[i]));
        TRY(check(run, run->nvrtc->nvrtcAddNameExpression(run->program, run->signatures[i])));
    }
    return STATUS_OK;
}

// Makes a new program and compiles it. `compiled` gets NVRTC's answer.
static Status compile(Run *run, nvrtcResult *compiled) {
    const char **options = NULL;
    size_t count = 0;
    TRY(create(run));
    const char *arch =
        pool_format(run->pool, "--gpu-architecture=%s%s", run->is_debug ? "compute" : "sm",
                    strchr(target_name(run->unit->target).text, '_'));
    NEED(arch);
    APPEND(run->pool, options, count, arch);
    APPEND(run->pool, options, count, "--no-source-include");
    if (run->is_debug) APPEND(run->pool, options, count, "--device-debug");
    for (size_t i = 0; i < LENGTH(preferred_options); i++)
        if (!run->is_dropped[i]) APPEND(run->pool, options, count, preferred_options[i]);
    for (size_t i = 0; i < run->unit->option_count; i++)
        APPEND(run->pool, options, count, run->unit->options[i]);
    *compiled = run->nvrtc->nvrtcCompileProgram(run->program, (int)count, options);
    return STATUS_OK;
}

static Status symbol_of(const Run *run, size_t entry, const char **symbol) {
    *symbol = run->unit->entries[entry];
    if (is_mangled(*symbol)) return STATUS_OK;
    return check(run, run->nvrtc->nvrtcGetLoweredName(run->program, *symbol, symbol));
}

static Status get_ptx(const Run *run, const char **ptx) {
    size_t size = 0;
    char *text;
    TRY(check(run, run->nvrtc->nvrtcGetPTXSize(run->program, &size)));
    NEW(run->pool, text, size + 1);
    *ptx = text;
    return size ? check(run, run->nvrtc->nvrtcGetPTX(run->program, text)) : STATUS_OK;
}

// From the mangled name of the entry's empty kernel or, without one, from its own.
static Status name_types(Run *run, size_t index, CompiledEntry *entry) {
    const char *name = entry->symbol;
    Demangled demangled;
    bool is_whole;
    if (run->signatures[index])
        TRY(check(run,
                  run->nvrtc->nvrtcGetLoweredName(run->program, run->signatures[index], &name)));
    TRY(demangle(run->pool, name, &demangled));
    if (run->signatures[index] && demangled.template_arguments.count)
        TRY(spellings_of_parameters(run->pool, demangled.template_arguments.items[0],
                                    &demangled.parameters));
    TRY(prototype_from_types(run->pool, demangled.parameters, &entry->prototype, &is_whole));
    run->needs_debug |= !is_whole || !demangled.name || !is_mangled(name);
    return STATUS_OK;
}

static Status collect(Run *run, UnitResult *result) {
    const Nvrtc *nvrtc = run->nvrtc;
    uint8_t *cubin;
    TRY(check(run, nvrtc->nvrtcGetCUBINSize(run->program, &result->cubin.size)));
    NEW(run->pool, cubin, result->cubin.size);
    TRY(check(run, nvrtc->nvrtcGetCUBIN(run->program, (char *)cubin)));
    result->cubin.data = cubin;
    result->entry_count = run->unit->entry_count;
    NEW(run->pool, result->entries, result->entry_count);
    for (size_t i = 0; i < result->entry_count; i++) {
        const char *symbol;
        TRY(symbol_of(run, i, &symbol));
        NEED(result->entries[i].symbol = pool_string(run->pool, symbol));
        TRY(name_types(run, i, &result->entries[i]));
    }
    return get_ptx(run, &run->ptx);
}

static Status run_once(Run *run, UnitResult *result) {
    nvrtcResult compiled;
    size_t log_size = 0;
    char *log;
    TRY(compile(run, &compiled));
    TRY(check(run, run->nvrtc->nvrtcGetProgramLogSize(run->program, &log_size)));
    NEW(run->pool, log, log_size + 1);
    TRY(check(run, run->nvrtc->nvrtcGetProgramLog(run->program, log)));
    *result = (UnitResult){.log = log};
    if (compiled == NVRTC_ERROR_COMPILATION || compiled == NVRTC_ERROR_INVALID_OPTION) {
        result->outcome =
            compiled == NVRTC_ERROR_COMPILATION ? UNIT_HAS_ERRORS : UNIT_HAS_BAD_OPTION;
        return STATUS_OK;
    }
    if (check(run, compiled))
        return FAILURE(STATUS_ENVIRONMENT, "%s%s%s", failure_message(), log[0] ? ": " : "", log);
    return collect(run, result);
}

// Compiles again, only as far as PTX, for its debug information. Code that compiles only when it is
// optimised keeps the types that its names gave.
static Status run_for_debug(Run *run, UnitResult *result) {
    const char *ptx, *symbol;
    nvrtcResult compiled;
    run->is_debug = run->without_signatures = true;
    TRY(compile(run, &compiled));
    if (compiled == NVRTC_ERROR_COMPILATION || compiled == NVRTC_ERROR_INVALID_OPTION)
        return STATUS_OK;
    TRY(check(run, compiled));
    TRY(get_ptx(run, &ptx));
    for (size_t i = 0; i < result->entry_count; i++) {
        TRY(symbol_of(run, i, &symbol));
        TRY(prototype_from_debug(run->pool, ptx, symbol, &result->entries[i].prototype));
    }
    return STATUS_OK;
}

static Status finish_prototypes(Run *run, UnitResult *result) {
    const Status status = run->needs_debug ? run_for_debug(run, result) : STATUS_OK;
    if (run->program) run->nvrtc->nvrtcDestroyProgram(&run->program);
    TRY(status);
    for (CompiledEntry *entry = result->entries; entry < result->entries + result->entry_count;
         entry++)
        TRY(prototype_add_ptx(run->pool, run->ptx, entry->symbol, &entry->prototype));
    return STATUS_OK;
}

static bool drop_unknown_option(Run *run, const UnitResult *result) {
    if (result->outcome != UNIT_HAS_BAD_OPTION) return false;
    for (size_t i = 0; i < LENGTH(preferred_options); i++) {
        if (run->is_dropped[i] || !memmem(result->log, strlen(result->log), preferred_options[i],
                                          strcspn(preferred_options[i], "=")))
            continue;
        run->is_dropped[i] = true;
        return true;
    }
    return false;
}

// A wrong entry or an unclosed brace gives errors in the added source too, which would bury the
// user's own. If the added source alone is at fault, as in C++03, the entries do without it.
static bool drop_signatures(Run *run, const UnitResult *result) {
    if (run->without_signatures || result->outcome != UNIT_HAS_ERRORS) return false;
    run->without_signatures = strstr(result->log, "__megaaot_") != NULL;
    return run->without_signatures;
}

Status cuda_compile(Pool *pool, const Toolkit *toolkit, const Unit *unit, UnitResult *result) {
    Run run = {.pool = pool, .nvrtc = &toolkit->nvrtc, .unit = unit};
    Status status;
    TRY(file_guard_start(&toolkit->nvrtc));
    do {
        status = run_once(&run, result);
        if (run.program) run.nvrtc->nvrtcDestroyProgram(&run.program);
        run.program = NULL;
    } while (!status && (drop_unknown_option(&run, result) || drop_signatures(&run, result)));
    if (!status && result->outcome == UNIT_COMPILED) status = finish_prototypes(&run, result);
    return file_guard_refused() ? file_guard_explain(pool, file_guard_refused(), result) : status;
}
