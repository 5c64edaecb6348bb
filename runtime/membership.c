#include "runtime/membership.h"

#include <string.h>

#include "bundle/collective.h"
#include "runtime/communicator.h"
#include "runtime/watchdog.h"

Status communicators_put(Communicators *list, const char *name, Communicator *communicator) {
    TRY(communicator_name_check(name));
    Membership *at = list->items, *end = list->items + list->count;
    while (at < end && strcmp(at->name, name) < 0) at++;
    if (at == end || strcmp(at->name, name) != 0) {
        if (list->count == COMMUNICATORS_MAX)
            return FAILURE(STATUS_INVALID, "a request takes at most %d communicators",
                           COMMUNICATORS_MAX);
        memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
        *at = (Membership){0};
        memcpy(at->name, name, strlen(name) + 1);
        list->count++;
    }
    communicator_retain(communicator);
    communicator_release(at->communicator);
    at->communicator = communicator;
    return STATUS_OK;
}

Communicator *communicators_find(const Communicators *list, const char *name) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].name, name) == 0) return list->items[i].communicator;
    return NULL;
}

Status communicators_check(const Communicators *list) {
    for (size_t i = 0; i < list->count; i++) TRY(communicator_check(list->items[i].communicator));
    return STATUS_OK;
}

void communicators_copy(Communicators *copy, const Communicators *list) {
    *copy = *list;
    for (size_t i = 0; i < list->count; i++) communicator_retain(list->items[i].communicator);
}

void communicators_release(Communicators *list) {
    for (size_t i = 0; i < list->count; i++) communicator_release(list->items[i].communicator);
    list->count = 0;
}
