// Compares dicts with what they held, for the guards that the PyTorch adapter runs at every step.
// In Python that takes longer than all the rest of a call.
//
// It belongs to the Python package alone, which opens it with ctypes and holds the GIL meanwhile.
// It is given the one function of Python's that it needs, so one build serves every version.
#include <stdbool.h>
#include <stddef.h>

// PyDict_Next.
typedef int DictNext(void *dict, ptrdiff_t *position, void **key, void **value);

// `held` has each dict, its keys and values in turn, and a NULL. One more NULL ends it. Writes the
// numbers of the dicts that don't hold those very objects in that order, and returns how many.
size_t find_changed(DictNext *next, void *const *held, size_t *changed);

size_t find_changed(DictNext *next, void *const *held, size_t *changed) {
    size_t count = 0;
    for (size_t number = 0; *held; number++, held++) {
        void *dict = *held++, *key, *value;
        ptrdiff_t position = 0;
        bool is_same = true;
        for (; *held; held += 2)
            is_same = is_same && next(dict, &position, &key, &value) && key == held[0] &&
                      value == held[1];
        if (!is_same || next(dict, &position, &key, &value)) changed[count++] = number;
    }
    return count;
}
