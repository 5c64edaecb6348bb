#include "aot/blame.h"

#include <string.h>

#include "aot/compile/scan.h"
#include "base/suggest.h"
#include "base/unicode.h"

// An error is "FILE(LINE): error: TEXT", and the next line quotes the source. Returns the TEXT of
// the first one if it is in `file`, or NULL.
static const char *first_error_in(const char *log, const char *file) {
    static const char mark[] = "): error: ";
    const char *error = strstr(log, mark), *line = error;
    if (!error) return NULL;
    while (line > log && line[-1] != '\n') line--;
    return strncmp(line, file, strlen(file)) == 0 ? error + strlen(mark) : NULL;
}

static int line_length(const char *at) { return (int)strcspn(at, "\n"); }

// NVRTC looks entries up through pragmas in a file of its own.
static bool is_about(const char *error, const char *entry) {
    static const char pragma[] = "#pragma nv_mangled_name ";
    const char *quoted = strstr(error, pragma);
    if (!quoted) return false;
    quoted += strlen(pragma);
    return (size_t)line_length(quoted) == strlen(entry) &&
           strncmp(quoted, entry, strlen(entry)) == 0;
}

Status blame_entry(Pool *pool, const KernelSpec *kernel, const Task *task, const char *entry) {
    const char *error = first_error_in(task->result.log, "__nv_name_map(");
    if (!error || !is_about(error, entry)) return STATUS_OK;
    const char *last_part = entry + strcspn(entry, "<");
    while (last_part > entry && last_part[-1] == ' ') last_part--;
    while (last_part > entry && scan_word(last_part - 1)) last_part--;
    Suggestion suggestion = {.wanted = pool_copy(pool, last_part, scan_word(last_part))};
    NEED(suggestion.wanted);
    const Sources *sources = task->unit.sources;
    bool is_written = false;
    for (size_t i = 0; i < sources->kernel_count; i++) {
        suggestion_offer(&suggestion, sources->kernels[i]);
        is_written |= strcmp(sources->kernels[i], suggestion.wanted) == 0;
    }
    const Status status =
        MISTAKE(kernel->entry_place, "%s has no kernel '%s'", kernel->source, entry);
    if (!is_written && suggestion.nearest) {
        suggestion_explain(&suggestion);
        return status;
    }
    failure_append("; NVRTC says: %.*s", line_length(error), error);
    if (is_written)
        failure_append(". Give its namespace and all its template arguments, or for an overloaded "
                       "kernel its mangled name, and see that no #if leaves it out");
    return status;
}

Status blame_unit(const Batch *batch, const KernelSpec *kernel, const Task *task) {
    const char *log = task->result.log;
    if (task->result.outcome == UNIT_HAS_BAD_OPTION)
        return MISTAKE(kernel->source_place,
                       "NVRTC %d.%d refuses the options or the target of kernel '%s': %.*s",
                       batch->toolkit->major, batch->toolkit->minor, kernel->name, line_length(log),
                       log);
    if (task->result.outcome == UNIT_IS_UNUSABLE)
        return MISTAKE(kernel->source_place, "kernel '%s' can't come from %s: %s", kernel->name,
                       kernel->source, log);
    batch->reporter.message(log);
    failure_set(0, "%s does not compile; %s log is above", kernel->source,
                task->unit.sources->kind == SOURCE_CUDA ? "NVRTC's" : "its compiler's");
    failure_place(kernel->source_place);
    const char *token = strstr(log, "error: unrecognized token\n");
    if (token) { // all else in the log may follow from it
        const char *line = token + line_length(token) + 1;
        line += strspn(line, " ");
        failure_append(". Retype the unrecognized token in '%s'",
                       utf8_escaped(line, (size_t)line_length(line)).text);
        return STATUS_COMPILE;
    }
    if (strstr(log, "open source file") && !batch->toolkit->files.has_headers)
        failure_append(". %s came without some of CUDA's headers; install megaaot's wheel with "
                       "[cuda%d], or set MEGAAOT_TOOLKIT to a whole toolkit",
                       batch->toolkit->path, batch->toolkit->major);
    if (strstr(log, "open source file"))
        failure_append(". List the header's directory under `include`. NVRTC has no host headers: "
                       "use <cuda/std/type_traits> for <type_traits>, and so on");
    if (strstr(log, "-default-device"))
        failure_append(
            ". If those functions can run on the GPU, as CUTLASS's can, add the option "
            "-default-device. For a file with host code, name the output of nvcc -fatbin");
    if (task->unit.option_count && first_error_in(log, "__nv_nvrtc_builtin_header.h("))
        failure_append(". A define probably has a name that NVRTC's own header uses, such as T; "
                       "give it a longer one");
    return STATUS_COMPILE;
}
