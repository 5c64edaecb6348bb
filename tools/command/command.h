// What every subcommand is made of, and the helpers that they share.
#ifndef TOOLS_COMMAND_COMMAND_H
#define TOOLS_COMMAND_COMMAND_H

#include "loader/request.h"

typedef struct {
    const char *name;  // without its dashes
    const char *value; // its name in the help, or its choices as "a|b"; NULL for a switch
    const char *help;
    bool repeats;
    char letter;
} Option;

typedef struct {
    const char *option, *value;
} Given;

typedef struct {
    Pool *pool;
    Settings settings;
    bool json;
    const char **operands;
    size_t operand_count;
    Given *given;
    size_t given_count;
} Invocation;

typedef struct {
    const char *name;                         // one word, or two for those of a group: "cache list"
    const char *operands, *summary, *details; // one with no summary isn't listed
    const char *example;                      // a whole command line
    size_t least_operands, most_operands;
    const Option *options; // ends with one that has no name; may be NULL
    Status (*run)(Invocation *call);
} Command;

extern const Command build_command, fetch_command, inspect_command, run_command, keygen_command,
    record_command, replay_command, env_command, bench_command, compare_command, completion_command,
    trace_command, doctor_command;
extern const Command list_command, stats_command, verify_command, push_command, gc_command,
    pin_command, unpin_command;

// The first word of the commands that have two.
#define COMMAND_GROUP "cache"
#define COMMAND_GROUP_SUMMARY "List, check and tidy the caches"
// In the order of the overview. It ends with NULL.
extern const Command *const commands[];

// The command's own options, then those that all take. NULL past the last.
const Option *command_option(const Command *command, size_t index);

// Sets `wants_help`, and stops, at --help.
Status invocation_parse(const Command *command, char **arguments, Invocation *call,
                        bool *wants_help);

// The option's value ("" for a switch), or NULL. `index` counts the uses of one that repeats.
const char *option_at(const Invocation *call, const char *name, size_t index);
const char *option_value(const Invocation *call, const char *name);
// Leaves `value` as it is if the option wasn't given.
Status option_integer(const Invocation *call, const char *name, int64_t least, int64_t most,
                      int64_t *value);
Status option_seconds(const Invocation *call, const char *name, double *seconds);
// Says which option a failure is about. Returns `status`.
Status about_option(const char *name, Status status);

Status open_cache(Invocation *call, Cache **cache);

#endif
