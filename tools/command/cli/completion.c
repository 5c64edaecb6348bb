// megaaot completion. The scripts are made from the commands' tables, and never run megaaot. What
// is offered for a value follows from its name in the help: DIR, FILE, or words like "a|b".
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "tools/command/cli/command.h"

typedef enum { BASH, ZSH, FISH, SHELL_COUNT } Shell;
typedef enum { OFFER_NOTHING, OFFER_WORDS, OFFER_FILES, OFFER_DIRECTORIES, OFFER_COMMAND } Offer;

static Offer offer_for_value(const char *value) {
    if (islower((unsigned char)value[0])) return OFFER_WORDS;
    if (strcmp(value, "DIR") == 0) return OFFER_DIRECTORIES;
    return strstr(value, "FILE") || strcmp(value, "KEY") == 0 ? OFFER_FILES : OFFER_NOTHING;
}

static Offer offer_for_operands(const Command *command) {
    if (!command->operands[0]) return OFFER_NOTHING;
    if (strstr(command->operands, "COMMAND")) return OFFER_COMMAND;
    return islower((unsigned char)command->operands[0]) ? OFFER_WORDS : OFFER_FILES;
}

// `choices` is "a|b", and counts only for OFFER_WORDS.
static void print_offer(Shell shell, Offer offer, const char *choices) {
    static const char *const spellings[][SHELL_COUNT] = {
        [OFFER_NOTHING] = {"offer=nothing", " ", " -f"},
        [OFFER_WORDS] = {"words='", "(", " -fa '"},
        [OFFER_FILES] = {"offer=files", "_files", " -F"},
        [OFFER_DIRECTORIES] = {"offer=directories", "_files -/",
                               " -fa '(__fish_complete_directories)'"},
        [OFFER_COMMAND] = {"offer=command", "_normal", " -Fa '(__fish_complete_command)'"},
    };
    fputs(spellings[offer][shell], stdout);
    if (offer != OFFER_WORDS) return;
    for (; *choices; choices++) putchar(*choices == '|' ? ' ' : *choices);
    putchar(shell == ZSH ? ')' : '\'');
}

// For a place between single quotes. Each of the `special` characters gets a backslash.
static void print_escaped(const char *text, const char *special) {
    for (; *text; text++) {
        if (strchr(special, *text)) putchar('\\');
        if (*text == '\'' && !strchr(special, '\'')) fputs("'\\'", stdout);
        putchar(*text);
    }
}

// The word that names a command inside the group, or outside it. NULL if it isn't there.
static const char *word_of(const Command *command, bool in_group) {
    const char *space = strchr(command->name, ' ');
    if (!command->summary || in_group != (space != NULL)) return NULL;
    return space ? space + 1 : command->name;
}

static void bash_command(const Command *command) {
    const Option *option;
    printf("    '%s')\n        case $previous in\n", command->name);
    for (size_t i = 0; (option = command_option(command, i)); i++) {
        if (!option->value) continue;
        printf("        --%s", option->name);
        if (option->letter) printf(" | -%c", option->letter);
        printf(") ");
        print_offer(BASH, offer_for_value(option->value), option->value);
        printf(" ;;\n");
    }
    printf("        *) ");
    print_offer(BASH, offer_for_operands(command), command->operands);
    printf(" options='");
    for (size_t i = 0; (option = command_option(command, i)); i++)
        printf("%s--%s", i ? " " : "", option->name);
    printf("' ;;\n        esac ;;\n");
}

static void bash_names(const Command *const *commands, bool in_group) {
    printf("    '%s') words='%s", in_group ? COMMAND_GROUP " " : "", in_group ? "" : COMMAND_GROUP);
    for (const Command *const *command = commands; *command; command++)
        if (word_of(*command, in_group)) printf(" %s", word_of(*command, in_group));
    printf("' options='--help%s' ;;\n", in_group ? "" : " --version");
}

static void bash_script(const Command *const *commands) {
    puts("# Completion for megaaot in bash, from `megaaot completion bash`.\n"
         "_megaaot() {\n"
         "    local at=$COMP_CWORD current=$2 previous name='' offer='' options='' words='' word\n"
         "    ((at > 1)) && name=${COMP_WORDS[1]}\n"
         "    [[ $name == " COMMAND_GROUP " ]] && name+=' ' && ((at > 2)) &&\n"
         "        name+=${COMP_WORDS[2]}\n"
         "    # Bash splits --option=VALUE and --option NAME=VALUE at the sign.\n"
         "    [[ ${COMP_WORDS[at]} == = ]] && ((at++))\n"
         "    previous=${COMP_WORDS[at - 1]}\n"
         "    [[ $previous == = ]] && previous=${COMP_WORDS[at - 2]} && [[ $previous != -* ]] &&\n"
         "        previous=${COMP_WORDS[at - 3]}\n"
         "    case $name in");
    bash_names(commands, false);
    bash_names(commands, true);
    for (const Command *const *command = commands; *command; command++)
        if ((*command)->summary) bash_command(*command);
    puts(
        "    esac\n"
        "    for word in \"${COMP_WORDS[@]:0:COMP_CWORD}\"; do\n"
        "        [[ $word == -- ]] && options='' && [[ $offer == command && $previous != -- ]] &&\n"
        "            offer=files\n"
        "    done\n"
        "    if [[ $options && ($current == -* || $offer == nothing) ]]; then\n"
        "        offer='' words=$options\n"
        "    fi\n"
        "    COMPREPLY=()\n"
        "    case $offer in\n"
        "    files) compopt -o default ;;\n"
        "    directories) compopt -o dirnames ;;\n"
        "    command) compopt -o filenames && mapfile -t COMPREPLY < <(compgen -c -- "
        "\"$current\") ;;\n"
        "    *) mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$current\") ;;\n"
        "    esac\n"
        "}\n"
        "complete -F _megaaot megaaot");
}

static void zsh_option(const Option *option, bool by_letter) {
    printf(" \\\n            '%s", option->repeats ? "*" : "");
    if (by_letter)
        printf("-%c%s[", option->letter, option->value ? "+" : "");
    else
        printf("--%s%s[", option->name, option->value ? "=" : "");
    print_escaped(option->help, "[]:\\");
    printf("]");
    if (option->value) {
        printf(":");
        print_escaped(option->value, ":\\");
        printf(":");
        print_offer(ZSH, offer_for_value(option->value), option->value);
    }
    printf("'");
}

static void zsh_command(const Command *command) {
    const Offer offer = offer_for_operands(command);
    const Option *option;
    printf("    '%s')\n        _arguments -S", command->name);
    for (size_t i = 0; (option = command_option(command, i)); i++) {
        zsh_option(option, false);
        if (option->letter) zsh_option(option, true);
    }
    if (offer != OFFER_NOTHING) {
        const char *how_many = command_most_operands(command) > 1 ? "*" : "";
        printf(" \\\n            '%s:", offer == OFFER_COMMAND ? "*::" : how_many);
        print_escaped(command->operands, ":\\");
        printf(":");
        print_offer(ZSH, offer, command->operands);
        printf("'");
    }
    printf(" ;;\n");
}

static void zsh_names(const Command *const *commands, bool in_group) {
    printf("    '%s')\n        names=(\n", in_group ? COMMAND_GROUP " " : "");
    if (!in_group) puts("            '" COMMAND_GROUP ":" COMMAND_GROUP_SUMMARY "'");
    for (const Command *const *command = commands; *command; command++) {
        if (!word_of(*command, in_group)) continue;
        printf("            '%s:", word_of(*command, in_group));
        print_escaped((*command)->summary, "\\");
        printf("'\n");
    }
    puts("        )\n        _describe command names ;;");
}

static void zsh_script(const Command *const *commands) {
    puts("#compdef megaaot\n"
         "# Completion for megaaot in zsh, from `megaaot completion zsh`.\n"
         "_megaaot() {\n"
         "    local name='' names\n"
         "    if ((CURRENT > 2)); then name=$words[2]; shift words; ((CURRENT--)); fi\n"
         "    if [[ $name == " COMMAND_GROUP " ]]; then\n"
         "        name+=' '\n"
         "        if ((CURRENT > 2)); then name+=$words[2]; shift words; ((CURRENT--)); fi\n"
         "    fi\n"
         "    case $name in");
    zsh_names(commands, false);
    zsh_names(commands, true);
    for (const Command *const *command = commands; *command; command++)
        if ((*command)->summary) zsh_command(*command);
    puts("    esac\n"
         "}\n"
         "# This file is either loaded from fpath, as the function's body, or sourced.\n"
         "if [[ $funcstack[1] == _megaaot ]]; then _megaaot \"$@\"; else compdef _megaaot megaaot; "
         "fi");
}

static void fish_begin(const char *name) {
    printf("complete -c megaaot -n '__megaaot_is \"%s\"'", name);
}

static void fish_end(const char *description) {
    printf(" -d '");
    print_escaped(description, "'\\");
    printf("'\n");
}

static void fish_command(const Command *command) {
    const char *member = word_of(command, true);
    const Option *option;
    fish_begin(member ? COMMAND_GROUP : "");
    printf(" -a %s", member ? member : command->name);
    fish_end(command->summary);
    fish_begin(command->name);
    print_offer(FISH, offer_for_operands(command), command->operands);
    printf("\n");
    for (size_t i = 0; (option = command_option(command, i)); i++) {
        fish_begin(command->name);
        printf(" -l %s%s", option->name, option->value ? " -r" : "");
        if (option->letter) printf(" -s %c", option->letter);
        if (option->value) print_offer(FISH, offer_for_value(option->value), option->value);
        fish_end(option->help);
    }
}

static void fish_script(const Command *const *commands) {
    puts("# Completion for megaaot in fish, from `megaaot completion fish`.\n"
         "function __megaaot_is\n"
         "    set -l words (commandline -opc)\n"
         "    set -l name $words[2]\n"
         "    test \"$name\" = " COMMAND_GROUP "; and set name $words[2..3]\n"
         "    test \"$name\" = $argv[1]\n"
         "end\n"
         "complete -c megaaot -f");
    fish_begin("");
    printf(" -a " COMMAND_GROUP);
    fish_end(COMMAND_GROUP_SUMMARY);
    for (const Command *const *command = commands; *command; command++)
        if ((*command)->summary) fish_command(*command);
}

static Status run(Invocation *call) {
    static const struct {
        const char *name;
        void (*print)(const Command *const *commands);
    } shells[] = {{"bash", bash_script}, {"zsh", zsh_script}, {"fish", fish_script}};
    if (call->json)
        return FAILURE(STATUS_INVALID, "`megaaot completion` prints for a shell; leave --json out");
    for (size_t i = 0; i < LENGTH(shells); i++) {
        if (strcmp(shells[i].name, call->operands[0]) != 0) continue;
        shells[i].print(call->commands);
        return STATUS_OK;
    }
    return FAILURE(STATUS_INVALID, "there is completion for bash, zsh and fish, and not for '%s'",
                   call->operands[0]);
}

const Command completion_command = {
    .name = "completion",
    .operands = "bash|zsh|fish",
    .summary = "Print a script that completes commands and options in a shell",
    .details = "Source it from the shell's start-up file, in zsh after compinit.",
    .example = "source <(megaaot completion bash)",
    .run = run,
};
