#include "tools/command/output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"

static double progress_started; // 0 while no progress is on show
static char last_warning[FAILURE_MESSAGE_MAX];

Status print_json(const Json *json) {
    Bytes bytes;
    TRY(text_to_bytes(&json->text, &bytes));
    progress_clear();
    fwrite(bytes.data, 1, bytes.size, stdout);
    return STATUS_OK;
}

void print_message(const char *text) {
    const double started = progress_started;
    progress_clear();
    fflush(stdout);
    fputs(text, stderr);
    progress_started = started;
}

static void print_labelled(const char *label, const char *message) {
    print_message("");
    fprintf(stderr, "megaaot: %s: %s\n", label, message);
}

void print_warning(const char *message) {
    if (strcmp(message, last_warning) != 0) print_labelled("warning", message);
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

void print_error(const char *message) {
    progress_clear();
    print_labelled("error", message);
}

void progress_show(size_t done, size_t total, const char *doing) {
    enum { BAR = 20 };
    const char *terminal = getenv("TERM");
    if (!isatty(STDERR_FILENO) || (terminal && strcmp(terminal, "dumb") == 0)) return;
    if (progress_started == 0) progress_started = clock_now();
    struct winsize window = {0};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_col == 0) window.ws_col = 80;
    char line[256];
    snprintf(line, sizeof line, "[%-*.*s] compiled %zu of %zu, %.0f s  %s", BAR,
             (int)(BAR * done / total), "====================", done, total,
             clock_now() - progress_started, doing);
    fprintf(stderr, "\r%.*s\033[K", window.ws_col - 1, line);
}

void progress_clear(void) {
    if (progress_started != 0) fputs("\r\033[K", stderr);
    progress_started = 0;
}

Shown show_size(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < LENGTH(units); unit++) size /= 1024;
    Shown shown;
    snprintf(shown.text, sizeof shown.text, "%.*f %s", unit > 0, size, units[unit]);
    return shown;
}

Shown show_time(double since_1970) {
    const time_t seconds = (time_t)since_1970;
    struct tm parts;
    Shown shown = {"?"};
    if (gmtime_r(&seconds, &parts))
        strftime(shown.text, sizeof shown.text, "%Y-%m-%d %H:%M UTC", &parts);
    return shown;
}

const char *plural(size_t count) { return count == 1 ? "" : "s"; }
