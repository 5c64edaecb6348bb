#ifndef TESTS_RECORD_SUMMARY_OF_H
#define TESTS_RECORD_SUMMARY_OF_H

#include <vector>

extern "C" {
#include "aot/record/summary.h"
}

inline Summary summary_of(const std::vector<float> &values) {
    Summary summary = {};
    summary_add(&summary, TYPE_F32,
                {reinterpret_cast<const uint8_t *>(values.data()), 4 * values.size()});
    return summary;
}

#endif
