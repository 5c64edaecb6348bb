// The names that a piece of a manifest can use, and reading what uses them.
#ifndef AOT_MANIFEST_SCOPE_H
#define AOT_MANIFEST_SCOPE_H

#include "aot/manifest/manifest.h"

// An inner scope starts as a copy of the outer one.
typedef struct {
    Pool *pool;
    Manifest *manifest;
    const Layer *layer;
    const Routine *routine; // or NULL
    bool is_hook;
    Field *fields;
    size_t field_count;
} Scope;

// The manifest's own, and that of one of its layers.
Scope scope_of(Pool *pool, Manifest *manifest);
Status scope_of_layer(Pool *pool, Manifest *manifest, const Layer *layer, Scope *scope);

bool scope_has_value(const Scope *scope, const char *name);
// Fails if the name is taken, so that no value can hide another.
Status scope_check_value(const Scope *scope, Place place, const char *name);
Status scope_add_value(Scope *scope, Place place, const char *name);

// Each is NULL if the layer has none of that name.
const TensorSpec *layer_tensor(const Layer *layer, const char *name);
const PartSpec *layer_part(const Layer *layer, const char *name);
const Routine *layer_routine(const Layer *layer, const char *name);

// `what` names the item in messages.
Status scope_cursor(const Scope *scope, const Item *item, const char *what, Cursor *cursor);
Status scope_expression(const Scope *scope, const Item *item, const char *what,
                        const Expression **expression);
// A mapping's member. `expression` is left alone if there is none.
Status scope_optional(const Scope *scope, const Item *mapping, const char *key,
                      const Expression **expression);
// The same, where yes and no are also true and false.
Status scope_flag(const Scope *scope, const Item *mapping, const char *key,
                  const Expression **expression);

// Calls `read` for each thing in "a, b" or [a, b]. `advice` is for when there is none.
typedef Status ListReader(const Scope *scope, Cursor *cursor, void *context);
Status scope_read_list(const Scope *scope, const Item *item, const char *key, const char *advice,
                       ListReader *read, void *context);

// Reads parts up to the name of something in the last, whose layer it gives.
Status scope_read_path(const Scope *scope, Cursor *cursor, Path *path, const Layer **layer,
                       Place *place, const char **name);
// Adds a tensor or a slice to the step's arguments.
Status scope_read_tensor(const Scope *scope, Cursor *cursor, Place place, Use use, Step *step);
// Adds one of a launch's arguments to the step that is the context.
ListReader scope_read_argument;
// `in a, out b`, or if `may_be_one` also `inout a`, as `form` tells the user.
Status scope_read_sides(const Scope *scope, const Item *item, const char *key, const char *form,
                        bool may_be_one, Step *step);

// Each list ends with NULL.
extern const char *const use_names[];
extern const char *const value_types[];

#endif
