#include "base/settings.h"

#include <stdlib.h>
#include <string.h>

#include "base/suggest.h"
#include "base/value.h"

static const struct {
    const char *name, *variable, *fallback;
} table[SETTING_COUNT] = {
    [SETTING_CACHE] = {"cache", "MEGAAOT_CACHE", NULL},
    [SETTING_CACHE_SIZE] = {"cache_size", "MEGAAOT_CACHE_SIZE", "2G"},
    [SETTING_SHARED] = {"shared", "MEGAAOT_SHARED", NULL},
    [SETTING_TRUSTED_KEYS] = {"trusted_keys", "MEGAAOT_TRUSTED_KEYS", NULL},
    [SETTING_TIMEOUT] = {"timeout", "MEGAAOT_TIMEOUT", "30s"},
    [SETTING_RANK_TIMEOUT] = {"rank_timeout", "MEGAAOT_RANK_TIMEOUT", "10m"},
    [SETTING_GRAPHS] = {"graphs", "MEGAAOT_GRAPHS", "whole"},
    [SETTING_SHARE_MODULES] = {"share_modules", "MEGAAOT_SHARE_MODULES", "0"},
    [SETTING_EVENTS] = {"events", "MEGAAOT_EVENTS", NULL},
    [SETTING_EVENT_FILES] = {"event_files", "MEGAAOT_EVENT_FILES", NULL},
    [SETTING_TOOLKIT] = {"toolkit", "MEGAAOT_TOOLKIT", NULL},
    [SETTING_PYTHON] = {"python", "MEGAAOT_PYTHON", "python3"},
    [SETTING_COMMAND] = {"command", "MEGAAOT_COMMAND", NULL},
    [SETTING_PRUNE] = {"prune", "MEGAAOT_PRUNE", "1"},
    [SETTING_TAKE_TURNS] = {"take_turns", "MEGAAOT_TAKE_TURNS", "1"},
    [SETTING_NO_ENV_DEFAULTS] = {"no_env_defaults", "MEGAAOT_NO_ENV_DEFAULTS", "0"},
    [SETTING_KEY_LOG] = {"key_log", "MEGAAOT_KEY_LOG", NULL},
    [SETTING_SIGNING_KEY] = {"signing_key", "MEGAAOT_SIGNING_KEY", NULL},
};

Status settings_set(Settings *settings, const char *name, const char *value) {
    Suggestion suggestion = {.wanted = name};
    for (int i = 0; i < SETTING_COUNT; i++) {
        if (strcmp(table[i].name, name) == 0) {
            settings->given[i] = value;
            return STATUS_OK;
        }
        suggestion_offer(&suggestion, table[i].name);
    }
    return SUGGESTING(&suggestion, FAILURE(STATUS_INVALID, "there is no option '%s'", name));
}

const char *settings_get(const Settings *settings, Setting setting) {
    const char *value = settings->given[setting];
    if (!value) value = getenv(table[setting].variable);
    return value && value[0] ? value : table[setting].fallback;
}

const char *settings_source(const Settings *settings, Setting setting) {
    if (settings_get(settings, setting) == table[setting].fallback) return "default";
    return settings->given[setting] ? "option" : "environment";
}

const char *setting_variable(Setting setting) { return table[setting].variable; }

static Status name_setting(const Settings *settings, Setting setting, Status status) {
    if (status)
        failure_prefix("%s: ",
                       settings->given[setting] ? table[setting].name : table[setting].variable);
    return status;
}

Status settings_seconds(const Settings *settings, Setting setting, double *seconds) {
    Status status = parse_duration(settings_get(settings, setting), seconds);
    if (!status && *seconds == 0) status = FAILURE(STATUS_INVALID, "it must be more than zero");
    return name_setting(settings, setting, status);
}

Status settings_bytes(const Settings *settings, Setting setting, uint64_t *bytes) {
    return name_setting(settings, setting, parse_size(settings_get(settings, setting), bytes));
}

Status settings_choice(const Settings *settings, Setting setting, const char *const *names,
                       int *index) {
    return name_setting(settings, setting,
                        parse_choice(settings_get(settings, setting), names, index));
}

Status settings_switch(const Settings *settings, Setting setting, bool *is_on) {
    int choice;
    TRY(settings_choice(settings, setting, (const char *[]){"0", "1", NULL}, &choice));
    *is_on = choice == 1;
    return STATUS_OK;
}

Status settings_list(Pool *pool, const Settings *settings, Setting setting, const char ***items,
                     size_t *count) {
    *items = NULL;
    *count = 0;
    const char *value = settings_get(settings, setting);
    if (!value) return STATUS_OK;
    char *rest = pool_string(pool, value);
    NEED(rest);
    while (rest) {
        const char *item = strsep(&rest, ":");
        if (item[0]) APPEND(pool, *items, *count, item);
    }
    return STATUS_OK;
}

Status parse_choice(const char *text, const char *const *names, int *index) {
    for (*index = 0; names[*index]; ++*index)
        if (strcmp(names[*index], text) == 0) return STATUS_OK;
    failure_set(0, "it is '%s', and must be", text);
    for (int i = 0; names[i]; i++)
        failure_append("%s %s", i == 0 ? "" : names[i + 1] ? "," : " or", names[i]);
    return STATUS_INVALID;
}

// Splits "1.5 GiB" into its number and its unit. Returns NULL if there is no number.
static const char *split_unit(const char *text, double *number) {
    char digits[32] = "";
    const size_t length = strspn(text, "0123456789._");
    if (length >= sizeof digits) return NULL;
    memcpy(digits, text, length);
    Value value;
    if (!value_looks_numeric(digits) || value_parse(digits, &value)) return NULL;
    *number = value_real(value);
    return text + length + strspn(text + length, " ");
}

Status parse_duration(const char *text, double *seconds) {
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"", 1},     {"ms", 1e-3}, {"s", 1},     {"m", 60},
                 {"h", 3600}, {"d", 86400}, {"w", 604800}};
    const double century = 100 * 365.25 * 86400;
    const char *unit = split_unit(text, seconds);
    for (size_t i = 0; unit && i < LENGTH(units); i++) {
        if (strcmp(unit, units[i].name) != 0) continue;
        *seconds *= units[i].seconds;
        if (*seconds <= century) return STATUS_OK;
    }
    return FAILURE(STATUS_INVALID,
                   "'%s' is not a duration; write one like 500ms, 30s, 10m, 12h or 7d", text);
}

Status parse_size(const char *text, uint64_t *bytes) {
    static const char prefixes[] = "kmgt";
    double size = 0;
    const char *unit = split_unit(text, &size);
    const char *prefix = unit && unit[0] ? strchr(prefixes, unit[0] | 0x20) : NULL;
    if (prefix) {
        const bool decimal = strcasecmp(++unit, "b") == 0;
        for (const char *at = prefixes; at <= prefix; at++) size *= decimal ? 1000 : 1024;
        unit += (unit[0] | 0x20) == 'i';
    }
    if (!unit || (unit[0] && strcasecmp(unit, "b") != 0) || size > 1e18)
        return FAILURE(STATUS_INVALID, "'%s' is not a size; write one like 500M or 20G", text);
    *bytes = (uint64_t)size;
    return STATUS_OK;
}
