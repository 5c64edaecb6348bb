#include "tools/command/doctor/finding.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void finding_say(Finding *finding, const char *format, ...) {
    const size_t used = strlen(finding->detail);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->detail + used, sizeof finding->detail - used, format, arguments);
    va_end(arguments);
}

double check_timeout(const Settings *settings) {
    double timeout = 0;
    if (settings_seconds(settings, SETTING_TIMEOUT, &timeout))
        settings_seconds(&(Settings){.given[SETTING_TIMEOUT] = ""}, SETTING_TIMEOUT, &timeout);
    return timeout;
}

Status finding_judge(Finding *finding, Verdict verdict, const char *mend) {
    if (verdict > finding->verdict) {
        finding->verdict = verdict;
        snprintf(finding->mend, sizeof finding->mend, "%s", mend);
    }
    return STATUS_OK;
}
