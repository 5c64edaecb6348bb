#include "examples/trainer/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "examples/trainer/support.h"

Mapping file_map(const char *path) {
    struct stat status;
    const int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status) != 0) fail("cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode) || status.st_size == 0) fail("%s is empty, or not a file", path);
    const void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (bytes == MAP_FAILED) fail("cannot read %s: %s", path, strerror(errno));
    close(file);
    return (Mapping){bytes, (size_t)status.st_size};
}

void file_unmap(Mapping mapping) { munmap((void *)mapping.bytes, mapping.size); }

Path path_format(const char *format, ...) {
    Path path;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    if (length >= PATH_MAX) fail("%.100s... is too long a path", path.text);
    return path;
}

FILE *draft_open(const char *path, const char *mode) {
    FILE *draft = fopen(path_format("%s.partial", path).text, mode);
    if (!draft) fail("cannot write %s.partial: %s", path, strerror(errno));
    return draft;
}

// A stream remembers a write that failed, so none needs checking before this.
void draft_close(FILE *draft, const char *path) {
    if (fflush(draft) != 0 || ferror(draft) || fsync(fileno(draft)) != 0 || fclose(draft) != 0)
        fail("cannot write %s.partial: %s", path, strerror(errno));
}

void draft_publish(const char *path) {
    if (rename(path_format("%s.partial", path).text, path) != 0)
        fail("cannot write %s: %s", path, strerror(errno));
}

void draft_check_writable(const char *path) {
    fclose(draft_open(path, "wb"));
    unlink(path_format("%s.partial", path).text);
}
