// Reads a manifest's `schedule`: the scheduler's options, and the profiles that it names.
#include "aot/manifest/model/schedule.h"
#include "aot/manifest/read/profile.h"
#include "aot/manifest/read/sections.h"

static Status read_profiles(const Scope *scope, const Item *list) {
    Manifest *manifest = scope->manifest;
    for (size_t i = 0; i < item_count(list); i++) {
        const char *path;
        TRY(scope_file_path(scope, item_at(list, i), "a profile", &path));
        TRY(at_place(item_at(list, i)->place, profile_read(scope->pool, path, &manifest->profile)));
    }
    for (size_t i = 0, index; i < manifest->profile.kernel_count; i++) {
        const KernelTiming *timing = &manifest->profile.kernels[i];
        TRY(at_place(timing->place, named_find(NAMED(manifest->kernels, manifest->kernel_count),
                                               "kernel", timing->name, &index)));
    }
    return STATUS_OK;
}

Status schedule_read(const Scope *scope, const Item *root) {
    const char *keys[SCHEDULE_OPTION_COUNT + 2] = {"profile"};
    const Item *mapping = item_member(root, "schedule");
    if (item_is_null(mapping)) return STATUS_OK;
    if (mapping->kind == ITEM_SCALAR)
        return MISTAKE(mapping->place,
                       "schedule holds options, as in `schedule: {enabled: false}`");
    for (size_t i = 0; i < SCHEDULE_OPTION_COUNT; i++) keys[i + 1] = schedule_options[i].name;
    TRY(item_expect_members(mapping, "schedule", keys));
    if (!scope->manifest->has_collectives)
        return MISTAKE(mapping->place,
                       "only collectives are scheduled, and no graph has one; remove `schedule`");
    for (size_t i = 0; i < SCHEDULE_OPTION_COUNT; i++) {
        const ScheduleOption *option = &schedule_options[i];
        TRY(schedule_option_explain(
            option, (option->type == VALUE_BOOL ? scope_flag : scope_optional)(
                        scope, mapping, option->name, &scope->manifest->schedule[i])));
    }
    return read_profiles(scope, item_member(mapping, "profile"));
}
