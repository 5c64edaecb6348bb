// What a run did, as GCC's -fsanitize-coverage and ASan's string hooks report it. libFuzzer needs
// counters that only Clang emits. Built without --config=fuzz, no run covers anything.
#ifndef TESTS_FUZZ_COVERAGE_H
#define TESTS_FUZZ_COVERAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { OPERAND_BYTES_MAX = 32 };

// Two things that the code compared. Where an input holds one, the other is worth a try.
typedef struct {
    uint8_t bytes[2][OPERAND_BYTES_MAX], sizes[2];
} Comparison;

void coverage_start(void);
// Whether the run took an edge, or took it some power of two of times, that none had before.
// `blocks` gets how many it went through, a measure of its time that doesn't depend on the machine.
bool coverage_stop(uint64_t *blocks);
size_t coverage_edges(void);
// NULL if there are none.
const Comparison *coverage_comparison(uint64_t random, bool of_strings);

#endif
