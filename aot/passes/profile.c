#include "aot/passes/profile.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_kernels(const void *left, const void *right) {
    const KernelTiming *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    for (int i = 0; i < 3 && !order; i++) order = COMPARE(a->grid[i], b->grid[i]);
    return order ? order : COMPARE(b->microseconds, a->microseconds);
}

// A series is the timings that differ only in size.
static int compare_series(const CollectiveTiming *a, const CollectiveTiming *b) {
    if (a->kind != b->kind) return COMPARE(a->kind, b->kind);
    if (a->ranks != b->ranks) return COMPARE(a->ranks, b->ranks);
    return strcmp(a->communicator, b->communicator);
}

static int compare_collectives(const void *left, const void *right) {
    const CollectiveTiming *a = left, *b = right;
    int order = compare_series(a, b);
    if (!order) order = COMPARE(a->bytes, b->bytes);
    return order ? order : COMPARE(b->microseconds, a->microseconds);
}

bool profile_is_time(Value value) {
    return value_is_number(value) && value_real(value) > 0 && value_real(value) <= 86400e6;
}

void profile_sort(Profile *profile) {
    if (profile->kernels)
        qsort(profile->kernels, profile->kernel_count, sizeof(KernelTiming), compare_kernels);
    if (profile->collectives)
        qsort(profile->collectives, profile->collective_count, sizeof(CollectiveTiming),
              compare_collectives);
}

void profile_describe(Text *text, const Profile *profile) {
    for (size_t i = 0; i < profile->kernel_count; i++) {
        const KernelTiming *timing = &profile->kernels[i];
        text_format(text, "timing kernel %s %u,%u,%u %s\n", timing->name, timing->grid[0],
                    timing->grid[1], timing->grid[2],
                    value_show(text->pool, value_float(timing->microseconds)));
    }
    for (size_t i = 0; i < profile->collective_count; i++) {
        const CollectiveTiming *timing = &profile->collectives[i];
        text_format(text, "timing %s '%s' %u %" PRIu64 " %s\n", collective_names[timing->kind],
                    timing->communicator, timing->ranks, timing->bytes,
                    value_show(text->pool, value_float(timing->microseconds)));
    }
}

// The index of the first element that isn't less than `wanted`.
static size_t lower_bound(const void *wanted, const void *array, size_t count, size_t size,
                          int (*compare)(const void *, const void *)) {
    size_t low = 0;
    while (low < count) {
        const size_t middle = (low + count) / 2;
        if (compare((const char *)array + middle * size, wanted) < 0)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

static bool find_kernel(const Profile *profile, const char *name, const uint32_t grid[3],
                        double *microseconds) {
    const KernelTiming wanted = {name, {grid[0], grid[1], grid[2]}, INFINITY, {0}};
    const size_t index = lower_bound(&wanted, profile->kernels, profile->kernel_count,
                                     sizeof wanted, compare_kernels);
    if (index == profile->kernel_count) return false;
    const KernelTiming *found = &profile->kernels[index];
    if (strcmp(found->name, name) != 0 || memcmp(found->grid, grid, sizeof found->grid) != 0)
        return false;
    *microseconds = found->microseconds;
    return true;
}

bool profile_kernel(const Profile *profile, const char *name, const uint32_t grid[3],
                    double *microseconds) {
    return find_kernel(profile, name, grid, microseconds) ||
           find_kernel(profile, name, (const uint32_t[3]){0}, microseconds);
}

static size_t first_at_least(const Profile *profile, CollectiveTiming wanted) {
    wanted.microseconds = INFINITY;
    return lower_bound(&wanted, profile->collectives, profile->collective_count, sizeof wanted,
                       compare_collectives);
}

// Below the smallest size only latency is left, and above the largest only bandwidth.
static bool interpolate(const Profile *profile, CollectiveTiming wanted, double *microseconds) {
    const CollectiveTiming *all = profile->collectives, *below = NULL, *above = NULL;
    const size_t index = first_at_least(profile, wanted);
    if (index < profile->collective_count && compare_series(&all[index], &wanted) == 0)
        above = &all[index];
    if (index && compare_series(&all[index - 1], &wanted) == 0)
        below = &all[first_at_least(profile, all[index - 1])];
    if (above && below)
        *microseconds = below->microseconds + (above->microseconds - below->microseconds) *
                                                  (double)(wanted.bytes - below->bytes) /
                                                  (double)(above->bytes - below->bytes);
    else if (above)
        *microseconds = above->microseconds;
    else if (below)
        *microseconds = below->microseconds * (double)wanted.bytes / (double)below->bytes;
    return above || below;
}

bool profile_collective(const Profile *profile, CollectiveTiming wanted, double *microseconds) {
    if (interpolate(profile, wanted, microseconds)) return true;
    wanted.communicator = "";
    return interpolate(profile, wanted, microseconds);
}
