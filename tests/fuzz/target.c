#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>

const FuzzTarget *const fuzz_targets[] = {
    &fuzz_manifest, &fuzz_expression, &fuzz_lock,  &fuzz_key,       &fuzz_profile,
    &fuzz_scanner,  &fuzz_bundle,     &fuzz_cubin, &fuzz_fatbin,    &fuzz_compiled,
    &fuzz_npy,      &fuzz_sealed,     &fuzz_pages, &fuzz_prototype, NULL};

Status corpus_add(Corpus *corpus, Bytes bytes) {
    NEED(bytes.data = pool_copy(corpus->pool, bytes.data, bytes.size));
    APPEND(corpus->pool, corpus->items, corpus->count, bytes);
    return STATUS_OK;
}

Status corpus_add_samples(Corpus *corpus, const Samples *samples, const char *suffix) {
    for (size_t i = 0; i < samples->file_count; i++)
        if (sample_ends_with(&samples->files[i], suffix))
            TRY(corpus_add(corpus, samples->files[i].bytes));
    return STATUS_OK;
}

Status corpus_add_strings(Corpus *corpus, const char *const *strings, size_t count) {
    for (size_t i = 0; i < count; i++) TRY(corpus_add(corpus, bytes_of_string(strings[i])));
    return STATUS_OK;
}

Status input_text(const Input *input, const char **text) {
    NEED(*text = pool_copy(input->pool, input->bytes.data, input->bytes.size));
    return STATUS_OK;
}

void promise_broken(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: this does not hold: %s\nthe last failure: %s\n", file, line, condition,
            failure_message());
    abort();
}

Status refused_as(Status refusal, Status status) {
    MUST(status == STATUS_OK || (status == refusal && failure_message()[0]));
    return status;
}

void touch(Bytes bytes) {
    static volatile uint8_t sink;
    if (bytes.size) sink ^= bytes.data[0] ^ bytes.data[bytes.size - 1];
}
