// GPU architectures: their names, their limits, and which machine code runs on which.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// Each kind may use more instructions than the one before it.
typedef enum {
    TARGET_PLAIN,    // runs on that architecture, and on later ones of its generation
    TARGET_FAMILY,   // `f`: runs on the same, but its PTX doesn't compile for another generation
    TARGET_SPECIFIC, // `a`: runs on exactly that architecture
    TARGET_KIND_COUNT,
} TargetKind;

typedef struct {
    uint32_t sm; // 90 for compute capability 9.0
    TargetKind kind;
} Target;

typedef struct {
    char text[16];
} TargetName;

enum { TARGET_CHOICES_MAX = 8 };

// Takes sm_90a, and SM_90A, sm90a, 90a and 9.0a.
Status target_parse(const char *text, Target *target);
TargetName target_name(Target target);
bool target_equal(Target a, Target b);

bool target_runs_on(Target target, uint32_t device_sm);
// Whether machine code for `code` runs on every GPU that `target` does, also on those yet to come.
bool target_serves(Target code, Target target);
// The targets that run on a device, best first. Returns how many.
size_t target_choices(uint32_t device_sm, Target choices[TARGET_CHOICES_MAX]);
// The most shared memory that one block can have, static and dynamic together.
uint32_t target_shared_limit(Target target);
