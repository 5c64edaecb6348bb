// Results go to stdout. Messages and progress go to stderr, and progress only to a terminal.
#ifndef TOOLS_COMMAND_OUTPUT_H
#define TOOLS_COMMAND_OUTPUT_H

#include "base/json.h"

Status print_json(const Json *json);
void print_message(const char *text);
// The same warning isn't printed twice in a row.
void print_warning(const char *message);
void print_error(const char *message);

// One line that is drawn over itself, and that goes away before anything else is printed.
void progress_show(size_t done, size_t total, const char *doing);
void progress_clear(void);

typedef struct {
    char text[32];
} Shown;

Shown show_size(uint64_t bytes);
Shown show_time(double since_1970);
const char *plural(size_t count);

#endif
