#include "aot/compile/unit.h"

#include <stdlib.h>
#include <string.h>

#include "aot/compile/file_guard.h"
#include "aot/compile/foreign.h"
#include "base/codec.h"

// Raise this when a unit's result can change though nothing else in its key does.
enum { UNIT_VERSION = 3 };

// Machine code gives the sizes of parameters, but not whether 4 bytes are an int or a float. So an
// empty kernel is instantiated for each entry, with those kinds spelt out in its mangled name.
// The kinds are enumerators, because even a constant would give the module a variable.
static const char signature_source[] =
    "\n\n#line 1 \"megaaot\"\n"
    "template <char...> struct __megaaot_kinds {};\n"
    "template <class __T> struct __megaaot_kind {\n"
    "    enum { __value = __is_class(__T) || __is_union(__T) ? '?' : 'i' };\n"
    "};\n"
    "template <class __T> struct __megaaot_kind<__T *> { enum { __value = 'p' }; };\n"
    "template <class __T> struct __megaaot_kind<__T *__restrict__> { enum { __value = 'p' }; };\n"
    "template <class __T> struct __megaaot_kind<__T &> { enum { __value = 'p' }; };\n"
    "template <> struct __megaaot_kind<float> { enum { __value = 'f' }; };\n"
    "template <> struct __megaaot_kind<double> { enum { __value = 'f' }; };\n"
    "template <class... __T> __device__ __megaaot_kinds<__megaaot_kind<__T>::__value...> "
    "__megaaot_kinds_of(void (*)(__T...));\n"
    "template <class> __global__ void __megaaot_signature() {}\n";

// Older releases lack these, and are then run without them.
static const char *const wishes[] = {
    "--frandom-seed=1", // or names in anonymous namespaces hold the process id
    "--no-cache",       // or NVRTC starts the driver, to use its cache
};

Status unit_key(Pool *pool, const Toolkit *toolkit, const Unit *unit, Key *key) {
    Text text = {.pool = pool};
    text_format(&text, "compile %d\ncompiler %s\ntarget %s\nsources %s", UNIT_VERSION,
                toolkit->identity, target_name(unit->target).text,
                digest_hex(unit->sources->digest).text);
    for (size_t i = 0; i < unit->option_count + unit->entry_count; i++) {
        const bool is_option = i < unit->option_count;
        text_add(&text, is_option ? "\noption " : "\nentry ");
        value_write(&text, value_string(is_option ? unit->options[i]
                                                  : unit->entries[i - unit->option_count]));
    }
    TRY(text_to_string(&text, &key->text));
    key->digest = digest_of(bytes_of_string(key->text));
    return STATUS_OK;
}

typedef struct {
    Pool *pool;
    const Nvrtc *nvrtc;
    const Unit *unit;
    bool unwanted[LENGTH(wishes)];
    bool without_signatures;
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
                 pool_format(run->pool, "__megaaot_signature<decltype(__megaaot_kinds_of(%s))>",
                             unit->entries[i]));
        TRY(check(run, run->nvrtc->nvrtcAddNameExpression(run->program, run->signatures[i])));
    }
    return STATUS_OK;
}

static Status list_options(const Run *run, const char ***options, size_t *count) {
    const char *arch =
        pool_format(run->pool, "--gpu-architecture=%s", target_name(run->unit->target).text);
    NEED(arch);
    APPEND(run->pool, *options, *count, arch);
    APPEND(run->pool, *options, *count, "--no-source-include");
    for (size_t i = 0; i < LENGTH(wishes); i++)
        if (!run->unwanted[i]) APPEND(run->pool, *options, *count, wishes[i]);
    for (size_t i = 0; i < run->unit->option_count; i++)
        APPEND(run->pool, *options, *count, run->unit->options[i]);
    return STATUS_OK;
}

// In a mangled name, the character 'p' as a template argument is Lc112E.
static Status read_kinds(Pool *pool, const char *mangled, const char **kinds) {
    Text text = {.pool = pool};
    for (const char *at = mangled; (at = strstr(at, "Lc")); at += 2)
        text_format(&text, "%c", (int)strtol(at + 2, NULL, 10));
    return text_to_string(&text, kinds);
}

static Status collect(const Run *run, UnitResult *result) {
    const Nvrtc *nvrtc = run->nvrtc;
    uint8_t *cubin;
    TRY(check(run, nvrtc->nvrtcGetCUBINSize(run->program, &result->cubin.size)));
    NEW(run->pool, cubin, result->cubin.size);
    TRY(check(run, nvrtc->nvrtcGetCUBIN(run->program, (char *)cubin)));
    result->cubin.data = cubin;
    result->entry_count = run->unit->entry_count;
    NEW(run->pool, result->entries, result->entry_count);
    for (size_t i = 0; i < result->entry_count; i++) {
        const char *symbol = run->unit->entries[i], *signature = "";
        if (!is_mangled(symbol))
            TRY(check(run,
                      nvrtc->nvrtcGetLoweredName(run->program, run->unit->entries[i], &symbol)));
        if (run->signatures[i])
            TRY(check(run,
                      nvrtc->nvrtcGetLoweredName(run->program, run->signatures[i], &signature)));
        NEED(result->entries[i].symbol = pool_string(run->pool, symbol));
        TRY(read_kinds(run->pool, signature, &result->entries[i].parameter_kinds));
    }
    return STATUS_OK;
}

static Status run_once(Run *run, UnitResult *result) {
    const char **options = NULL;
    size_t count = 0, log_size = 0;
    char *log;
    TRY(create(run));
    TRY(list_options(run, &options, &count));
    const nvrtcResult compiled = run->nvrtc->nvrtcCompileProgram(run->program, (int)count, options);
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

static bool drop_unknown_wish(Run *run, const UnitResult *result) {
    for (size_t i = 0; i < LENGTH(wishes) && result->outcome == UNIT_HAS_BAD_OPTION; i++) {
        if (run->unwanted[i] ||
            !memmem(result->log, strlen(result->log), wishes[i], strcspn(wishes[i], "=")))
            continue;
        run->unwanted[i] = true;
        return true;
    }
    return false;
}

// A wrong entry or an unclosed brace gives errors in the added source too, which would bury the
// user's own. If the added source alone is at fault, as in C++03, the kinds go unchecked.
static bool drop_signatures(Run *run, const UnitResult *result) {
    if (run->without_signatures || result->outcome != UNIT_HAS_ERRORS) return false;
    run->without_signatures = strstr(result->log, "__megaaot_") != NULL;
    return run->without_signatures;
}

Status unit_compile(Pool *pool, const Toolkit *toolkit, const Unit *unit, UnitResult *result) {
    if (unit->sources->kind != SOURCE_CUDA) return foreign_compile(pool, unit, result);
    Run run = {.pool = pool, .nvrtc = &toolkit->nvrtc, .unit = unit};
    Status status;
    TRY(file_guard_start(&toolkit->nvrtc));
    do {
        status = run_once(&run, result);
        if (run.program) run.nvrtc->nvrtcDestroyProgram(&run.program);
        run.program = NULL;
    } while (!status && (drop_unknown_wish(&run, result) || drop_signatures(&run, result)));
    return file_guard_refused() ? file_guard_explain(pool, file_guard_refused(), result) : status;
}

static void code_entry(Codec *codec, CompiledEntry *entry) {
    codec_string(codec, &entry->symbol);
    codec_string(codec, &entry->parameter_kinds);
    codec_u32(codec, &entry->shared);
}

static void code_result(Codec *codec, UnitResult *result) {
    codec_u32(codec, &result->outcome);
    codec_string(codec, &result->log);
    CODEC_LIST(codec, result->entries, result->entry_count, code_entry);
    codec_bytes(codec, &result->cubin);
}

Status unit_result_encode(Pool *pool, const UnitResult *result, Bytes *bytes) {
    UnitResult copy = *result;
    Codec codec = codec_writer(pool);
    code_result(&codec, &copy);
    return codec_written(&codec, bytes);
}

Status unit_result_decode(Pool *pool, Bytes bytes, UnitResult *result) {
    *result = (UnitResult){0};
    Codec codec = codec_reader(pool, bytes);
    code_result(&codec, result);
    return codec_read_all(&codec);
}
