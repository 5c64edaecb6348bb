// The trainer for llama.yaml.
#include <string.h>

#include "examples/llama/config.h"
#include "examples/llama/folder.h"
#include "examples/trainer/train.h"

static void describe(const Job *job, char line[LINE_BYTES]) {
    char values[LINE_BYTES];
    const Config config = config_of_job(job);
    config_describe(&config, values);
    snprintf(line, LINE_BYTES, "llama with %.900s", values);
}

// A matrix's master weights and moments.
static bool is_sharded(const megaaot_tensor *tensor) {
    return tensor->rank == 1 && strchr(tensor->name, '.');
}

int main(int argc, char **argv) {
    train(&(Model){describe, is_sharded, folder_read, folder_check, folder_write}, argc, argv);
    return 0;
}
