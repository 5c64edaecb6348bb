// The trainer for gpt2.yaml.
#include <stdio.h>

#include "examples/trainer/support.h"
#include "examples/trainer/train.h"

// No weight's shape shows how the width is split, so an activation's has to.
static void describe(const Job *job, char line[LINE_BYTES]) {
    const megaaot_tensor *sums = tensor_named(job->bundle, "blocks.0.attention.log_sums");
    snprintf(line, LINE_BYTES, "gpt2 with %lld heads", (long long)sums->shape[1]);
}

int main(int argc, char **argv) {
    train(&(Model){.describe = describe}, argc, argv);
    return 0;
}
