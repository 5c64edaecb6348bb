/* `cubin SOURCE TARGET` writes machine code to stdout. The toolchain has NVRTC, and no nvcc. */

#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

/* Writes NVRTC's log or its code. Returns whether it could. */
static int write_result(nvrtcProgram program, nvrtcResult (*measure)(nvrtcProgram, size_t *),
                        nvrtcResult (*get)(nvrtcProgram, char *), FILE *file) {
    size_t size = 0;
    char *bytes = measure(program, &size) ? NULL : malloc(size);
    int done = bytes && !get(program, bytes) && fwrite(bytes, size, 1, file) && !fflush(file);
    free(bytes);
    return done;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("usage: cubin SOURCE TARGET\n", stderr);
        return 2;
    }
    char include[4096], target[64];
    snprintf(include, sizeof include, "#include \"%s\"\n", words[1]);
    snprintf(target, sizeof target, "--gpu-architecture=%s", words[2]);
    const char *options[] = {target, "--include-path=."};
    nvrtcProgram program;
    nvrtcResult result = nvrtcCreateProgram(&program, include, NULL, 0, NULL, NULL);
    if (!result && (result = nvrtcCompileProgram(program, 2, options)))
        write_result(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog, stderr);
    if (result) fprintf(stderr, "cubin: %s: %s\n", words[1], nvrtcGetErrorString(result));
    return result || !write_result(program, nvrtcGetCUBINSize, nvrtcGetCUBIN, stdout);
}
