#include "tools/command/cli/help.h"

#include <string.h>

#include "tools/command/cli/output.h"

enum { PLAIN_WIDTH = 80, WIDEST = 100, SUMMARY_COLUMN = 16, OPTION_COLUMN = 22 };

static void print_text(FILE *to, int indent, const char *text) {
    const int columns = terminal_columns(to);
    const int width = columns ? columns : PLAIN_WIDTH;
    print_wrapped(to, indent, width < WIDEST ? width : WIDEST, text);
}

static void print_entry(FILE *to, const char *name, int column, const char *text) {
    const int room = column - 2 - (int)strlen(name);
    fputs("  ", to);
    print_styled(to, STYLE_BOLD, name);
    fprintf(to, "%s%*s", room < 2 ? "\n" : "", room < 2 ? column : room, "");
    print_text(to, column, text);
}

void help_overview(FILE *to, const Command *const *commands, bool only_group) {
    print_text(to, 0,
               only_group ? COMMAND_GROUP_SUMMARY "."
                          : "megaaot compiles GPU training steps ahead of time, and caches them.");
    fprintf(to, "\nusage: megaaot %sCOMMAND [ARGUMENTS] [OPTIONS]\n\n",
            only_group ? COMMAND_GROUP " " : "");
    for (const Command *const *command = commands; *command; command++)
        if ((*command)->summary && (!only_group || strchr((*command)->name, ' ')))
            print_entry(to, (*command)->name, SUMMARY_COLUMN, (*command)->summary);
    fputs("\n", to);
    print_text(to, 0,
               "`megaaot COMMAND --help` says more, and `megaaot --version` gives the version.\n\n"
               "Exit codes: 0 done, 1 a compile failed, 2 a wrong call or manifest, 3 a miss, "
               "4 corrupt or untrusted, 5 the environment.");
}

void help_command(const Command *command) {
    // Nothing after a -- is an option.
    const bool options_lead = strncmp(command->operands, "-- ", 3) == 0;
    char line[256];
    printf("usage: megaaot %s%s%s%s%s\n\n", command->name, options_lead ? " [OPTIONS]" : "",
           command->operands[0] ? " " : "", command->operands, options_lead ? "" : " [OPTIONS]");
    snprintf(line, sizeof line, "%s.", command->summary);
    print_text(stdout, 0, line);
    if (command->details) print_text(stdout, 0, command->details);
    printf("\n");
    const Option *option;
    for (size_t i = 0; (option = command_option(command, i)); i++) {
        snprintf(line, sizeof line, "%s--%s%s%s",
                 option->letter ? (char[]){'-', option->letter, ',', ' ', '\0'} : "", option->name,
                 option->value ? " " : "", option->value ? option->value : "");
        print_entry(stdout, line, OPTION_COLUMN, option->help);
    }
    if (command->example) printf("\nexample:\n  %s\n", command->example);
}
