// `megaaot env`: prints the settings, with their values.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/secret.h"
#include "tools/command/cli/command.h"
#include "tools/command/cli/printable.h"

// Only the Python package reads these.
static const char *const python_settings[][2] = {
    {"MEGAAOT_ON_MISS", "record"}, {"MEGAAOT_DISABLE", "0"}, {"MEGAAOT_LIBRARY", NULL}};

static void print_export(const char *name, const char *value, const char *source, void *user) {
    (void)user;
    if (strcmp(source, "set_by_megaaot") == 0) printf("export %s=%s\n", name, value);
}

// `user` is the JSON so far, or NULL for text.
static void show(const char *name, const char *value, const char *source, void *user) {
    Json *json = user;
    if (!json) {
        LOCAL_POOL(pool);
        printf("  %-33s%-16s%s\n", name, source, value ? printable(&pool, value) : "-");
        return;
    }
    json_begin_object(json, NULL);
    json_string(json, "name", name);
    json_string(json, "value", value);
    json_string(json, "source", source);
    json_end_object(json);
}

// The output's filter hides a secret key as keygen writes it. In the settings that are about keys,
// this also hides one in another form.
static Status shown_value(Pool *pool, const Settings *settings, Setting setting,
                          const char **value) {
    *value = settings_get(settings, setting);
    if (setting != SETTING_SIGNING_KEY && setting != SETTING_TRUSTED_KEYS) return STATUS_OK;
    const char **items;
    size_t count;
    TRY(settings_list(pool, settings, setting, &items, &count));
    for (size_t i = 0; i < count; i++)
        if (secret_is_likely(items[i])) *value = SECRET_HIDDEN;
    return STATUS_OK;
}

static Status show_settings(const Invocation *call, Json *json) {
    for (Setting setting = 0; setting < SETTING_COUNT; setting++) {
        const char *value;
        TRY(shown_value(call->pool, &call->settings, setting, &value));
        show(setting_variable(setting), value, settings_source(&call->settings, setting), json);
    }
    for (size_t i = 0; i < LENGTH(python_settings); i++) {
        const char *name = python_settings[i][0], *value = getenv(name);
        const bool is_set = value && value[0];
        show(name, is_set ? value : python_settings[i][1], is_set ? "environment" : "default",
             json);
    }
    return STATUS_OK;
}

static Status run(Invocation *call) {
    if (option_value(call, "export"))
        return call->json ? FAILURE(STATUS_INVALID, "--export prints for a shell; leave --json out")
                          : (Status)megaaot_apply_env_defaults(print_export, NULL);
    if (!call->json) {
        puts("Settings");
        TRY(show_settings(call, NULL));
        puts("\nDefaults for graphs, as `eval \"$(megaaot env --export)\"` would leave them");
        return (Status)megaaot_apply_env_defaults(show, NULL);
    }
    Json json = result_begin(call);
    json_begin_array(&json, "settings");
    TRY(show_settings(call, &json));
    json_end_array(&json);
    json_begin_array(&json, "defaults");
    TRY((Status)megaaot_apply_env_defaults(show, &json));
    json_end_array(&json);
    return result_print(call, &json);
}

const Command env_command = {
    .name = "env",
    .operands = "",
    .summary = "Show every setting and where it comes from, and the defaults that suit graphs",
    .details = "It changes nothing. A variable that you have set always wins over a default, and\n"
               "MEGAAOT_NO_ENV_DEFAULTS=1 turns them all off.",
    .example = "eval \"$(megaaot env --export)\"",
    .options = (const Option[]){{"export", .help = "print the defaults as shell commands"}, {0}},
    .run = run,
};
