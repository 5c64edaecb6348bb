#include "bundle/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Shared memory is the multiprocessor's, less the 1 KiB that the system keeps from each block.
static const struct {
    uint32_t sm, shared_kib;
    bool embedded; // Tegra: shares machine code with no other architecture
} known[] = {
    {80, 163, false}, {86, 99, false},  {87, 163, true},   {88, 99, true},
    {89, 99, false},  {90, 227, false}, {100, 227, false}, {103, 227, false},
    {110, 227, true}, {120, 99, false}, {121, 99, false},
};

static const struct {
    const char *suffix;
    uint32_t first_sm;
} kinds[TARGET_KIND_COUNT] = {
    [TARGET_PLAIN] = {"", 0}, [TARGET_FAMILY] = {"f", 100}, [TARGET_SPECIFIC] = {"a", 90}};

// Its generation has no other member, and will get none.
enum { HOPPER = 90 };

static int find(uint32_t sm) {
    for (int i = 0; i < (int)LENGTH(known); i++)
        if (known[i].sm == sm) return i;
    return -1;
}

Status target_parse(const char *text, Target *target) {
    const char *at = text;
    if (strncasecmp(at, "sm", 2) == 0) at += at[2] == '_' || at[2] == '-' ? 3 : 2;
    uint32_t sm = 0;
    for (; *at >= '0' && *at <= '9' && sm < 1000; at++) sm = 10 * sm + (uint32_t)(*at - '0');
    if (at[0] == '.' && at[1] >= '0' && at[1] <= '9') {
        sm = 10 * sm + (uint32_t)(at[1] - '0');
        at += 2;
    }
    for (TargetKind kind = 0; kind < TARGET_KIND_COUNT; kind++) {
        if (strcasecmp(at, kinds[kind].suffix) != 0 || find(sm) < 0 || sm < kinds[kind].first_sm)
            continue;
        *target = (Target){sm, kind};
        return STATUS_OK;
    }
    failure_set(0, "'%s' is not a target; the choices are", text);
    for (size_t i = 0; i < LENGTH(known); i++)
        failure_append("%s sm_%u%s", i ? "," : "", known[i].sm,
                       known[i].sm >= kinds[TARGET_FAMILY].first_sm     ? "[a|f]"
                       : known[i].sm >= kinds[TARGET_SPECIFIC].first_sm ? "[a]"
                                                                        : "");
    return STATUS_INVALID;
}

TargetName target_name(Target target) {
    TargetName name;
    snprintf(name.text, sizeof name.text, "sm_%u%s", target.sm, kinds[target.kind].suffix);
    return name;
}

bool target_equal(Target a, Target b) { return a.sm == b.sm && a.kind == b.kind; }

bool target_runs_on(Target target, uint32_t device_sm) {
    if (target.sm == device_sm) return true;
    const int built = find(target.sm), device = find(device_sm);
    if (target.kind == TARGET_SPECIFIC || built < 0 || known[built].embedded) return false;
    if (device >= 0 && known[device].embedded) return false;
    return target.sm / 10 == device_sm / 10 && target.sm < device_sm;
}

static bool runs_on_one_architecture(Target target) {
    const int index = find(target.sm);
    return target.kind == TARGET_SPECIFIC || target.sm == HOPPER ||
           (index >= 0 && known[index].embedded);
}

bool target_serves(Target code, Target target) {
    return target_runs_on(code, target.sm) &&
           (code.kind != TARGET_SPECIFIC || runs_on_one_architecture(target));
}

size_t target_choices(uint32_t device_sm, Target choices[TARGET_CHOICES_MAX]) {
    size_t count = 0;
    for (size_t i = LENGTH(known); i-- > 0;) {
        for (TargetKind kind = TARGET_KIND_COUNT; kind-- > 0;) {
            const Target target = {known[i].sm, kind};
            if (target.sm >= kinds[kind].first_sm && target_runs_on(target, device_sm) &&
                count < TARGET_CHOICES_MAX)
                choices[count++] = target;
        }
    }
    return count;
}

uint32_t target_shared_limit(Target target) {
    const int index = find(target.sm);
    return index < 0 ? 0 : known[index].shared_kib * 1024;
}
