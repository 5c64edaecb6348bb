#include "loader/request.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/collective.h"
#include "bundle/read_values.h"
#include "loader/prefetch.h"
#include "runtime/communicator.h"

static Status create(megaaot_request **request) {
    if (!request) return FAILURE(STATUS_INVALID, "the place for the request is NULL");
    NEED(*request = calloc(1, sizeof **request));
    (*request)->field_places.pool = &(*request)->pool;
    return STATUS_OK;
}

Status request_usable(const megaaot_request *request) {
    if (!request)
        return FAILURE(STATUS_INVALID, "the request is NULL; making it may have run out of memory");
    return failure_restore(&request->failure);
}

static megaaot_status remember(megaaot_request *request, Status status) {
    if (status && request) failure_save(&request->failure, status);
    return (megaaot_status)status;
}

static Status given(const void *pointer, const char *what) {
    return pointer ? STATUS_OK : FAILURE(STATUS_INVALID, "%s is NULL", what);
}

static Status read_lock(megaaot_request *request, const char *path) {
    TRY(given(path, "the lock file's path"));
    NEW(&request->pool, request->lock, 1);
    TRY(lock_read(&request->pool, path, request->lock));
    request->identity =
        (Identity){.name = request->lock->name, .revision = request->lock->revision};
    return STATUS_OK;
}

megaaot_status megaaot_request_from_lock(const char *path, megaaot_request **request) {
    const Status status = create(request);
    return status ? (megaaot_status)status : remember(*request, read_lock(*request, path));
}

static Status name_program(megaaot_request *request, const char *name, const char *revision) {
    TRY(given(name, "the program's name"));
    TRY(given(revision, "the revision"));
    TRY(program_name_check(name));
    if (!digest_parse(revision, &request->identity.revision))
        return FAILURE(STATUS_INVALID,
                       "'%s' is not a revision; give the 32 hex digits that `megaaot build` prints",
                       revision);
    NEED(request->identity.name = pool_string(&request->pool, name));
    return STATUS_OK;
}

megaaot_status megaaot_request_from_revision(const char *name, const char *revision,
                                             megaaot_request **request) {
    const Status status = create(request);
    return status ? (megaaot_status)status
                  : remember(*request, name_program(*request, name, revision));
}

Status request_from_key(Digest key, megaaot_request **request) {
    TRY(create(request));
    (*request)->key = key;
    return STATUS_OK;
}

void megaaot_request_free(megaaot_request *request) {
    if (!request) return;
    prefetch_free_all(request->prefetches);
    communicators_release(&request->communicators);
    pool_free(&request->pool);
    free(request);
}

static Status fit_to_lock(const Lock *lock, Field *field) {
    const Field *known;
    TRY(lock_field(lock, field->name, &known));
    const ValueType type = known->value.type;
    if (known->kind != field->kind)
        return FAILURE(STATUS_INVALID, "'%s' is %s", field->name,
                       known->kind == FIELD_DIM ? "a dim; set it with megaaot_request_dim"
                                                : "a config value, not a dim");
    if (type == VALUE_FLOAT && field->value.type == VALUE_INT)
        field->value = value_float(value_real(field->value));
    // A float for an integer is a value that `build --set` can make, so it is left to hit or miss.
    if (field->value.type == type || (type == VALUE_INT && field->value.type == VALUE_FLOAT))
        return STATUS_OK;
    return FAILURE(STATUS_INVALID, "'%s' takes %s, not %s", field->name, value_type_name(type),
                   value_type_name(field->value.type));
}

static Status set_field(megaaot_request *request, Field field) {
    TRY(request_usable(request));
    TRY(given(field.name, "the value's name"));
    if (!field_name_is_valid(field.name))
        return FAILURE(STATUS_INVALID, "'%s' can't name a value", field.name);
    if (field.value.type == VALUE_FLOAT && !isfinite(field.value.real))
        return FAILURE(STATUS_INVALID, "'%s' must be finite", field.name);
    if (request->is_candidate &&
        (field.kind == FIELD_DIM || strncmp(field.name, READ_PREFIX, strlen(READ_PREFIX)) != 0))
        return FAILURE(STATUS_INVALID,
                       "it set the %s '%s', and may set only config values whose names start with "
                       "'" READ_PREFIX "'; set that one on the request itself",
                       field_kind_name(field.kind), field.name);
    if (request->lock) TRY(fit_to_lock(request->lock, &field));
    if (field.value.type == VALUE_STRING) {
        TRY(given(field.value.string, "the string"));
        NEED(field.value.string = pool_string(&request->pool, field.value.string));
    }
    Identity *identity = &request->identity;
    const Digest name = digest_of(bytes_of_string(field.name));
    const size_t *place = digest_map_find(&request->field_places, name);
    if (place) {
        field.name = identity->fields[*place].name;
        identity->fields[*place] = field;
        return STATUS_OK;
    }
    NEED(field.name = pool_string(&request->pool, field.name));
    APPEND(&request->pool, identity->fields, identity->field_count, field);
    return digest_map_put(&request->field_places, name, identity->field_count - 1);
}

megaaot_status megaaot_request_dim(megaaot_request *request, const char *name, int64_t value) {
    return remember(request, set_field(request, (Field){FIELD_DIM, name, value_int(value)}));
}

megaaot_status megaaot_request_int(megaaot_request *request, const char *name, int64_t value) {
    return remember(request, set_field(request, (Field){FIELD_CONFIG, name, value_int(value)}));
}

megaaot_status megaaot_request_float(megaaot_request *request, const char *name, double value) {
    return remember(request, set_field(request, (Field){FIELD_CONFIG, name, value_float(value)}));
}

megaaot_status megaaot_request_bool(megaaot_request *request, const char *name, int value) {
    return remember(request,
                    set_field(request, (Field){FIELD_CONFIG, name, value_bool(value != 0)}));
}

megaaot_status megaaot_request_string(megaaot_request *request, const char *name,
                                      const char *value) {
    return remember(request, set_field(request, (Field){FIELD_CONFIG, name, value_string(value)}));
}

Status assignment_split(Pool *pool, const char *assignment, const char **name, const char **value) {
    const char *equals = strchr(assignment, '=');
    if (!equals || equals == assignment)
        return FAILURE(STATUS_INVALID, "'%s' must be written NAME=VALUE", assignment);
    NEED(*name = pool_copy(pool, assignment, (size_t)(equals - assignment)));
    *value = equals + 1;
    return STATUS_OK;
}

Status request_assign(megaaot_request *request, const char *assignment) {
    TRY(request_usable(request));
    if (!request->lock)
        return FAILURE(STATUS_INVALID,
                       "a key names one bundle, so --set works only with a lock file");
    const char *name, *text;
    const Field *known;
    TRY(assignment_split(&request->pool, assignment, &name, &text));
    TRY(lock_field(request->lock, name, &known));
    if (field_find(request->identity.fields, request->identity.field_count, name))
        return FAILURE(STATUS_INVALID, "'%s' is set twice", name);
    Field field = *known;
    TRY(field_parse_like(known, text, &field.value));
    return set_field(request, field);
}

static Status bind(megaaot_request *request, Binding binding) {
    TRY(request_usable(request));
    TRY(given(binding.name, "the tensor's name"));
    if (!binding.address)
        return FAILURE(STATUS_INVALID, "cannot bind '%s': the pointer is NULL", binding.name);
    for (size_t i = 0; i < request->binding_count; i++) {
        if (strcmp(request->bindings[i].name, binding.name) != 0) continue;
        request->bindings[i] = (Binding){request->bindings[i].name, binding.address, binding.bytes};
        return STATUS_OK;
    }
    NEED(binding.name = pool_string(&request->pool, binding.name));
    APPEND(&request->pool, request->bindings, request->binding_count, binding);
    return STATUS_OK;
}

megaaot_status megaaot_request_bind(megaaot_request *request, const char *name,
                                    void *device_pointer, size_t bytes) {
    return remember(request, bind(request, (Binding){name, (CUdeviceptr)device_pointer, bytes}));
}

// A request that has failed still takes it, so that its load can tell the other ranks.
megaaot_status megaaot_request_communicator(megaaot_request *request, const char *name,
                                            megaaot_communicator *communicator) {
    Status status = request ? given(communicator, "the communicator") : request_usable(request);
    if (!status)
        status = communicators_put(&request->communicators, name ? name : WORLD, communicator);
    const Status earlier = request_usable(request);
    return earlier ? (megaaot_status)earlier : remember(request, status);
}

static Status set_option(megaaot_request *request, const char *name, const char *value) {
    TRY(request_usable(request));
    TRY(given(name, "the option's name"));
    TRY(given(value, "the option's value"));
    NEED(value = pool_string(&request->pool, value));
    return settings_set(&request->settings, name, value);
}

megaaot_status megaaot_request_option(megaaot_request *request, const char *name,
                                      const char *value) {
    return remember(request, set_option(request, name, value));
}

megaaot_status megaaot_request_on_event(megaaot_request *request, megaaot_event_callback *callback,
                                        void *user) {
    const Status status = request_usable(request);
    if (status) return (megaaot_status)status;
    request->callback = callback;
    request->user = user;
    return MEGAAOT_OK;
}

static Status set_reader(megaaot_request *request, megaaot_read_function *read, void *user) {
    TRY(request_usable(request));
    if (read && (request->lock || !request->identity.name))
        return FAILURE(STATUS_INVALID,
                       "a lock file or a key names its bundles' values already, so this request "
                       "takes no reader; start one with megaaot_request_from_arena");
    request->read = read;
    request->read_user = user;
    return STATUS_OK;
}

megaaot_status megaaot_request_reader(megaaot_request *request, megaaot_read_function *read,
                                      void *user) {
    return remember(request, set_reader(request, read, user));
}

static Status ask_to_choose(Pool *pool, const Lock *lock, const char *name) {
    enum { SHOWN_MAX = 16 };
    Value shown[SHOWN_MAX];
    size_t count = 0;
    failure_set(0, "%s has bundles for several values of '%s'; set it to one of", lock->path, name);
    for (size_t i = 0; i < lock->bundle_count && count < SHOWN_MAX; i++) {
        const Identity *identity = &lock->bundles[i].identity;
        const Field *field = field_find(identity->fields, identity->field_count, name);
        bool is_new = field != NULL;
        for (size_t s = 0; is_new && s < count; s++) is_new = !value_equal(shown[s], field->value);
        if (!is_new) continue;
        failure_append("%s %s", count ? "," : "", value_show(pool, field->value));
        shown[count++] = field->value;
    }
    if (field_is_read_digest(&(Field){.name = name}))
        failure_append(". Their steps read different values, which `megaaot inspect` shows");
    return STATUS_INVALID;
}

static Status add_missing(Pool *pool, const Field *fields, size_t count, Identity *identity) {
    for (size_t i = 0; i < count; i++)
        if (!field_find(identity->fields, identity->field_count, fields[i].name))
            APPEND(pool, identity->fields, identity->field_count, fields[i]);
    return STATUS_OK;
}

bool identity_has_values(const Identity *identity, const Identity *chosen) {
    for (size_t i = 0; i < chosen->field_count; i++) {
        const Field *field =
            field_find(identity->fields, identity->field_count, chosen->fields[i].name);
        if (!field || !value_equal(field->value, chosen->fields[i].value)) return false;
    }
    return true;
}

static size_t count_matches(const Lock *lock, const Identity *chosen, size_t *last) {
    size_t count = 0;
    for (size_t i = 0; i < lock->bundle_count; i++) {
        if (!identity_has_values(&lock->bundles[i].identity, chosen)) continue;
        *last = i;
        count++;
    }
    return count;
}

typedef struct {
    char text[NAME_LENGTH_MAX + sizeof SIZE_DIM_SUFFIX];
} SizeDim;

static SizeDim size_dim(const Membership *member) {
    SizeDim name;
    snprintf(name.text, sizeof name.text, "%s" SIZE_DIM_SUFFIX, member->name);
    return name;
}

Status request_check_sizes(const megaaot_request *request, const Identity *identity) {
    for (size_t i = 0; i < request->communicators.count; i++) {
        const Membership *member = &request->communicators.items[i];
        const Field *field =
            field_find(identity->fields, identity->field_count, size_dim(member).text);
        if (field && field->kind == FIELD_DIM && field->value.integer != member->communicator->size)
            return FAILURE(STATUS_INVALID,
                           "%s is %lld, and the communicator '%s' has %d rank%s; start that many, "
                           "or let a lock file's request fill the dim in",
                           field->name, (long long)field->value.integer, member->name,
                           member->communicator->size, member->communicator->size > 1 ? "s" : "");
    }
    return STATUS_OK;
}

static Status add_sizes(const megaaot_request *request, Pool *pool, Identity *identity) {
    for (size_t i = 0; request->lock && i < request->communicators.count; i++) {
        const Membership *member = &request->communicators.items[i];
        const Field *known;
        if (lock_field(request->lock, size_dim(member).text, &known) || known->kind != FIELD_DIM)
            continue;
        TRY(add_missing(pool,
                        &(Field){FIELD_DIM, known->name, value_int(member->communicator->size)}, 1,
                        identity));
    }
    return request_check_sizes(request, identity);
}

static Status add_reader(const megaaot_request *request, Pool *pool, Wanted *wanted) {
    for (size_t i = 0; i < request->identity.field_count; i++)
        if (field_is_read_digest(&request->identity.fields[i]))
            return FAILURE(STATUS_INVALID, "'%s' comes from the request's reader; don't set it",
                           request->identity.fields[i].name);
    NEW(pool, wanted->reader, 1);
    *wanted->reader = (ListReader){.request = request, .pool = pool};
    return STATUS_OK;
}

Status request_wanted(const megaaot_request *request, Pool *pool, Wanted *wanted) {
    TRY(request_usable(request));
    const Lock *lock = request->lock;
    *wanted = (Wanted){.identity = {.name = request->identity.name,
                                    .revision = request->identity.revision,
                                    .target = request->identity.target},
                       .key = request->key,
                       .lock = lock};
    Identity *identity = &wanted->identity;
    for (size_t i = 0; i < request->identity.field_count; i++)
        APPEND(pool, identity->fields, identity->field_count, request->identity.fields[i]);
    TRY(add_sizes(request, pool, identity));
    if (request->read) return add_reader(request, pool, wanted);
    if (!lock) return STATUS_OK;
    // A recording has hundreds of values, so the few that tell it from the others select the rest.
    size_t match = 0;
    const size_t match_count = count_matches(lock, identity, &match);
    if (match_count == 1) {
        const Identity *only = &lock->bundles[match].identity;
        return add_missing(pool, only->fields, only->field_count, identity);
    }
    TRY(add_missing(pool, lock->defaults, lock->default_count, identity));
    const Identity *first = &lock->bundles[0].identity;
    // A read list's digests are asked for last, since a dim or a config value usually decides them.
    const char *digest = NULL;
    for (size_t i = 0; i < first->field_count; i++) {
        const Field *field = &first->fields[i];
        if (field_find(identity->fields, identity->field_count, field->name)) continue;
        if (!field_is_read_digest(field)) return ask_to_choose(pool, lock, field->name);
        digest = field->name;
    }
    return digest && match_count ? ask_to_choose(pool, lock, digest) : STATUS_OK;
}
