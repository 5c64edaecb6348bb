// Sets the environment variables that suit training with graphs, unless the user has.
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "megaaot.h"

static const struct {
    const char *name, *value;
} defaults[] = {
    {"CUDA_MODULE_LOADING", "LAZY"},
    {"TORCHINDUCTOR_CUDAGRAPHS", "1"},
    {"TORCHINDUCTOR_TRITON_CUDAGRAPHS", "1"},
    {"TORCH_COMPILE_CUDAGRAPH_TREES", "1"},
};

// So that a second call doesn't take them for the user's.
static bool was_set_here[LENGTH(defaults)];

static Status apply(megaaot_env_callback *report, void *user) {
    bool is_off;
    TRY(settings_switch(&(Settings){0}, SETTING_NO_ENV_DEFAULTS, &is_off));
    for (size_t i = 0; i < LENGTH(defaults); i++) {
        const char *name = defaults[i].name;
        if (!is_off && !getenv(name)) {
            if (setenv(name, defaults[i].value, 0))
                return SYSTEM_FAILURE(errno, "cannot set %s", name);
            was_set_here[i] = true;
        }
        const char *value = getenv(name);
        was_set_here[i] &= value && strcmp(value, defaults[i].value) == 0;
        const char *source = was_set_here[i] ? "set_by_megaaot" : value ? "user_provided" : "off";
        if (report) report(name, value, source, user);
    }
    return STATUS_OK;
}

megaaot_status megaaot_apply_env_defaults(megaaot_env_callback *report, void *user) {
    return (megaaot_status)apply(report, user);
}
