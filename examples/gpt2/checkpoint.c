#include "examples/gpt2/checkpoint.h"

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "examples/gpt2/support.h"

enum { LINE_BYTES = 1024 };

// Gradients are zeros between steps.
static bool is_kept(const megaaot_tensor *tensor) {
    return strcmp(tensor->role, "parameter") == 0 ||
           (strcmp(tensor->role, "state") == 0 && !strstr(tensor->name, ".gradient"));
}

static void describe(const megaaot_tensor *tensor, char line[LINE_BYTES]) {
    int length = snprintf(line, LINE_BYTES, "%.500s %s", tensor->name, tensor->type);
    for (size_t a = 0; a < tensor->rank; a++)
        length += snprintf(line + length, (size_t)(LINE_BYTES - length), " %lld",
                           (long long)tensor->shape[a]);
}

// No weight's shape shows how the width is split, so an activation's has to.
static void describe_model(const megaaot_bundle *bundle, char line[LINE_BYTES]) {
    const megaaot_tensor *sums;
    if (megaaot_find_tensor(bundle, "blocks.0.attention.log_sums", &sums))
        fail("%s", megaaot_last_error());
    snprintf(line, LINE_BYTES, "gpt2 with %lld heads", (long long)sums->shape[1]);
}

static void expect_line(FILE *file, const char *path, const char *wanted) {
    char found[LINE_BYTES];
    if (!fgets(found, sizeof found, file)) fail("%s ends before '%s'", path, wanted);
    char *end = strchr(found, '\n');
    if (end) *end = '\0';
    if (strcmp(found, wanted) != 0)
        fail("%s is not a checkpoint of this model: expected '%s', and found '%.100s'", path,
             wanted, found);
}

static FILE *open_partial(const char *path, char partial[PATH_MAX]) {
    if (snprintf(partial, PATH_MAX, "%s.partial", path) >= PATH_MAX)
        fail("%s is too long a path", path);
    FILE *file = fopen(partial, "wb");
    if (!file) fail("cannot write %s: %s", partial, strerror(errno));
    return file;
}

void checkpoint_check_writable(const char *path) {
    char partial[PATH_MAX];
    fclose(open_partial(path, partial));
    unlink(partial);
}

void checkpoint_save(const megaaot_bundle *bundle, const char *path) {
    char partial[PATH_MAX], line[LINE_BYTES];
    FILE *file = open_partial(path, partial);
    describe_model(bundle, line);
    if (fprintf(file, "%s\n", line) < 0) fail("cannot write %s: %s", partial, strerror(errno));
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(bundle, i)); i++) {
        if (!is_kept(tensor)) continue;
        void *bytes = allocate(tensor->bytes);
        download(bundle, tensor->name, bytes, tensor->bytes);
        describe(tensor, line);
        if (fprintf(file, "%s\n", line) < 0 || !fwrite(bytes, tensor->bytes, 1, file))
            fail("cannot write %s: %s", partial, strerror(errno));
        free(bytes);
    }
    if (fflush(file) != 0 || fsync(fileno(file)) != 0 || fclose(file) != 0 ||
        rename(partial, path) != 0)
        fail("cannot write %s: %s", path, strerror(errno));
}

void checkpoint_restore(megaaot_bundle *bundle, const char *path) {
    char wanted[LINE_BYTES];
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    describe_model(bundle, wanted);
    expect_line(file, path, wanted);
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(bundle, i)); i++) {
        if (!is_kept(tensor)) continue;
        describe(tensor, wanted);
        expect_line(file, path, wanted);
        void *bytes = allocate(tensor->bytes);
        if (!fread(bytes, tensor->bytes, 1, file)) fail("%s ends inside '%s'", path, tensor->name);
        upload(bundle, tensor->name, bytes, tensor->bytes);
        free(bytes);
    }
    if (fgetc(file) != EOF) fail("%s holds more tensors than this model has", path);
    fclose(file);
}
