// Reading a whole file, and replacing one. Each function exits on a failure, and names the file.
#ifndef EXAMPLES_TRAINER_FILES_H
#define EXAMPLES_TRAINER_FILES_H

#include <limits.h>
#include <stdio.h>

typedef struct {
    const unsigned char *bytes;
    size_t size;
} Mapping;

Mapping file_map(const char *path);
void file_unmap(Mapping mapping);

typedef struct {
    char text[PATH_MAX];
} Path;

Path path_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

// A file is written as PATH.partial and then renamed, so a crash leaves the last one whole.
FILE *draft_open(const char *path, const char *mode);
void draft_close(FILE *draft, const char *path);
void draft_publish(const char *path);
// So that a wrong path shows before the training, not after it.
void draft_check_writable(const char *path);

#endif
