// What --help prints.
#ifndef TOOLS_COMMAND_HELP_H
#define TOOLS_COMMAND_HELP_H

#include <stdio.h>

#include "tools/command/command.h"

// Lists every command, or only those of the group.
void help_overview(FILE *to, bool only_group);
void help_command(const Command *command);

#endif
