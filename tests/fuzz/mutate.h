// Small random changes to an input: by words and lines for text, and by fields for the rest.
#ifndef TESTS_FUZZ_MUTATE_H
#define TESTS_FUZZ_MUTATE_H

#include "base/text.h"

enum { MUTANT_BYTES_MAX = 1 << 17 };

typedef struct {
    uint64_t random; // its seed, at first
    uint8_t data[MUTANT_BYTES_MAX];
    size_t size;
} Mutant;

// From 0 to one less than `limit`, or 0 if that is.
size_t mutant_below(Mutant *mutant, size_t limit);
// Makes the mutant a changed copy of `parent`, which may borrow from `donor`.
void mutate(Mutant *mutant, bool is_text, Bytes parent, Bytes donor);

#endif
