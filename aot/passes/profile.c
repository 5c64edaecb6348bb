#include "aot/passes/profile.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "aot/passes/choice.h"
#include "aot/passes/nccl_tests.h"
#include "base/file.h"

enum { PROFILE_FORMAT = 1 };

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

static Status read_count(const Item *item, const char *what, int64_t most, uint64_t *count) {
    Value value;
    TRY(item_expect(item, ITEM_SCALAR, what));
    TRY(at_place(item->place, value_parse(item->text, &value)));
    if (value.type != VALUE_INT || value.integer < 1 || value.integer > most)
        return MISTAKE(item->place, "%s must be an integer from 1 to %" PRId64 ", not '%s'", what,
                       most, item->text);
    *count = (uint64_t)value.integer;
    return STATUS_OK;
}

bool profile_is_time(Value value) {
    return value_is_number(value) && value_real(value) > 0 && value_real(value) <= 86400e6;
}

static Status read_time(const Item *timing, double *microseconds) {
    const Item *item;
    Value value;
    TRY(item_require(timing, "a timing", "us", &item));
    TRY(item_expect(item, ITEM_SCALAR, "us"));
    TRY(at_place(item->place, value_parse(item->text, &value)));
    if (!profile_is_time(value))
        return MISTAKE(item->place,
                       "us must be a positive number of microseconds, up to a day, not '%s'",
                       item->text);
    *microseconds = value_real(value);
    return STATUS_OK;
}

static Status read_kernel(Pool *pool, const Item *item, Profile *profile) {
    const Item *name, *grid = item_member(item, "grid");
    TRY(item_expect_members(item, "a kernel's timing",
                            (const char *[]){"name", "grid", "us", NULL}));
    TRY(item_require(item, "a kernel's timing", "name", &name));
    TRY(item_expect(name, ITEM_SCALAR, "name"));
    KernelTiming timing = {.name = name->text, .place = name->place};
    if (item_count(grid) > LENGTH(timing.grid))
        return MISTAKE(grid->place, "a grid has at most three sizes");
    for (size_t i = 0; item_count(grid) && i < LENGTH(timing.grid); i++) {
        uint64_t size = 1;
        if (i < item_count(grid))
            TRY(read_count(item_at(grid, i), "a grid's size", INT32_MAX, &size));
        timing.grid[i] = (uint32_t)size;
    }
    TRY(read_time(item, &timing.microseconds));
    APPEND(pool, profile->kernels, profile->kernel_count, timing);
    return STATUS_OK;
}

static Status read_collective(Pool *pool, const Item *item, Profile *profile) {
    static const char *const keys[] = {"kind", "communicator", "ranks", "bytes", "us", NULL};
    static const char what[] = "a collective's timing";
    const Item *kind, *ranks, *bytes, *communicator = item_member(item, "communicator");
    CollectiveTiming timing = {.communicator = ""};
    uint64_t rank_count;
    TRY(item_expect_members(item, what, keys));
    TRY(item_require(item, what, "kind", &kind));
    TRY(item_require(item, what, "ranks", &ranks));
    TRY(item_require(item, what, "bytes", &bytes));
    TRY(item_expect(kind, ITEM_SCALAR, "kind"));
    TRY(choice_find(kind->place, "collective", kind->text, collective_names, &timing.kind));
    TRY(read_count(ranks, "ranks", RANKS_MAX, &rank_count));
    timing.ranks = (uint32_t)rank_count;
    TRY(read_count(bytes, "bytes", PLAN_BYTES_MAX, &timing.bytes));
    TRY(read_time(item, &timing.microseconds));
    if (communicator) {
        TRY(item_expect(communicator, ITEM_SCALAR, "communicator"));
        TRY(at_place(communicator->place, communicator_name_check(communicator->text)));
        timing.communicator = communicator->text;
    }
    APPEND(pool, profile->collectives, profile->collective_count, timing);
    return STATUS_OK;
}

static Status read_document(Pool *pool, const char *path, const char *text, Profile *profile) {
    static const char *const keys[] = {"format", "kernels", "collectives", NULL};
    const Item *root, *format;
    uint64_t version;
    TRY(document_parse(pool, path, text, &root));
    TRY(item_expect(root, ITEM_MAPPING, "a profile that isn't the whole output of nccl-tests"));
    TRY(item_require(root, "a profile", "format", &format));
    TRY(read_count(format, "format", INT32_MAX, &version));
    if (version != PROFILE_FORMAT)
        return MISTAKE(format->place, "this megaaot reads profiles of format %d; upgrade it",
                       PROFILE_FORMAT);
    TRY(item_expect_members(root, "a profile", keys));
    const Item *kernels = item_member(root, "kernels"),
               *collectives = item_member(root, "collectives");
    for (size_t i = 0; i < item_count(kernels); i++)
        TRY(read_kernel(pool, item_at(kernels, i), profile));
    for (size_t i = 0; i < item_count(collectives); i++)
        TRY(read_collective(pool, item_at(collectives, i), profile));
    return STATUS_OK;
}

Status profile_read(Pool *pool, const char *path, Profile *profile) {
    const char *text;
    TRY(file_read_text(pool, path, DOCUMENT_BYTES_MAX, &text));
    const char *plain = without_terminal_codes(pool, text);
    NEED(plain);
    TRY(is_nccl_tests_output(plain) ? nccl_tests_read(pool, path, plain, profile)
                                    : read_document(pool, path, text, profile));
    if (profile->kernels)
        qsort(profile->kernels, profile->kernel_count, sizeof(KernelTiming), compare_kernels);
    if (profile->collectives)
        qsort(profile->collectives, profile->collective_count, sizeof(CollectiveTiming),
              compare_collectives);
    return STATUS_OK;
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
