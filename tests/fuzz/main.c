// Runs one target under libFuzzer:
//
//     fuzz --target=NAME DIRECTORY [libFuzzer's options]     adds the seeds there, and fuzzes
//     fuzz --target=NAME FILE                                runs one input again
//     fuzz --list                                            prints the targets' names
//
// Most mutants of a strict format are refused early, and so are theirs. With --only-taken among the
// options, the corpus keeps only inputs that the parser took, so the run reaches the later stages.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/digest_map.h"
#include "base/file.h"
#include "base/suggest.h"
#include "tests/fuzz/mutate_text.h"
#include "tests/fuzz/target.h"

#define TARGET_OPTION "--target="

// libFuzzer defines the first of these, and calls the others.
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
int LLVMFuzzerInitialize(int *count, char ***words);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static Pool lasting;
static Samples samples;
static const FuzzTarget *target;
// Some parsers take a path, so each input is also written to this file.
static const char *input_path;
static int input_file;
static bool keeps_only_taken;

// The seeds' digests. All other inputs are mutants.
static DigestMap seeds = {.pool = &lasting};
static size_t seed_count, seeds_taken, mutant_count, mutants_taken;

static bool takes(Bytes bytes) {
    MUST(pwrite(input_file, bytes.data, bytes.size, 0) == (ssize_t)bytes.size);
    MUST(ftruncate(input_file, (off_t)bytes.size) == 0);
    // Targets correct checksums in place, which libFuzzer forbids in its own copy.
    Pool pool = {0};
    uint8_t *exact = pool_resize(&pool, NULL, bytes.size);
    MUST(exact);
    memcpy(exact, bytes.data, bytes.size);
    failure_set(0, "%s", "");
    const Status status = target->run(&(Input){&pool, &samples, {exact, bytes.size}, input_path});
    pool_free(&pool);
    return status == STATUS_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const Bytes bytes = {data, size};
    const bool is_taken = takes(bytes);
    if (!digest_map_find(&seeds, digest_of(bytes))) {
        mutant_count++;
        mutants_taken += is_taken;
    }
    return is_taken || !keeps_only_taken ? 0 : -1;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    return target->is_text && seed % 2 ? mutate_text(data, size, room, seed)
                                       : LLVMFuzzerMutate(data, size, room);
}

static void print_counts(void) {
    printf("the parser took %zu of %zu seeds, and %zu of %zu mutants\n", seeds_taken, seed_count,
           mutants_taken, mutant_count);
}

static Status add_seeds(const char *directory) {
    Corpus corpus = {.pool = &lasting};
    TRY(target->seed(&samples, &corpus));
    if (corpus.count == 0) return FAILURE(STATUS_INVALID, "no sample suits this target");
    TRY(directory_create(directory));
    for (const Bytes *seed = corpus.items; seed < corpus.items + corpus.count; seed++) {
        const char *path = path_join(&lasting, directory, digest_hex(digest_of(*seed)).text);
        NEED(path);
        TRY(file_replace(path, *seed));
        TRY(digest_map_put(&seeds, digest_of(*seed), 0));
        seed_count++;
        seeds_taken += takes(*seed);
    }
    return atexit(print_counts) == 0 ? STATUS_OK : NO_MEMORY();
}

static Status find_target(const char *name) {
    Suggestion suggestion = {.wanted = name};
    for (size_t i = 0; (target = fuzz_targets[i]); i++) {
        if (strcmp(target->name, name) == 0) return STATUS_OK;
        suggestion_offer(&suggestion, target->name);
    }
    failure_set(0, "there is no target '%s'", name);
    suggestion_explain(&suggestion);
    return STATUS_INVALID;
}

// Puts our defaults before the user's options. libFuzzer takes the last of each.
static Status add_defaults(const char *place, int *count, char ***words) {
    const char *defaults[] = {"-timeout=30", pool_format(&lasting, "-artifact_prefix=%s-", place),
                              "-dict=tests/fuzz/text.dict"};
    const size_t added = LENGTH(defaults) - !target->is_text;
    const char **all;
    NEED(defaults[1]);
    NEW(&lasting, all, (size_t)*count + added + 1);
    all[0] = (*words)[0];
    for (size_t i = 0; i < added; i++) all[1 + i] = defaults[i];
    for (int i = 1; i < *count; i++) all[added + (size_t)i] = (*words)[i];
    *count += (int)added;
    *words = (char **)all;
    return STATUS_OK;
}

static Status start(int *count, char ***words) {
    char **given = *words;
    if (*count < 3 || strncmp(given[1], TARGET_OPTION, strlen(TARGET_OPTION)) != 0 ||
        given[2][0] == '-')
        return FAILURE(STATUS_INVALID,
                       "usage: fuzz --target=NAME DIRECTORY|FILE [OPTIONS]; --list has the names");
    const char *place = given[2];
    for (int i = 3; i < *count; i++) keeps_only_taken |= strcmp(given[i], "--only-taken") == 0;
    TRY(find_target(given[1] + strlen(TARGET_OPTION)));
    TRY(samples_read(&lasting, &samples));
    const char *parent = path_directory(&lasting, place);
    NEED(parent);
    TRY(directory_create(parent));
    NEED(input_path = pool_format(&lasting, "%s/%s.input", parent, target->name));
    input_file = open(input_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (input_file < 0) return SYSTEM_FAILURE(errno, "cannot write %s", input_path);
    if (!file_is_regular(place)) TRY(add_seeds(place));
    return add_defaults(place, count, words);
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    if (*count == 2 && strcmp((*words)[1], "--list") == 0) {
        for (size_t i = 0; fuzz_targets[i]; i++) puts(fuzz_targets[i]->name);
        exit(0);
    }
    const Status status = start(count, words);
    if (status == STATUS_OK) return 0;
    fprintf(stderr, "fuzz: %s\n", failure_message());
    exit((int)status);
}
