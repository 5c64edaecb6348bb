// Compares attributes with what they were, for the adapter's guards. Python calls it as it does
// dicts.c, and keeps every object in a row alive.
#include <stdbool.h>
#include <stddef.h>

// PyObject_GetAttr and Py_DecRef.
typedef void *GetAttribute(void *owner, void *name);
typedef void Release(void *object);
// PyFunction_GetCode and its like, which give no new reference, and NULL for None.
typedef void *GetPart(void *function);

typedef struct {
    void *owner, *name, *value;
} Attribute;

typedef struct {
    GetPart *get;
    void *function, *value;
} Part;

// Whether each is still that very object. It stops at an error, which Python then raises.
bool has_attributes(GetAttribute *get, Release *release, const Attribute *rows, size_t count);
bool has_parts(const Part *rows, size_t count);

bool has_attributes(GetAttribute *get, Release *release, const Attribute *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *value = get(rows[i].owner, rows[i].name);
        if (!value) return false;
        bool is_same = value == rows[i].value;
        release(value);
        if (!is_same) return false;
    }
    return true;
}

bool has_parts(const Part *rows, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (rows[i].get(rows[i].function) != rows[i].value) return false;
    return true;
}
