// Every setting, by one name. `some_name` comes from the caller (a flag or a request's option),
// else from MEGAAOT_SOME_NAME in the environment, else from its default.
#pragma once

#include <stdbool.h>

#include "base/pool.h"

typedef enum {
    SETTING_CACHE,
    SETTING_CACHE_SIZE,
    SETTING_SHARED,
    SETTING_TRUSTED_KEYS,
    SETTING_TIMEOUT,
    SETTING_RANK_TIMEOUT,
    SETTING_GRAPHS,
    SETTING_SHARE_MODULES,
    SETTING_EVENTS,
    SETTING_EVENT_FILES,
    SETTING_TOOLKIT,
    SETTING_PYTHON,
    SETTING_COMMAND,
    SETTING_PRUNE,
    SETTING_TAKE_TURNS,
    SETTING_NO_ENV_DEFAULTS,
    SETTING_KEY_LOG,
    SETTING_SIGNING_KEY,
    SETTING_COUNT,
} Setting;

// What the caller gave. A zeroed one gives nothing.
typedef struct {
    const char *given[SETTING_COUNT];
} Settings;

// `value` must outlive the settings. An empty one selects the default over the environment.
Status settings_set(Settings *settings, const char *name, const char *value);
// NULL for a setting that has no value.
const char *settings_get(const Settings *settings, Setting setting);
// "option", "environment" or "default".
const char *settings_source(const Settings *settings, Setting setting);
const char *setting_variable(Setting setting);

// A bad value is an error that names the setting.
Status settings_seconds(const Settings *settings, Setting setting, double *seconds);
Status settings_bytes(const Settings *settings, Setting setting, uint64_t *bytes);
// The value's place among `names`, which end with NULL.
Status settings_choice(const Settings *settings, Setting setting, const char *const *names,
                       int *index);
// For one that is 0 or 1.
Status settings_switch(const Settings *settings, Setting setting, bool *is_on);
// Splits a value at colons, leaving out empty items.
Status settings_list(Pool *pool, const Settings *settings, Setting setting, const char ***items,
                     size_t *count);

Status parse_choice(const char *text, const char *const *names, int *index);
// A number with an optional unit: 30, 500ms, 10m, 12h, 7d, 2w.
Status parse_duration(const char *text, double *seconds);
// K, M, G and T, with or without iB, count in 1024s; KB, MB, GB and TB in 1000s.
Status parse_size(const char *text, uint64_t *bytes);
