#include "loader/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bundle/collective.h"
#include "bundle/read_values.h"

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
    if (request->prefetches) request->free_prefetches(request->prefetches);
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
    if (identity_field(&request->identity, name))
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

megaaot_status megaaot_request_roll_call(megaaot_request *request) {
    if (request) request->has_roll_call = true;
    return (megaaot_status)request_usable(request);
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

Status request_open_cache(const megaaot_request *request, Pool *pool, Events *events,
                          Cache *cache) {
    TRY(events_open(pool, &request->settings, events));
    events->callback = request->callback;
    events->user = request->user;
    events->notice = request->notice;
    events->program = request->identity.name;
    TRY(cache_open(pool, &request->settings, events, cache));
    const char *key = settings_get(&request->settings, SETTING_SIGNING_KEY);
    return key ? cache_sign_with(cache, pool, key) : STATUS_OK;
}
