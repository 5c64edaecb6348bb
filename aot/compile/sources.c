#include "aot/compile/sources.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aot/compile/compilers.h"
#include "aot/compile/host_headers.h"
#include "base/file.h"

enum { SOURCE_BYTES_MAX = 64 << 20 };

// How many macros are replaced in one header's name. Thrust's names take two.
enum { REPLACEMENTS_MAX = 4 };
// Every definition is tried at every place, so the names multiply.
enum { NAMES_TRIED_MAX = 1 << 16 };

typedef struct SourceFile {
    const char *text;
    Mention *mentions;
    size_t mention_count;
} SourceFile;

// A file as one set of sources includes it. Sets share the SourceFile, and name it differently.
typedef struct {
    const SourceFile *file;
    const char *directory, *name;
    bool in_toolkit;
    const char **targets; // for each mention: the name that it leads to, or NULL
} Included;

typedef struct {
    const Mention *mention;
    size_t older; // one more than the index of the same macro's previous definition, or 0
} Definition;

typedef struct {
    SourceReader *reader;
    Pool *pool;
    SourceRequest request;
    Included *included;
    size_t count;
    DigestMap by_path, by_name;
    // Headers that only a macro names: the name as the compiler will see it, and the file's own.
    const char **alias_names, **alias_targets;
    size_t alias_count;
    // The definitions of macros in the first `indexed` files: by name, the newest of each chain.
    DigestMap by_macro;
    Definition *definitions;
    size_t definition_count, indexed, names_tried;
} Closure;

static Digest digest_text(const char *text) { return digest_of(bytes_of_string(text)); }

static Status read_file(SourceReader *reader, const char *path, Digest real_path,
                        const SourceFile **out) {
    const size_t *known = digest_map_find(&reader->by_path, real_path);
    if (known) {
        *out = reader->files[*known];
        return STATUS_OK;
    }
    SourceFile *file;
    NEW(reader->pool, file, 1);
    TRY(file_read_text(reader->pool, path, SOURCE_BYTES_MAX, &file->text));
    TRY(scan_source(reader->pool, file->text, &file->mentions, &file->mention_count));
    TRY(digest_map_put(&reader->by_path, real_path, reader->file_count));
    APPEND(reader->pool, reader->files, reader->file_count, file);
    *out = file;
    return STATUS_OK;
}

// Takes "a/../" and "./" out, except at the start.
static void tidy(char *name) {
    for (char *dot; (dot = strstr(name, "/./"));) memmove(dot, dot + 2, strlen(dot + 2) + 1);
    for (char *up = strstr(name, "/../"); up; up = strstr(up, "/../")) {
        char *parent = up;
        while (parent > name && parent[-1] != '/') parent--;
        if (*parent == '.') {
            up++;
            continue;
        }
        memmove(parent, up + 4, strlen(up + 4) + 1);
        up = name;
    }
}

static Status unique_name(Closure *closure, const char *wanted, const char **name) {
    char *plain = pool_string(closure->pool, wanted);
    NEED(plain);
    tidy(plain);
    // These would end the name in an #include.
    for (char *at = plain; (at = strpbrk(at, "\"<>\\\n"));) *at = '_';
    // NVRTC would take the source's name for an option.
    if (plain[0] == '-') plain[0] = '_';
    *name = plain;
    for (int n = 2; digest_map_find(&closure->by_name, digest_text(*name)); n++)
        NEED(*name = pool_format(closure->pool, "%s~%d", plain, n));
    return digest_map_put(&closure->by_name, digest_text(*name), 0);
}

static bool is_included(const Closure *closure, const char *path, const char **name) {
    const size_t *known =
        closure->count ? digest_map_find(&closure->by_path, digest_text(path)) : NULL;
    if (known) *name = closure->included[*known].name;
    return known != NULL;
}

// Makes a string that is equal for two paths if they count as one header. Links to one file do,
// unless they are in different directories and the file includes others relative to its own.
static Status identify(Pool *pool, const Included *included, const char *real,
                       const char **identity) {
    char directory[PATH_MAX] = "";
    bool looks_beside = false;
    for (size_t i = 0; i < included->file->mention_count; i++)
        looks_beside |= included->file->mentions[i].quoted ||
                        included->file->mentions[i].kind == MENTION_COMPUTED;
    if (looks_beside && !realpath(included->directory, directory))
        return SYSTEM_FAILURE(errno, "cannot open %s", included->directory);
    NEED(*identity = pool_format(pool, "%s\n%s", real, directory));
    return STATUS_OK;
}

static Status add_new(Closure *closure, Included included, const char *path,
                      const char *wanted_name, const char **name) {
    NEW(closure->pool, included.targets, included.file->mention_count);
    TRY(unique_name(closure, wanted_name, &included.name));
    TRY(digest_map_put(&closure->by_path, digest_text(path), closure->count));
    APPEND(closure->pool, closure->included, closure->count, included);
    *name = included.name;
    return STATUS_OK;
}

// Adds the file at `path` to the set, unless it is in it by this path or another.
static Status add_file(Closure *closure, const char *path, const char *wanted_name, bool in_toolkit,
                       const char **name) {
    char real[PATH_MAX];
    NEED(wanted_name);
    // Most mentions repeat a path, and realpath costs a system call for each of its parts.
    if (is_included(closure, path, name)) return STATUS_OK;
    if (!realpath(path, real)) return (failure_set(errno, "cannot open %s", path), STATUS_INVALID);
    Included included = {.directory = path_directory(closure->pool, path),
                         .in_toolkit = in_toolkit};
    NEED(included.directory);
    TRY(read_file(closure->reader, path, digest_text(real), &included.file));
    const char *identity;
    TRY(identify(closure->pool, &included, real, &identity));
    if (is_included(closure, identity, name)) return STATUS_OK;
    TRY(digest_map_put(&closure->by_path, digest_text(identity), closure->count));
    return add_new(closure, included, path, wanted_name, name);
}

// Adds a text that is in no directory.
static Status add_text(Closure *closure, const char *wanted_name, const char *text, bool in_toolkit,
                       const char **name) {
    Pool *pool = closure->pool;
    SourceFile *file;
    NEED(wanted_name);
    if (is_included(closure, wanted_name, name)) return STATUS_OK;
    NEW(pool, file, 1);
    file->text = text;
    TRY(scan_source(pool, text, &file->mentions, &file->mention_count));
    const Included included = {.file = file, .directory = "/dev/null", .in_toolkit = in_toolkit};
    return add_new(closure, included, wanted_name, wanted_name, name);
}

static bool exists_in(const char *directory, const char *written, char path[PATH_MAX]) {
    return snprintf(path, PATH_MAX, "%s/%s", directory, written) < PATH_MAX &&
           file_is_regular(path);
}

static bool is_toolkit_top(const Toolkit *toolkit, const char *directory) {
    for (size_t i = 0; i < toolkit->files.include_count; i++)
        if (strcmp(directory, toolkit->files.include[i]) == 0) return true;
    return false;
}

// Finds the header that an #include names, and adds it to the set. The user's files get names that
// start with "./", so that no #include which was left as written can match one.
static Status resolve(Closure *closure, Included from, const char *written, bool quoted,
                      const char **name) {
    Pool *pool = closure->pool;
    const Toolkit *toolkit = closure->reader->toolkit;
    char path[PATH_MAX];
    *name = NULL;
    if (written[0] == '/') {
        if (!file_is_regular(written)) return STATUS_OK;
        return add_file(closure, written, pool_format(pool, "./%s", path_name(written)), false,
                        name);
    }
    // A stand-in comes before a neighbour in the toolkit, as for the "cuda.h" of cudaEGL.h.
    const EmbeddedFile *stand_in = host_header_stand_in(written);
    const bool is_replaced = stand_in && from.in_toolkit && is_toolkit_top(toolkit, from.directory);
    if (quoted && !is_replaced && exists_in(from.directory, written, path)) {
        const int folder = (int)(path_name(from.name) - from.name);
        return add_file(closure, path,
                        pool_format(pool, "%s%.*s%s", folder || from.in_toolkit ? "" : "./", folder,
                                    from.name, written),
                        from.in_toolkit, name);
    }
    for (size_t i = 0; i < closure->request.include_count; i++)
        if (exists_in(closure->request.include[i], written, path))
            return add_file(closure, path, pool_format(pool, "./%s", written), false, name);
    // A stand-in that includes its own name gets the toolkit's header.
    if (stand_in && stand_in->text != from.file->text)
        return add_text(closure, pool_format(pool, "megaaot/host/%s.h", stand_in->name),
                        stand_in->text, true, name);
    for (size_t i = 0; i < toolkit->files.include_count; i++)
        if (exists_in(toolkit->files.include[i], written, path))
            return add_file(closure, path, written, true, name);
    return STATUS_OK;
}

static Status follow_headers(Closure *closure, size_t *next) {
    for (; *next < closure->count; ++*next) {
        const Included from = closure->included[*next];
        for (size_t i = 0; i < from.file->mention_count; i++) {
            const Mention *mention = &from.file->mentions[i];
            if (mention->kind != MENTION_HEADER) continue;
            TRY(resolve(closure, from, mention->name, mention->quoted, &from.targets[i]));
            // Rename a missing absolute path, or NVRTC could read a file that appears there later.
            if (!from.targets[i] && mention->name[0] == '/')
                NEED(from.targets[i] = pool_format(closure->pool, "absent:%s", mention->name));
        }
    }
    return STATUS_OK;
}

static Status expand(Pool *pool, const Mention *macro, const char *argument, const char **written) {
    Text text = {.pool = pool};
    for (const char *at = macro->name; *at;) {
        const size_t length = scan_word(at) ? scan_word(at) : 1;
        if (argument && !macro->quoted && strlen(macro->argument) == length &&
            strncmp(at, macro->argument, length) == 0)
            text_add(&text, argument);
        else
            text_write(&text, at, length);
        at += length;
    }
    return text_to_string(&text, written);
}

static Status add_alias(Closure *closure, const char *written, const char *target) {
    if (strcmp(written, target) == 0) return STATUS_OK;
    for (size_t i = 0; i < closure->alias_count; i++)
        if (strcmp(closure->alias_names[i], written) == 0 &&
            strcmp(closure->alias_targets[i], target) == 0)
            return STATUS_OK;
    if (digest_map_find(&closure->by_name, digest_text(written)))
        return FAILURE(STATUS_INVALID,
                       "a macro includes '%s', which names two different files; write that "
                       "#include with the name itself",
                       written);
    TRY(digest_map_put(&closure->by_name, digest_text(written), 0));
    size_t count = closure->alias_count;
    APPEND(closure->pool, closure->alias_names, count, written);
    APPEND(closure->pool, closure->alias_targets, closure->alias_count, target);
    return STATUS_OK;
}

// One more than the index of the macro's newest definition, or 0.
static size_t newest_definition(const Closure *closure, const char *macro, size_t length) {
    const size_t *known =
        digest_map_find(&closure->by_macro, digest_of((Bytes){(const uint8_t *)macro, length}));
    return known ? *known : 0;
}

static Status index_definitions(Closure *closure) {
    for (; closure->indexed < closure->count; closure->indexed++) {
        const SourceFile *file = closure->included[closure->indexed].file;
        for (size_t i = 0; i < file->mention_count; i++) {
            const Mention *mention = &file->mentions[i];
            if (mention->kind != MENTION_MACRO && mention->kind != MENTION_PART) continue;
            const size_t older = newest_definition(closure, mention->macro, strlen(mention->macro));
            APPEND(closure->pool, closure->definitions, closure->definition_count,
                   (Definition){mention, older});
            TRY(digest_map_put(&closure->by_macro, digest_text(mention->macro),
                               closure->definition_count));
        }
    }
    return STATUS_OK;
}

// Follows a name, and every other that it becomes when up to `left` macros in `rest`, which is a
// tail of it, are replaced.
static Status follow_name(Closure *closure, Included from, const char *written, bool quoted,
                          const char *rest, int left) {
    const char *target;
    if (++closure->names_tried > NAMES_TRIED_MAX)
        return FAILURE(STATUS_INVALID,
                       "the macros in an #include of %s could make more than %d names, such as "
                       "'%.200s'; write that #include with the name itself",
                       from.name, NAMES_TRIED_MAX, written);
    TRY(resolve(closure, from, written, quoted, &target));
    if (target) TRY(add_alias(closure, written, target));
    for (size_t length; *rest && left && !quoted; rest += length ? length : 1) {
        length = scan_word(rest);
        for (size_t d = newest_definition(closure, rest, length); d;
             d = closure->definitions[d - 1].older) {
            const Mention *part = closure->definitions[d - 1].mention;
            if (part->kind != MENTION_PART) continue;
            const int kept = (int)(rest - written);
            const char *replaced =
                pool_format(closure->pool, "%.*s%s%s", kept, written, part->name, rest + length);
            NEED(replaced);
            TRY(follow_name(closure, from, replaced, false, replaced + kept, left - 1));
        }
    }
    return STATUS_OK;
}

// Follows `#include MACRO` through every definition of the macro that is simply a header's name.
static Status follow_macro(Closure *closure, Included from, size_t index) {
    const Mention *use = &from.file->mentions[index];
    for (size_t d = newest_definition(closure, use->macro, strlen(use->macro)); d;
         d = closure->definitions[d - 1].older) {
        const Mention *macro = closure->definitions[d - 1].mention;
        if (macro->kind != MENTION_MACRO || !macro->argument != !use->argument) continue;
        const char *written;
        TRY(expand(closure->pool, macro, use->argument, &written));
        TRY(follow_name(closure, from, written, macro->quoted, written, REPLACEMENTS_MAX));
        from.targets[index] = written;
    }
    return STATUS_OK;
}

static Status follow_all(Closure *closure) {
    for (size_t next = 0; next < closure->count;) {
        TRY(follow_headers(closure, &next));
        TRY(index_definitions(closure));
        closure->names_tried = 0;
        for (size_t r = 0; r < next; r++)
            for (size_t m = 0; m < closure->included[r].file->mention_count; m++)
                if (closure->included[r].file->mentions[m].kind == MENTION_COMPUTED)
                    TRY(follow_macro(closure, closure->included[r], m));
    }
    return STATUS_OK;
}

static Status rewrite(Pool *pool, const Included *included, const char **rewritten) {
    const SourceFile *file = included->file;
    Text text = {.pool = pool};
    size_t copied = 0;
    for (size_t i = 0; i < file->mention_count; i++) {
        const Mention *mention = &file->mentions[i];
        const char *target = included->targets[i];
        // A macro that wasn't followed could name any file on the machine.
        const bool is_unknown =
            mention->kind == MENTION_COMPUTED && !target && !included->in_toolkit;
        // NVRTC would answer no for a file that exists. An undefined name makes it an error.
        const bool is_probe = mention->kind == MENTION_PROBE && !included->in_toolkit;
        if (!is_unknown && !is_probe &&
            !(mention->kind == MENTION_HEADER && target && strcmp(target, mention->name) != 0))
            continue;
        text_write(&text, file->text + copied, mention->start - copied);
        if (is_unknown)
            text_format(&text,
                        "#error megaaot cannot tell which file %s names; #include it by name",
                        mention->macro);
        else if (is_probe)
            text_add(&text, "megaaot_needs_a_plain_header_name_in__has_include");
        else
            text_format(&text, "\"%s\"", target);
        copied = mention->end;
    }
    *rewritten = file->text;
    if (copied == 0) return STATUS_OK;
    text_add(&text, file->text + copied);
    return text_to_string(&text, rewritten);
}

static Status gather(Closure *closure, Sources *sources) {
    Pool *pool = closure->pool;
    sources->count = closure->count + closure->alias_count;
    NEW(pool, sources->names, sources->count);
    NEW(pool, sources->texts, sources->count);
    for (size_t i = 0; i < closure->count; i++) {
        const Included *included = &closure->included[i];
        sources->names[i] = included->name;
        TRY(rewrite(pool, included, &sources->texts[i]));
        if (included->in_toolkit) TRY(host_header_adapt(pool, included->name, &sources->texts[i]));
        for (size_t m = 0; m < included->file->mention_count && !included->in_toolkit; m++) {
            const Mention *mention = &included->file->mentions[m];
            if (mention->kind == MENTION_KERNEL)
                APPEND(pool, sources->kernels, sources->kernel_count, mention->name);
        }
    }
    for (size_t i = 0; i < closure->alias_count; i++) {
        const char *written = closure->alias_names[i];
        if (written[0] == '/')
            return FAILURE(STATUS_INVALID,
                           "a macro includes %s by its absolute path; list its directory under "
                           "`include` instead",
                           written);
        sources->names[closure->count + i] = written;
        NEED(sources->texts[closure->count + i] =
                 pool_format(pool, "#include \"%s\"\n", closure->alias_targets[i]));
    }
    Text listing = {.pool = pool};
    for (size_t i = 0; i < sources->count; i++)
        text_format(&listing, "%s %s\n", digest_hex(digest_text(sources->texts[i])).text,
                    sources->names[i]);
    Bytes bytes;
    TRY(text_to_bytes(&listing, &bytes));
    sources->digest = digest_of(bytes);
    return STATUS_OK;
}

static Status read_cuda(SourceReader *reader, SourceRequest request, Sources *sources) {
    Pool *pool = reader->pool;
    const DigestMap empty = {.pool = pool};
    Closure closure = {reader,           pool, request, .by_path = empty, .by_name = empty,
                       .by_macro = empty};
    const char *name;
    TRY(request.text ? add_text(&closure, request.path, request.text, false, &name)
                     : add_file(&closure, request.path, path_name(request.path), false, &name));
    TRY(follow_all(&closure));
    return gather(&closure, sources);
}

Status sources_read(SourceReader *reader, SourceRequest request, const Sources **sources) {
    Pool *pool = reader->pool;
    reader->by_path.pool = reader->by_request.pool = pool;
    // A file's key ends with a zero byte, and a built-in source's doesn't, so the two never meet.
    Text text = {.pool = pool};
    Bytes key;
    text_write(&text, request.path, strlen(request.path) + 1);
    for (size_t i = 0; i < request.include_count; i++)
        text_write(&text, request.include[i], strlen(request.include[i]) + 1);
    if (request.text) text_add(&text, request.text);
    TRY(text_to_bytes(&text, &key));
    const size_t *known = digest_map_find(&reader->by_request, digest_of(key));
    if (known) {
        *sources = reader->sets[*known];
        return STATUS_OK;
    }
    Sources *set;
    NEW(pool, set, 1);
    *sources = set;
    set->kind = source_kind(request.path);
    TRY((set->kind == SOURCE_CUDA ? read_cuda : foreign_read)(reader, request, set));
    APPEND(pool, reader->sets, reader->set_count, set);
    return digest_map_put(&reader->by_request, digest_of(key), reader->set_count - 1);
}
