// Reads a manifest, and prints the keys that the reader allowed in each kind of mapping that it
// met. The linker puts this between the reader and its check of keys.
#include <stdio.h>

#include "aot/manifest/read/read.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(item_expect_members) __real_item_expect_members, __wrap_item_expect_members;

Status __wrap_item_expect_members(const Item *item, const char *what, const char *const *names) {
    for (const char *const *name = names; *name; name++) printf("%s %s\n", *name, what);
    return __real_item_expect_members(item, what, names);
}
// NOLINTEND(bugprone-reserved-identifier)

int main(int count, char **words) {
    Pool pool = {0};
    Manifest manifest;
    const Status status = count == 2 ? manifest_read(&pool, words[1], &manifest) : STATUS_INVALID;
    if (status) fprintf(stderr, "%s\n", failure_message());
    pool_free(&pool);
    return (int)status;
}
