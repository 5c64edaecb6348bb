#include "examples/trainer/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "examples/trainer/files.h"
#include "examples/trainer/support.h"

// Gradients are zeros between steps, and the documents' offsets belong to one batch.
static bool is_kept(const megaaot_tensor *tensor) {
    return strcmp(tensor->role, "parameter") == 0 ||
           (strcmp(tensor->role, "state") == 0 && !strstr(tensor->name, ".gradient") &&
            strcmp(tensor->name, "offsets") != 0);
}

static int pieces_of(const Job *job, const Model *model, const megaaot_tensor *tensor) {
    return model->is_sharded && model->is_sharded(tensor) ? job->size : 1;
}

static void describe(const megaaot_tensor *tensor, int pieces, char line[LINE_BYTES]) {
    int length = snprintf(line, LINE_BYTES, "%.500s %s", tensor->name, tensor->type);
    for (size_t a = 0; a < tensor->rank; a++)
        length += snprintf(line + length, (size_t)(LINE_BYTES - length), " %lld",
                           (long long)tensor->shape[a] * pieces);
}

static void skip(FILE *file, const char *path, size_t bytes) {
    if (fseeko(file, (off_t)bytes, SEEK_CUR) != 0) fail("cannot use %s: %s", path, strerror(errno));
}

// Writes the lines, which are the same on all ranks, and this rank's pieces between them. A tensor
// that is not sharded has one piece, which is rank 0's.
static void write_own(const Job *job, const Model *model, const char *path) {
    char line[LINE_BYTES];
    FILE *draft = draft_open(path, job->rank ? "r+b" : "wb");
    model->describe(job, line);
    fprintf(draft, "%s\n", line);
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(job->bundle, i)); i++) {
        if (!is_kept(tensor)) continue;
        const int pieces = pieces_of(job, model, tensor);
        void *bytes = allocate(tensor->bytes);
        describe(tensor, pieces, line);
        fprintf(draft, "%s\n", line);
        if (job->rank < pieces) download(job->bundle, tensor->name, bytes, tensor->bytes);
        for (int piece = 0; piece < pieces; piece++)
            if (piece == job->rank)
                fwrite(bytes, tensor->bytes, 1, draft);
            else
                skip(draft, path, tensor->bytes);
        free(bytes);
    }
    draft_close(draft, path);
}

// The ranks take turns, since a network filesystem may lose writes to one page from two machines.
void checkpoint_save(const Job *job, const Model *model, const char *path) {
    const int writers = model->is_sharded ? job->size : 1;
    for (int turn = 0; turn < writers; turn++) {
        if (turn == job->rank) write_own(job, model, path);
        if (writers > 1) MEGAAOT(megaaot_meet(job->world, NULL, 0));
    }
    if (job->rank == 0) draft_publish(path);
}

static void expect_line(FILE *file, const char *path, const char *wanted) {
    char found[LINE_BYTES];
    if (!fgets(found, sizeof found, file)) fail("%s ends before '%s'", path, wanted);
    char *end = strchr(found, '\n');
    if (end) *end = '\0';
    if (strcmp(found, wanted) != 0)
        fail("%s is not a checkpoint of this model: expected '%s', and found '%.200s'", path,
             wanted, found);
}

void checkpoint_restore(const Job *job, const Model *model, const char *path) {
    char wanted[LINE_BYTES];
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    model->describe(job, wanted);
    expect_line(file, path, wanted);
    const megaaot_tensor *tensor;
    for (size_t i = 0; (tensor = megaaot_tensor_at(job->bundle, i)); i++) {
        if (!is_kept(tensor)) continue;
        const int pieces = pieces_of(job, model, tensor);
        describe(tensor, pieces, wanted);
        expect_line(file, path, wanted);
        void *bytes = allocate(tensor->bytes);
        for (int piece = 0; piece < pieces; piece++)
            if (piece != job->rank % pieces)
                skip(file, path, tensor->bytes);
            else if (!fread(bytes, tensor->bytes, 1, file))
                fail("%s ends inside '%s'", path, tensor->name);
        upload(job->bundle, tensor->name, bytes, tensor->bytes);
        free(bytes);
    }
    if (fgetc(file) != EOF) fail("%s holds more tensors than this model has", path);
    fclose(file);
}
