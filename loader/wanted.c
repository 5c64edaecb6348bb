#include "loader/wanted.h"

#include <stdio.h>
#include <string.h>

#include "bundle/collective.h"
#include "loader/request.h"
#include "runtime/communicator.h"

static Status ask_to_choose(Pool *pool, const Lock *lock, const char *name) {
    enum { SHOWN_MAX = 16 };
    Value shown[SHOWN_MAX];
    size_t count = 0;
    failure_set(0, "%s has bundles for several values of '%s'; set it to one of", lock->path, name);
    for (size_t i = 0; i < lock->bundle_count && count < SHOWN_MAX; i++) {
        const Field *field = identity_field(&lock->bundles[i].identity, name);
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
        if (!identity_field(identity, fields[i].name))
            APPEND(pool, identity->fields, identity->field_count, fields[i]);
    return STATUS_OK;
}

bool identity_has_values(const Identity *identity, const Identity *chosen) {
    for (size_t i = 0; i < chosen->field_count; i++) {
        const Field *field = identity_field(identity, chosen->fields[i].name);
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
} DimName;

static DimName dim_name(const Membership *member, const char *suffix) {
    DimName name;
    snprintf(name.text, sizeof name.text, "%s%s", member->name, suffix);
    return name;
}

static const Field *find_dim(const Identity *identity, const Membership *member,
                             const char *suffix) {
    const Field *field = identity_field(identity, dim_name(member, suffix).text);
    return field && field->kind == FIELD_DIM ? field : NULL;
}

const Field *identity_rank_dim(const Identity *identity, const Membership *member) {
    return find_dim(identity, member, RANK_DIM_SUFFIX);
}

Status identity_check_ranks(const Identity *identity, const Communicators *communicators) {
    for (size_t i = 0; i < communicators->count; i++) {
        const Membership *member = &communicators->items[i];
        const int size = member->communicator->seen.size, rank = member->communicator->seen.rank;
        const Field *field = find_dim(identity, member, SIZE_DIM_SUFFIX);
        if (field && field->value.integer != size)
            return FAILURE(STATUS_INVALID,
                           "%s is %lld, and the communicator '%s' has %d rank%s; start that many, "
                           "or let a lock file's request fill the dim in",
                           field->name, (long long)field->value.integer, member->name, size,
                           size > 1 ? "s" : "");
        field = identity_rank_dim(identity, member);
        if (field && field->value.integer != rank)
            return FAILURE(STATUS_INVALID,
                           "%s is %lld, and this is rank %d of '%s'; a rank can't run another's "
                           "bundle, so set the dim to its own number",
                           field->name, (long long)field->value.integer, rank, member->name);
    }
    return STATUS_OK;
}

// Fills in a communicator's dim, if the lock file has it.
static Status add_dim(const Lock *lock, Pool *pool, DimName name, int value, Identity *identity) {
    const Field *known;
    if (lock_field(lock, name.text, &known) || known->kind != FIELD_DIM) return STATUS_OK;
    return add_missing(pool, &(Field){FIELD_DIM, known->name, value_int(value)}, 1, identity);
}

static Status add_ranks(const megaaot_request *request, Pool *pool, Identity *identity) {
    for (size_t i = 0; request->lock && i < request->communicators.count; i++) {
        const Membership *member = &request->communicators.items[i];
        TRY(add_dim(request->lock, pool, dim_name(member, SIZE_DIM_SUFFIX),
                    member->communicator->seen.size, identity));
        TRY(add_dim(request->lock, pool, dim_name(member, RANK_DIM_SUFFIX),
                    member->communicator->seen.rank, identity));
    }
    return identity_check_ranks(identity, &request->communicators);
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
    TRY(add_ranks(request, pool, identity));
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
        if (identity_field(identity, field->name)) continue;
        if (!field_is_read_digest(field)) return ask_to_choose(pool, lock, field->name);
        digest = field->name;
    }
    return digest && match_count ? ask_to_choose(pool, lock, digest) : STATUS_OK;
}

void events_scope(Events *events, const char *program, Digest key) {
    events->program = program;
    memcpy(events->key, digest_hex(key).text, sizeof events->key);
}

static Status judge(void *context, Pool *pool, const Hit *hit) {
    Found *found = context;
    const Digest key = hit->entry.key.digest;
    const LockedBundle *locked = lock_find(found->lock, key);
    if (locked && locked->content_is_known && !digest_equal(locked->content, hit->entry.content))
        return FAILURE(STATUS_CORRUPT, "its content is %s, and %s expects %s",
                       digest_hex(hit->entry.content).text, found->lock->path,
                       digest_hex(locked->content).text);
    TRY(bundle_open(pool, key, hit->parts, hit->entry.part_count, &found->bundle));
    return reads_check(&found->bundle);
}

Judge lookup_judge(Found *found) { return (Judge){judge, found}; }

Status wanted_keys(Pool *pool, const Wanted *wanted, Digest keys[TARGET_CHOICES_MAX],
                   size_t *count) {
    Target targets[TARGET_CHOICES_MAX] = {wanted->identity.target};
    keys[0] = wanted->key;
    *count = 1;
    if (!wanted->identity.name) return STATUS_OK;
    if (wanted->device_sm) *count = target_choices(wanted->device_sm, targets);
    if (*count == 0)
        return FAILURE(STATUS_ENVIRONMENT,
                       "this GPU is sm_%u, and megaaot has no target that runs on it; it needs "
                       "sm_80 to sm_121",
                       wanted->device_sm);
    for (size_t i = 0; i < *count; i++) {
        Identity identity = wanted->identity;
        identity.target = targets[i];
        Key key;
        TRY(key_make(pool, &identity, &key));
        keys[i] = key.digest;
        // The lock settles it, so that what a rank runs never depends on what its node has cached.
        if (!lock_find(wanted->lock, key.digest)) continue;
        keys[0] = key.digest;
        *count = 1;
    }
    return STATUS_OK;
}
