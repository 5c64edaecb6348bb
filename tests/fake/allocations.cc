#include "tests/fake/allocations.h"

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstring>

namespace {

std::atomic<long> made, failing, live;

bool refuse() {
    if (++made != failing) return false;
    errno = ENOMEM;
    return true;
}

void *counted(void *memory) {
    live += memory != nullptr;
    return memory;
}

} // namespace

void fail_allocation(long number) {
    made = 0;
    failing = number;
}

bool allocation_has_failed() { return failing && made >= failing; }

long allocations_made() { return made; }

long allocations_live() { return live; }

// The linker's --wrap sends calls here, and gives these names their meaning.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
char *__real___strdup(const char *text);
int __real_posix_memalign(void **memory, size_t alignment, size_t size);
void __real_free(void *memory);

void *__wrap_malloc(size_t size) { return refuse() ? nullptr : counted(__real_malloc(size)); }

void *__wrap_calloc(size_t count, size_t size) {
    return refuse() ? nullptr : counted(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size) {
    if (refuse()) return nullptr;
    return memory ? __real_realloc(memory, size) : counted(__real_realloc(memory, size));
}

char *__wrap___strdup(const char *text) {
    return refuse() ? nullptr : static_cast<char *>(counted(__real___strdup(text)));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
    const int error = refuse() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
    live += error == 0;
    return error;
}

void __wrap_free(void *memory) {
    live -= memory != nullptr;
    __real_free(memory);
}
}
// NOLINTEND(bugprone-reserved-identifier)
