// prune_file CUBIN KERNEL OUT: writes the cubin with that kernel alone, or says why it can't.
#include <fcntl.h>
#include <stdio.h>

#include "aot/record/prune/prune_cubin.h"
#include "base/file.h"

static Status prune_file(const char *path, const char *kernel, const char *out) {
    LOCAL_POOL(pool);
    Bytes image, pruned;
    TRY(file_read(&pool, path, SIZE_MAX / 2, &image));
    TRY(prune_cubin(&pool, image, (Symbols){&kernel, 1}, (Symbols){0}, &pruned));
    return file_write(out, O_CREAT | O_TRUNC, pruned);
}

int main(int count, char **words) {
    if (count != 4) return 2;
    if (prune_file(words[1], words[2], words[3]) == STATUS_OK) return 0;
    puts(failure_message());
    return 1;
}
