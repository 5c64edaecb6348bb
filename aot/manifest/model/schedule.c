#include "aot/manifest/model/schedule.h"

#include <stddef.h>

#define OVERLAP(name) #name, offsetof(ScheduleOptions, overlap.name)
#define COSTS(name) #name, offsetof(ScheduleOptions, costs.name)

static const char fraction[] = "a fraction, such as 0.2 for 20%",
                  rate[] = "for one second, such as 300e9";

const ScheduleOption schedule_options[] = {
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
_Static_assert(LENGTH(schedule_options) == SCHEDULE_OPTION_COUNT, "a manifest holds each");

Status schedule_option_explain(const ScheduleOption *option, Status status) {
    if (status == STATUS_INVALID && option->unit)
        failure_append(" (%s is %s)", option->name, option->unit);
    return status;
}

static Value usual_value(const ScheduleOption *option) {
    if (option->type == VALUE_FLOAT) return value_float(option->usual);
    return option->type == VALUE_INT ? value_int((int64_t)option->usual)
                                     : value_bool(option->usual != 0);
}

void schedule_describe(Text *text, const Manifest *manifest) {
    for (size_t i = 0; i < SCHEDULE_OPTION_COUNT; i++) {
        text_format(text, "schedule %s ", schedule_options[i].name);
        if (manifest->schedule[i])
            expression_write(text, manifest->schedule[i]);
        else
            value_write(text, usual_value(&schedule_options[i]));
        text_add(text, "\n");
    }
    profile_describe(text, &manifest->profile);
}

// Sets the option's member to its default, and then to the expression's value if there is one.
static Status evaluate(const ScheduleOption *option, const Expression *expression,
                       const Field *fields, void *member) {
    if (option->type == VALUE_FLOAT) {
        *(double *)member = option->usual;
        return expression_real(expression, fields, option->name, option->least, option->most,
                               member);
    }
    if (option->type == VALUE_INT) {
        *(int64_t *)member = (int64_t)option->usual;
        return expression_integer(expression, fields, option->name, (int64_t)option->least,
                                  (int64_t)option->most, member);
    }
    *(bool *)member = option->usual != 0;
    return expression_truth(expression, fields, option->name, member);
}

Status schedule_evaluate(const Manifest *manifest, const Field *fields, ScheduleOptions *options) {
    *options = (ScheduleOptions){.costs.profile = &manifest->profile};
    for (size_t i = 0; i < SCHEDULE_OPTION_COUNT; i++) {
        const ScheduleOption *option = &schedule_options[i];
        void *member = (char *)options + option->offset;
        TRY(schedule_option_explain(option,
                                    evaluate(option, manifest->schedule[i], fields, member)));
    }
    return STATUS_OK;
}
