#include "examples/llama/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <math.h>
#include <unistd.h>

#include "examples/llama/layout.h"
#include "examples/trainer/support.h"

#define HEAD "lm_head.weight"

typedef struct {
    const char *folder;
    Safetensors *files;
    size_t count;
} Weights;

static int is_weights(const struct dirent *file) {
    return fnmatch("model*.safetensors", file->d_name, 0) == 0;
}

static Weights open_weights(const char *folder) {
    struct dirent **found;
    const int count = scandir(folder, &found, is_weights, alphasort);
    if (count < 0) fail("cannot read %s: %s", folder, strerror(errno));
    const Weights weights = {folder, allocate((size_t)(count + 1) * sizeof(Safetensors)),
                             (size_t)count};
    for (int i = 0; i < count; i++) {
        safetensors_open(&weights.files[i], path_format("%s/%s", folder, found[i]->d_name).text);
        free(found[i]);
    }
    free((void *)found);
    return weights;
}

static void close_weights(const Weights *weights) {
    for (size_t i = 0; i < weights->count; i++) safetensors_close(&weights->files[i]);
    free(weights->files);
}

// Whether a file may have this name. Beside the layout's, that is the head, which refuse_own_head
// checks, and the rotary frequencies that early releases of transformers saved.
static bool is_known(const Layout *layout, const char *name) {
    for (size_t i = 0; i < layout->entry_count; i++)
        if (strcmp(layout->entries[i].name, name) == 0) return true;
    return strcmp(name, "__metadata__") == 0 || strcmp(name, HEAD) == 0 ||
           strstr(name, ".inv_freq");
}

static void refuse_unknown(Safetensors *file, const Layout *layout) {
    const char *name;
    for (size_t i = 0; (name = json_name(&file->json, file->header, i)); i++)
        if (!is_known(layout, name))
            fail("%s has %s, for which llama.yaml has no place", file->path.text, name);
}

static const void *find_elements(const Weights *weights, Entry *entry) {
    Safetensors *holder = NULL;
    for (Safetensors *file = weights->files; file < weights->files + weights->count; file++) {
        if (!json_member(&file->json, file->header, entry->name)) continue;
        if (holder)
            fail("both %s and %s have %s; remove the older", holder->path.text, file->path.text,
                 entry->name);
        holder = file;
    }
    if (!holder) fail("no file in %s has %s", weights->folder, entry->name);
    return safetensors_elements(holder, entry);
}

// transformers unties a head that differs from the embedding, whatever the config says.
static void refuse_own_head(const Weights *weights, Safetensors *file, Entry embedding) {
    if (!json_member(&file->json, file->header, HEAD)) return;
    Entry head = {HEAD, embedding.rows, embedding.columns, embedding.type};
    const void *ours = find_elements(weights, &embedding),
               *theirs = safetensors_elements(file, &head);
    for (size_t i = 0; i < entry_elements(&head); i++)
        if (float_at(ours, embedding.type, i) != float_at(theirs, head.type, i))
            fail("%s has a head of its own, and llama.yaml's is the embedding", file->path.text);
}

// Where the entry's element of this index lies, from the entry's start in its stack.
static size_t place_of(const Entry *entry, bool is_transposed, size_t index) {
    return is_transposed ? index % entry->columns * entry->rows + index / entry->columns : index;
}

// To the nearest, with ties to even, as the update rounds.
static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static void read_stack(const Job *job, const Weights *weights, const Stack *stack, Entry *entries) {
    float *values = allocate(stack->elements * sizeof *values), *next = values;
    for (Entry *entry = entries; entry < entries + stack->entry_count; entry++) {
        const void *elements = find_elements(weights, entry);
        const size_t count = entry_elements(entry);
        const bool is_transposed = layout_is_transposed(entry);
        for (size_t i = 0; i < count; i++) {
            const float value = float_at(elements, entry->type, i);
            if (!isfinite(value)) fail("%s has %f in %s", weights->folder, value, entry->name);
            next[place_of(entry, is_transposed, i)] = value;
        }
        next += count;
    }
    const size_t pieces = stack->half[0] ? (size_t)job->size : 1, own = stack->elements / pieces;
    upload(job->bundle, stack->value, values + (size_t)job->rank % pieces * own,
           own * sizeof *values);
    if (stack->half[0]) {
        uint16_t *halves = allocate(stack->elements * sizeof *halves);
        for (size_t i = 0; i < stack->elements; i++) halves[i] = to_bf16(values[i]);
        upload(job->bundle, stack->half, halves, stack->elements * sizeof *halves);
        free(halves);
    }
    free(values);
}

static void check_config(const Config *ours, const char *folder) {
    char built[LINE_BYTES], wanted[LINE_BYTES];
    const Config theirs = config_read(path_format("%s/config.json", folder).text);
    config_describe(ours, built);
    config_describe(&theirs, wanted);
    if (strcmp(built, wanted) != 0)
        fail("%s holds another model than the bundle; build llama.yaml with %s", folder, wanted);
}

void folder_read(const Job *job, const char *folder) {
    const Config config = config_of_job(job);
    check_config(&config, folder);
    Layout layout = layout_make(&config);
    const Weights weights = open_weights(folder);
    if (!weights.count) fail("%s has no model.safetensors; save the model as safetensors", folder);
    for (size_t i = 0; i < weights.count; i++) {
        refuse_unknown(&weights.files[i], &layout);
        refuse_own_head(&weights, &weights.files[i], *layout.embedding);
    }
    Entry *entries = layout.entries;
    for (size_t i = 0; i < layout.stack_count; entries += layout.stacks[i++].entry_count)
        read_stack(job, &weights, &layout.stacks[i], entries);
    close_weights(&weights);
    layout_free(&layout);
}

void folder_check(const Job *job, const char *folder, uint64_t run) {
    const Config config = config_of_job(job);
    const Path path = path_format("%s/config.json", folder);
    const Weights weights = open_weights(folder);
    const bool has_config = access(path.text, F_OK) == 0;
    const char *writer = weights.count == 1 ? safetensors_run(weights.files) : NULL;
    if (!writer && (weights.count || has_config))
        fail("%s holds a model that this trainer didn't write; give --to a new folder", folder);
    if (writer && !run) fail("%s holds a model; add --resume, or give --to a new folder", folder);
    if (writer && strtoull(writer, NULL, 10) != run)
        fail("%s holds the model of a run with another --checkpoint; give --to a new folder",
             folder);
    if (has_config) check_config(&config, folder);
    draft_check_writable(path.text);
    close_weights(&weights);
}

static void write_stack(const Job *job, FILE *file, const Stack *stack, const Entry *entries) {
    const size_t size = float_size(entries->type);
    char *ours = allocate(stack->elements * size), *theirs = allocate(stack->elements * size);
    download(job->bundle, stack->half[0] ? stack->half : stack->value, ours,
             stack->elements * size);
    size_t first = 0;
    for (const Entry *entry = entries; entry < entries + stack->entry_count; entry++) {
        const size_t count = entry_elements(entry);
        const bool is_transposed = layout_is_transposed(entry);
        for (size_t i = 0; i < count; i++)
            memcpy(theirs + (first + i) * size,
                   ours + (first + place_of(entry, is_transposed, i)) * size, size);
        first += count;
    }
    fwrite(theirs, size, stack->elements, file);
    free(ours);
    free(theirs);
}

static void write_config(const Config *config, const char *path, const char *origin) {
    if (access(path, F_OK) == 0) return;
    FILE *draft = draft_open(path, "wb");
    if (origin) {
        check_config(config, origin);
        const Mapping text = file_map(path_format("%s/config.json", origin).text);
        fwrite(text.bytes, text.size, 1, draft);
        file_unmap(text);
    } else {
        config_write(config, draft);
    }
    draft_close(draft, path);
    draft_publish(path);
}

void folder_write(const Job *job, const char *folder, const char *origin, uint64_t run) {
    const Config config = config_of_job(job);
    const Path path = path_format("%s/model.safetensors", folder);
    Layout layout = layout_make(&config);
    FILE *draft = draft_open(path.text, "wb");
    safetensors_write_header(draft, layout.entries, layout.entry_count, run);
    const Entry *entries = layout.entries;
    for (size_t i = 0; i < layout.stack_count; entries += layout.stacks[i++].entry_count)
        write_stack(job, draft, &layout.stacks[i], entries);
    draft_close(draft, path.text);
    draft_publish(path.text);
    write_config(&config, path_format("%s/config.json", folder).text, origin);
    layout_free(&layout);
}
