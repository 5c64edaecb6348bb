#include "aot/manifest/options.h"

#include <stddef.h>

#include "aot/manifest/scope.h"

typedef struct {
    const char *name;
    size_t offset;
    ValueType type;
    double usual, least, most;
    const char *unit; // for a message, or NULL
} ScheduleOption;

#define OVERLAP(name) #name, offsetof(ScheduleOptions, overlap.name)
#define COSTS(name) #name, offsetof(ScheduleOptions, costs.name)

static const char fraction[] = "a fraction, such as 0.2 for 20%",
                  rate[] = "for one second, such as 300e9";

static const ScheduleOption table[] = {
    {"enabled", offsetof(ScheduleOptions, enabled), VALUE_BOOL, true, 0, 1, NULL},
    {OVERLAP(memory_budget), VALUE_FLOAT, 0.2, 0, 4, fraction},
    {OVERLAP(extra_cover), VALUE_FLOAT, 0.5, 0, 9, fraction},
    {OVERLAP(reorder_collectives), VALUE_BOOL, false, 0, 1, NULL},
    {OVERLAP(group_collectives), VALUE_BOOL, false, 0, 1, NULL},
    {OVERLAP(sink_past_collectives), VALUE_BOOL, false, 0, 1, NULL},
    {OVERLAP(move_limit), VALUE_INT, PLAN_NODES_MAX, 0, PLAN_NODES_MAX, NULL},
    {OVERLAP(sink_limit), VALUE_INT, PLAN_NODES_MAX, 0, PLAN_NODES_MAX, NULL},
    {OVERLAP(recheck), VALUE_BOOL, false, 0, 1, NULL},
    {COSTS(collective_multiplier), VALUE_FLOAT, 2, 1e-3, 1e3, NULL},
    {COSTS(compute_multiplier), VALUE_FLOAT, 1, 1e-3, 1e3, NULL},
    {COSTS(ranks), VALUE_INT, 8, 1, RANKS_MAX, NULL},
    {COSTS(bus_bandwidth), VALUE_FLOAT, 300e9, 1e6, 1e18, rate},
    {COSTS(network_bandwidth), VALUE_FLOAT, 50e9, 1e6, 1e18, rate},
    {COSTS(memory_bandwidth), VALUE_FLOAT, 3e12, 1e6, 1e18, rate},
    {COSTS(flop_rate), VALUE_FLOAT, 600e12, 1e6, 1e21, rate},
};
_Static_assert(LENGTH(table) == SCHEDULE_OPTION_COUNT, "a manifest holds one expression for each");

static Status with_unit(const ScheduleOption *option, Status status) {
    if (status == STATUS_INVALID && option->unit)
        failure_append(" (%s is %s)", option->name, option->unit);
    return status;
}

static Status read_profiles(Pool *pool, const Item *list, Manifest *manifest) {
    for (size_t i = 0; i < item_count(list); i++) {
        const char *path;
        TRY(manifest_path(pool, manifest, item_at(list, i), "a profile", &path));
        TRY(at_place(item_at(list, i)->place, profile_read(pool, path, &manifest->profile)));
    }
    for (size_t i = 0, index; i < manifest->profile.kernel_count; i++) {
        const KernelTiming *timing = &manifest->profile.kernels[i];
        TRY(at_place(timing->place, named_find(NAMED(manifest->kernels, manifest->kernel_count),
                                               "kernel", timing->name, &index)));
    }
    return STATUS_OK;
}

Status options_read(Pool *pool, const Item *mapping, Manifest *manifest) {
    const char *keys[LENGTH(table) + 2] = {"profile"};
    const Scope scope = scope_of(pool, manifest);
    if (item_is_null(mapping)) return STATUS_OK;
    if (mapping->kind == ITEM_SCALAR)
        return MISTAKE(mapping->place,
                       "schedule holds options, as in `schedule: {enabled: false}`");
    for (size_t i = 0; i < LENGTH(table); i++) keys[i + 1] = table[i].name;
    TRY(item_expect_members(mapping, "schedule", keys));
    if (!manifest->has_collectives)
        return MISTAKE(mapping->place,
                       "only collectives are scheduled, and no graph has one; remove `schedule`");
    for (size_t i = 0; i < LENGTH(table); i++) {
        const ScheduleOption *option = &table[i];
        TRY(with_unit(option, (option->type == VALUE_BOOL ? scope_flag : scope_optional)(
                                  &scope, mapping, option->name, &manifest->schedule[i])));
    }
    return read_profiles(pool, item_member(mapping, "profile"), manifest);
}

static Value usual_value(const ScheduleOption *option) {
    if (option->type == VALUE_FLOAT) return value_float(option->usual);
    return option->type == VALUE_INT ? value_int((int64_t)option->usual)
                                     : value_bool(option->usual != 0);
}

void options_describe(Text *text, const Manifest *manifest) {
    for (size_t i = 0; i < LENGTH(table); i++) {
        text_format(text, "schedule %s ", table[i].name);
        if (manifest->schedule[i])
            expression_write(text, manifest->schedule[i]);
        else
            value_write(text, usual_value(&table[i]));
        text_add(text, "\n");
    }
    profile_describe(text, &manifest->profile);
}

static Status evaluate(const ScheduleOption *option, const Expression *expression,
                       const Field *fields, Value *value) {
    if (option->type == VALUE_FLOAT)
        return expression_real(expression, fields, option->name, option->least, option->most,
                               &value->real);
    if (option->type == VALUE_INT)
        return expression_integer(expression, fields, option->name, (int64_t)option->least,
                                  (int64_t)option->most, &value->integer);
    bool truth;
    TRY(expression_truth(expression, fields, option->name, &truth));
    *value = value_bool(truth);
    return STATUS_OK;
}

Status options_evaluate(const Manifest *manifest, const Field *fields, ScheduleOptions *options) {
    *options = (ScheduleOptions){.costs.profile = &manifest->profile};
    for (size_t i = 0; i < LENGTH(table); i++) {
        const ScheduleOption *option = &table[i];
        void *member = (char *)options + option->offset;
        Value value = usual_value(option);
        if (manifest->schedule[i])
            TRY(with_unit(option, evaluate(option, manifest->schedule[i], fields, &value)));
        if (option->type == VALUE_FLOAT) *(double *)member = value.real;
        if (option->type == VALUE_INT) *(int64_t *)member = value.integer;
        if (option->type == VALUE_BOOL) *(bool *)member = value.integer;
    }
    return STATUS_OK;
}
