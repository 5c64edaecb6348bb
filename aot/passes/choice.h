// Reads one word of a few.
#ifndef AOT_PASSES_CHOICE_H
#define AOT_PASSES_CHOICE_H

#include "base/document.h"
#include "base/suggest.h"
#include "bundle/plan.h"

// Fails with "there is no `what` 'word'" and the nearest of `names`, which ends with NULL.
static inline Status choice_find(Place place, const char *what, const char *word,
                                 const char *const *names, uint32_t *index) {
    const int found = name_index(names, word);
    *index = (uint32_t)found;
    if (found >= 0) return STATUS_OK;
    const Status status = MISTAKE(place, "there is no %s '%s'", what, word);
    suggest_from(word, names);
    return status;
}

#endif
