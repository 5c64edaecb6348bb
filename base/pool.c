#include "base/pool.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// One malloc for each allocation, so that the sanitizers see every bound.
typedef struct PoolBlock {
    _Alignas(max_align_t) struct PoolBlock *older;
    struct PoolBlock *newer;
} PoolBlock;

void *pool_resize(Pool *pool, void *memory, size_t size) {
    if (size > PTRDIFF_MAX - sizeof(PoolBlock)) return NULL;
    PoolBlock *block = realloc(memory ? (PoolBlock *)memory - 1 : NULL, sizeof *block + size);
    if (!block) return NULL;
    if (!memory) *block = (PoolBlock){.older = pool->newest};
    if (block->older) block->older->newer = block;
    *(block->newer ? &block->newer->older : &pool->newest) = block;
    return block + 1;
}

void *pool_alloc(Pool *pool, size_t count, size_t size) {
    size_t total;
    if (__builtin_mul_overflow(count, size, &total)) return NULL;
    void *memory = pool_resize(pool, NULL, total);
    return memory ? memset(memory, 0, total) : NULL;
}

void *pool_copy(Pool *pool, const void *data, size_t size) {
    char *copy = pool_resize(pool, NULL, size + 1);
    if (!copy) return NULL;
    if (size) memcpy(copy, data, size);
    copy[size] = '\0';
    return copy;
}

char *pool_string(Pool *pool, const char *text) { return pool_copy(pool, text, strlen(text)); }

char *pool_format(Pool *pool, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : pool_resize(pool, NULL, (size_t)length + 1);
    if (!text) return NULL;
    va_start(arguments, format);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

void *pool_grow(Pool *pool, void *array, size_t count, size_t size) {
    // The capacity is never stored: it is the next power of two.
    if ((count & (count - 1)) == 0)
        array = pool_resize(pool, array, (count ? 2 * count : 1) * size);
    if (array) memset((char *)array + count * size, 0, size);
    return array;
}

void pool_absorb(Pool *pool, Pool *from) {
    if (!from->newest) return;
    PoolBlock *oldest = from->newest;
    while (oldest->older) oldest = oldest->older;
    oldest->older = pool->newest;
    if (pool->newest) pool->newest->newer = oldest;
    pool->newest = from->newest;
    from->newest = NULL;
}

void pool_free(Pool *pool) {
    // The Pool itself may live in one of its blocks.
    PoolBlock *block = pool->newest;
    pool->newest = NULL;
    while (block) {
        PoolBlock *older = block->older;
        free(block);
        block = older;
    }
}
