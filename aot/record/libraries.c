#include "aot/record/libraries.h"

#include <elf.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/cubin.h"

typedef struct Library {
    struct Library *next;
    CUlibrary handle;
    size_t size;
    uint8_t image[];
} Library;

// Never held over a call of the driver, which may call back.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Library *libraries;

// The driver is given no size either, and has read all of this.
static size_t elf_size(const uint8_t *image) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    size_t size = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
    if (header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr) > size)
        size = header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr);
    return size;
}

void libraries_add(CUlibrary library, const void *code) {
    if (strncmp(code, ELFMAG, SELFMAG) != 0) return;
    const size_t size = elf_size(code);
    Library *added = malloc(sizeof *added + size);
    if (!added) return;
    pthread_mutex_lock(&mutex);
    *added = (Library){libraries, library, size};
    memcpy(added->image, code, size);
    libraries = added;
    pthread_mutex_unlock(&mutex);
}

void libraries_remove(CUlibrary library) {
    pthread_mutex_lock(&mutex);
    for (Library **link = &libraries; *link;) {
        Library *one = *link;
        if (library && one->handle != library) {
            link = &one->next;
            continue;
        }
        *link = one->next;
        free(one);
    }
    pthread_mutex_unlock(&mutex);
}

typedef struct {
    CUlibrary handle;
    Bytes image;
} Candidate;

static Status list_candidates(Pool *pool, const char *symbol, Candidate **candidates,
                              size_t *count) {
    for (const Library *one = libraries; one; one = one->next) {
        Cubin cubin;
        if (cubin_open((Bytes){one->image, one->size}, &cubin) || !cubin_has_kernel(&cubin, symbol))
            continue;
        const Bytes image = {pool_copy(pool, one->image, one->size), one->size};
        NEED(image.data);
        APPEND(pool, *candidates, *count, (Candidate){one->handle, image});
    }
    return STATUS_OK;
}

Status libraries_find(Pool *pool, const Reader *reader, CUmodule module, const char *symbol,
                      Bytes *image) {
    Candidate *candidates = NULL;
    size_t count = 0;
    *image = (Bytes){0};
    pthread_mutex_lock(&mutex);
    const Status status = list_candidates(pool, symbol, &candidates, &count);
    pthread_mutex_unlock(&mutex);
    for (size_t i = 0; i < count && !status && !image->data; i++) {
        CUmodule made = NULL;
        // A library for another GPU has no module here.
        if (reader->cuLibraryGetModule(&made, candidates[i].handle) == CUDA_SUCCESS &&
            made == module)
            *image = candidates[i].image;
    }
    return status;
}
