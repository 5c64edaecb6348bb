// A tensor's values in 16 KiB: enough to say whether two are the same bit for bit, and how far
// apart they are. With these, verification keeps one copy of the state on the host and not four.
#ifndef AOT_RECORD_SUMMARY_H
#define AOT_RECORD_SUMMARY_H

#include "runtime/device.h"

enum { SUMMARY_BUCKETS = 1024 };

// A zeroed one is that of no values.
typedef struct {
    Digest digest;
    uint64_t blocks;     // of SUMMARY_BUCKETS elements
    uint64_t non_finite; // a hash of where the infinities and NaNs are, and which they are
    bool has_nans;
    // A count sketch: each finite element is added to one bucket, with a sign, both fixed by its
    // index. Bucket i is sums[i] + sums[i + SUMMARY_BUCKETS].
    double sums[2 * SUMMARY_BUCKETS];
} Summary;

// Adds the next values. Tensors that are to be compared must be cut at the same places.
void summary_add(Summary *summary, Type type, Bytes values);

// Both are Euclidean: exact up to SUMMARY_BUCKETS elements, and beyond that with a standard error
// of about 2%. The distance is never zero for different bytes, and an infinity or a NaN in only one
// is infinitely far. The norm is of the finite elements.
double summary_distance(const Summary *a, const Summary *b);
double summary_norm(const Summary *summary);

#endif
