#include "tools/command/cli/output.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "tools/command/cli/printable.h"

static double progress_started; // 0 while no progress is on show
static char last_warning[FAILURE_MESSAGE_MAX];

void print_message(const char *text) {
    const double started = progress_started;
    progress_clear();
    fflush(stdout);
    fputs(text, stderr);
    progress_started = started;
}

int terminal_columns(FILE *stream) {
    const int descriptor = stream == stdout ? STDOUT_FILENO : STDERR_FILENO;
    struct winsize window = {0};
    if (!isatty(descriptor)) return 0;
    return ioctl(descriptor, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
}

static bool takes_controls(FILE *stream) {
    const char *terminal = getenv("TERM");
    return terminal_columns(stream) && !(terminal && strcmp(terminal, "dumb") == 0);
}

static bool takes_styles(FILE *stream) {
    const char *refused = getenv("NO_COLOR");
    return takes_controls(stream) && !(refused && refused[0]);
}

void print_styled(FILE *stream, Style style, const char *text) {
    static const char *const controls[] = {[STYLE_BOLD] = "\033[1m",
                                           [STYLE_GOOD] = "\033[32m",
                                           [STYLE_DOUBTFUL] = "\033[33m",
                                           [STYLE_BAD] = "\033[1;31m"};
    const bool styled = takes_styles(stream);
    if (styled) stream_write_raw(stream, bytes_of_string(controls[style]));
    fputs(text, stream);
    if (styled) stream_write_raw(stream, bytes_of_string("\033[m"));
}

void print_wrapped(FILE *stream, int indent, int width, const char *text) {
    for (int column = indent; *text;) {
        const int gap = (int)strspn(text, " \n"), word = (int)strcspn(text + gap, " \n");
        if (gap > 1 && text[0] == '\n') {
            fprintf(stream, "%.*s", gap, text);
            column = gap - (int)strspn(text, "\n");
        } else if (column > indent && word > width - column - gap) {
            fprintf(stream, "\n%*s", indent, "");
            column = indent;
        } else {
            column += fprintf(stream, "%*s", gap, "");
        }
        column += fprintf(stream, "%.*s", word, text + gap);
        text += gap + word;
    }
    fputs("\n", stream);
}

static void print_labelled(Style style, const char *label, const char *message) {
    const bool styled = takes_styles(stderr);
    print_message("");
    if (styled) print_styled(stderr, style, label);
    // In one write, for ranks that share a log.
    fprintf(stderr, "%s %s\n", styled ? "" : label, message);
}

void print_warning(const char *message) {
    if (strcmp(message, last_warning) != 0)
        print_labelled(STYLE_DOUBTFUL, "megaaot: warning:", message);
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

void print_error(const char *message) {
    progress_clear();
    print_labelled(STYLE_BAD, "megaaot: error:", message);
}

void progress_show(double share, const char *done, const char *doing) {
    if (!takes_controls(stderr)) return;
    const int columns = terminal_columns(stderr), bar = columns < 80 ? columns / 4 : 20;
    if (progress_started == 0) progress_started = clock_now();
    LOCAL_POOL(pool);
    Text line = {.pool = &pool}, drawn = {.pool = &pool};
    text_format(&line, "[%-*.*s] %s, %.0f s  %s", bar, (int)(bar * share),
                "====================", done, clock_now() - progress_started, doing);
    text_format(&drawn, "\r%s\033[K",
                printable_within(&pool, text_string(&line), (size_t)columns - 1));
    stream_write_raw(stderr, bytes_of_string(text_string(&drawn)));
}

void progress_clear(void) {
    if (progress_started != 0) stream_write_raw(stderr, bytes_of_string("\r\033[K"));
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
