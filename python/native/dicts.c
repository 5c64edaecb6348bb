// Compares dicts with what they held, for the guards that the PyTorch adapter runs at every step.
// In Python that takes longer than all the rest of a call.
//
// It belongs to the Python package alone, which opens it with ctypes and holds the GIL meanwhile.
// It is given the functions of Python's that it needs, so one build serves every version.
#include <stdbool.h>
#include <stddef.h>

// PyDict_Next and PyDict_Watch.
typedef int DictNext(void *dict, ptrdiff_t *position, void **key, void **value);
typedef int DictWatch(int watcher, void *dict);

enum { WRITES_KEPT = 1024 };

// The watched dicts that were last written to, in a ring. Python reads it, as `Writes`.
struct {
    size_t count;
    void *dicts[WRITES_KEPT];
} dict_writes;

// The watcher's callback. Python calls it before each change to a watched dict.
int note_write(int event, void *dict, void *key, void *value);

// Has `watcher` told of changes to each of `dicts`. Stops at a failure, which Python then raises.
void watch_all(DictWatch *watch, int watcher, void *const *dicts, size_t count);

// From `held + starts[number]` come a dict, its keys and values in turn, and a NULL. Keeps those of
// `numbers` whose dicts don't hold those very objects in that order, and returns how many.
size_t keep_changed(DictNext *next, void *const *held, const size_t *starts, size_t *numbers,
                    size_t count);

int note_write(int event, void *dict, void *key, void *value) {
    (void)event, (void)key, (void)value;
    dict_writes.dicts[dict_writes.count++ % WRITES_KEPT] = dict;
    return 0;
}

void watch_all(DictWatch *watch, int watcher, void *const *dicts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (watch(watcher, dicts[i]) != 0) return;
}

static bool is_same(DictNext *next, void *const *held) {
    void *dict = *held++, *key, *value;
    ptrdiff_t position = 0;
    for (; *held; held += 2)
        if (!next(dict, &position, &key, &value) || key != held[0] || value != held[1])
            return false;
    return !next(dict, &position, &key, &value);
}

size_t keep_changed(DictNext *next, void *const *held, const size_t *starts, size_t *numbers,
                    size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (!is_same(next, held + starts[numbers[i]])) numbers[kept++] = numbers[i];
    return kept;
}
