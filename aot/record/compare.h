// Whether a replay's result is the plain step's.
#ifndef AOT_RECORD_COMPARE_H
#define AOT_RECORD_COMPARE_H

#include "aot/record/trial.h"

// A state tensor, or an output of one call.
typedef struct {
    const Tensor *tensor;
    size_t call;
    double gap; // the furthest that a trial has been from the first, in Euclidean distance
} Compared;

typedef struct {
    Pool *pool;
    const Summary *reference; // the first trial's result
    Compared *items;
    size_t count;
} Comparison;

Status comparison_list(Pool *pool, const Plan *plan, const Summary *reference,
                       Comparison *comparison);
// Fails if the plain step has made a parameter NaN, since then a wrong replay would agree with it.
Status comparison_check_numbers(const Comparison *comparison);
void comparison_add(Comparison *comparison, const Summary *result);
bool comparison_is_exact(const Comparison *comparison);

// If the plain trials agree bit for bit, so must the replay. Otherwise each tensor may be three
// times its gap away. A few trials can leave a tensor's own gap at zero by luck, so it counts as at
// least the median relative gap of the tensors of its role that have one. An output with a gap of
// its own may also be away by rounding. Disagreement is STATUS_INVALID.
Status comparison_judge(const Comparison *comparison, const Summary *replayed);

// A gap is only an excuse if the GPU makes it, and then replays have one like it. One that the host
// makes, with a counter that no trial resets, would otherwise be wide enough to pass anything.
Status comparison_check_gap(const Comparison *plain, const Comparison *replays);

#endif
