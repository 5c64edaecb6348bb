// Finds the subcommand that the arguments name, and runs it. Its Status is the exit code.
#include <stdio.h>
#include <string.h>

#include "base/suggest.h"
#include "tools/command/cli/help.h"
#include "tools/command/cli/output.h"
#include "tools/command/cli/printable.h"

extern const Command build_command, record_command, replay_command, fetch_command, inspect_command,
    run_command, bench_command, compare_command, trace_command, doctor_command, env_command,
    list_command, stats_command, verify_command, push_command, gc_command, pin_command,
    unpin_command, keygen_command, completion_command;

// In the order of the overview.
static const Command *const commands[] = {
    &build_command, &record_command, &replay_command,  &fetch_command,  &inspect_command,
    &run_command,   &bench_command,  &compare_command, &trace_command,  &doctor_command,
    &env_command,   &list_command,   &stats_command,   &verify_command, &push_command,
    &gc_command,    &pin_command,    &unpin_command,   &keygen_command, &completion_command,
    NULL,
};

static bool is_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static Status run_command_with(Pool *pool, const Command *command, char **arguments,
                               bool wants_help) {
    Invocation call = {.pool = pool, .commands = commands};
    TRY(invocation_parse(command, arguments, &call, &wants_help));
    if (!wants_help || !command->summary) return command->run(&call);
    help_command(command);
    return STATUS_OK;
}

static Status dispatch(Pool *pool, char **words) {
    const bool wants_help = words[0] && is_help(words[0]);
    words += wants_help;
    const bool is_group = words[0] && strcmp(words[0], COMMAND_GROUP) == 0;
    const char *word = words[is_group];
    if (!word && !wants_help) {
        help_overview(stderr, commands, is_group);
        return FAILURE(STATUS_INVALID, "name a command");
    }
    if (!word || is_help(word)) {
        help_overview(stdout, commands, is_group);
        return STATUS_OK;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("megaaot %s\n", megaaot_version());
        return STATUS_OK;
    }
    Suggestion suggestion = {.wanted =
                                 is_group ? pool_format(pool, COMMAND_GROUP " %s", word) : word};
    NEED(suggestion.wanted);
    for (size_t i = 0; commands[i]; i++) {
        if (strcmp(commands[i]->name, suggestion.wanted) == 0)
            return run_command_with(pool, commands[i], words + 1 + is_group, wants_help);
        if (commands[i]->summary) suggestion_offer(&suggestion, commands[i]->name);
    }
    failure_set(0, "there is no command '%s'", suggestion.wanted);
    if (word[0] == '-')
        failure_append("; options go after the command");
    else
        suggestion_explain(&suggestion);
    return STATUS_INVALID;
}

int main(int count, char **arguments) {
    LOCAL_POOL(pool);
    Status status = streams_install_filter();
    if (!status) status = dispatch(&pool, arguments + (count > 0));
    if (!status) status = streams_finish();
    if (status) print_error(failure_message());
    return (int)status;
}
