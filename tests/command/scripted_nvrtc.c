// A release of NVRTC that passes its calls to the real one, REAL_NVRTC, and fails as it is told.
// The nth compile does what the nth letter of NVRTC_SCRIPT says: k is killed, h hangs, m runs out
// of memory. Compiles are counted by the size of the file NVRTC_COUNTER.
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *real;

__attribute__((constructor)) static void open_real(void) {
    real = dlopen(getenv("REAL_NVRTC"), RTLD_LAZY | RTLD_LOCAL);
    if (!real) abort();
}

#define REAL(function) ((__typeof__(function) *)dlsym(real, #function))

static char next_letter(void) {
    const char *script = getenv("NVRTC_SCRIPT"), *path = getenv("NVRTC_COUNTER");
    const int counter = path ? open(path, O_WRONLY | O_CREAT | O_APPEND, 0666) : -1;
    if (counter < 0 || write(counter, "x", 1) != 1) abort();
    const size_t index = (size_t)lseek(counter, 0, SEEK_CUR) - 1;
    close(counter);
    if (!script || index >= strlen(script)) return '.';
    return script[index];
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    const char letter = next_letter();
    if (letter == 'k') raise(SIGKILL);
    if (letter == 'h') sleep(3600);
    if (letter == 'm') return NVRTC_ERROR_OUT_OF_MEMORY;
    return REAL(nvrtcCompileProgram)(program, count, options);
}

#define FORWARD(function, arguments, ...)                                                          \
    nvrtcResult function(__VA_ARGS__) { return REAL(function) arguments; }

FORWARD(nvrtcAddNameExpression, (program, name), nvrtcProgram program, const char *name)
FORWARD(nvrtcCreateProgram, (program, text, name, count, texts, names), nvrtcProgram *program,
        const char *text, const char *name, int count, const char *const *texts,
        const char *const *names)
FORWARD(nvrtcDestroyProgram, (program), nvrtcProgram *program)
FORWARD(nvrtcGetCUBIN, (program, cubin), nvrtcProgram program, char *cubin)
FORWARD(nvrtcGetCUBINSize, (program, size), nvrtcProgram program, size_t *size)
FORWARD(nvrtcGetLoweredName, (program, name, lowered), nvrtcProgram program, const char *name,
        const char **lowered)
FORWARD(nvrtcGetPTX, (program, ptx), nvrtcProgram program, char *ptx)
FORWARD(nvrtcGetPTXSize, (program, size), nvrtcProgram program, size_t *size)
FORWARD(nvrtcGetProgramLog, (program, log), nvrtcProgram program, char *log)
FORWARD(nvrtcGetProgramLogSize, (program, size), nvrtcProgram program, size_t *size)
FORWARD(nvrtcVersion, (major, minor), int *major, int *minor)

const char *nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }
