#include "base/lookalikes.h"

#include <string.h>

#include "base/status.h"

typedef struct {
    const char *starts[6], *phrase;
} Lookalike;

static const char *match(const Lookalike *table, size_t count, const char *at) {
    for (size_t i = 0; i < count; i++)
        for (const char *const *start = table[i].starts; *start; start++)
            if (strncmp(at, *start, strlen(*start)) == 0) return table[i].phrase;
    return NULL;
}

const char *lookalike_character(const char *text) {
    static const Lookalike table[] = {
        {{"\u00a0", "\u202f", "\u2009", "\u3000"},
         "a no-break or other special space; type a plain one"},
        {{"\u200b", "\u200e", "\u2060", "\ufeff", "\u00ad"},
         "an invisible character; type it again"},
        {{"\u2018", "\u2019", "\u201c", "\u201d"}, "a curly quote; type a straight one"},
        {{"\u2010", "\u2011", "\u2013", "\u2014", "\u2212"},
         "a typographic dash; type a plain '-'"},
        // U+FF00 to U+FF7F.
        {{"\xef\xbc", "\xef\xbd"}, "a full-width character; type it in ASCII"},
    };
    for (const char *at = text; *at && *at != '\n'; at++) {
        const char *phrase = *at & 0x80 ? match(table, LENGTH(table), at) : NULL;
        if (phrase) return phrase;
    }
    return NULL;
}

const char *lookalike_line(const char *text) {
    static const Lookalike table[] = {
        {{"<<<<<<< ", ">>>>>>> "},
         "the marks of a merge conflict; resolve it or, for a lock file, build again"},
        {{"```"}, "a Markdown code fence; remove those lines"},
        {{"// ", "/* "}, "a C comment; only '#' starts a comment here"},
        {{"version https://git-lfs"}, "only a Git LFS pointer; run `git lfs pull`"},
    };
    if (strstr(text, "\u2028") || strstr(text, "\u2029") || strstr(text, "\xc2\x85"))
        return "a Unicode line break, which ends a line even where an editor shows none; remove it";
    for (const char *at = text; *at; at = strchrnul(at, '\n')) {
        at += strspn(at, " \t\n");
        const char *phrase = match(table, LENGTH(table), at);
        if (phrase) return phrase;
    }
    return NULL;
}
