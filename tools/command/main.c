#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/suggest.h"
#include "tools/command/command.h"
#include "tools/command/output.h"

const Command *const commands[] = {
    &build_command, &record_command,  &replay_command,
    &fetch_command, &inspect_command, &run_command,
    &list_command,  &stats_command,   &verify_command,
    &push_command,  &gc_command,      &pin_command,
    &unpin_command, &keygen_command,  &env_command,
    &bench_command, &compare_command, &completion_command,
    NULL,
};

static void overview(FILE *to) {
    fputs("megaaot compiles GPU training steps ahead of time, and caches them.\n\n"
          "usage: megaaot COMMAND [ARGUMENTS] [OPTIONS]\n\n",
          to);
    for (size_t i = 0; commands[i]; i++)
        if (commands[i]->summary)
            fprintf(to, "  %-15s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`megaaot COMMAND --help` says more, and `megaaot --version` gives the version.\n"
          "Exit codes: 0 done, 1 a compile failed, 2 a wrong call or manifest, 3 a miss,\n"
          "4 corrupt or untrusted, 5 the environment.\n",
          to);
}

static bool is_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static Status run_command_with(Pool *pool, const Command *command, char **arguments) {
    Invocation call = {.pool = pool};
    bool wants_help = false;
    TRY(invocation_parse(command, arguments, &call, &wants_help));
    if (!wants_help || !command->summary) return command->run(&call);
    command_help(command);
    return STATUS_OK;
}

static Status dispatch(Pool *pool, char **words) {
    if (!words[0]) {
        overview(stderr);
        return FAILURE(STATUS_INVALID, "name a command");
    }
    const bool is_group = strcmp(words[0], COMMAND_GROUP) == 0 && words[1];
    if (is_help(words[is_group])) {
        overview(stdout);
        return STATUS_OK;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("megaaot %s\n", megaaot_version());
        return STATUS_OK;
    }
    Suggestion suggestion = {.wanted = is_group ? pool_format(pool, "%s %s", words[0], words[1])
                                                : words[0]};
    NEED(suggestion.wanted);
    for (size_t i = 0; commands[i]; i++) {
        if (strcmp(commands[i]->name, suggestion.wanted) == 0)
            return run_command_with(pool, commands[i], words + 1 + is_group);
        if (commands[i]->summary) suggestion_offer(&suggestion, commands[i]->name);
    }
    failure_set(0, "there is no command '%s'", suggestion.wanted);
    if (words[is_group][0] == '-')
        failure_append("; options go after the command");
    else
        suggestion_explain(&suggestion);
    return STATUS_INVALID;
}

int main(int count, char **arguments) {
    Pool pool = {0};
    Status status = dispatch(&pool, arguments + (count > 0));
    if ((fflush(stdout) != 0 || ferror(stdout)) && !status)
        status = SYSTEM_FAILURE(errno ? errno : EIO, "cannot write the result");
    if (status) print_error(failure_message());
    pool_free(&pool);
    return (int)status;
}
