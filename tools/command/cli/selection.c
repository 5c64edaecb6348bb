#include "tools/command/cli/selection.h"

#include <unistd.h>

#include "base/file.h"
#include "tools/command/cli/output.h"

static bool is_key(const char *operand, Digest *key) {
    return digest_parse(operand, key) && !file_is_regular(operand);
}

Status request_operand(const Invocation *call, const char *operand, megaaot_request **request) {
    Digest key;
    *request = NULL;
    if (is_key(operand, &key))
        TRY(request_from_key(key, request));
    else
        TRY((Status)megaaot_request_from_lock(operand, request));
    (*request)->settings = call->settings;
    (*request)->notice = print_warning;
    for (size_t i = 0; option_at(call, "set", i); i++)
        TRY(about_option("set", request_assign(*request, option_at(call, "set", i))));
    return STATUS_OK;
}

// Whether this is the one of the lock's bundles with its values that a device would load.
static Status is_loaded_on(const Lock *lock, const LockedBundle *bundle, Target arch,
                           bool *is_loaded) {
    Wanted wanted = {.identity = bundle->identity,
                     .lock = lock,
                     .device_sm = arch.kind == TARGET_PLAIN ? arch.sm : 0};
    wanted.identity.target = arch;
    Digest keys[TARGET_CHOICES_MAX];
    LOCAL_POOL(pool);
    TRY(wanted_keys(&pool, &wanted, keys, &(size_t){0}));
    *is_loaded = lock_find(lock, keys[0]) == bundle || target_equal(bundle->identity.target, arch);
    return STATUS_OK;
}

static Status visit_once(Visit *visit, void *context, const Wanted *wanted) {
    LOCAL_POOL(pool);
    return visit(context, &pool, wanted);
}

typedef struct {
    Pool *pool;
    const Lock *lock;
    const Identity *chosen; // only its fields
    const Target *arch;     // NULL for any
    Visit *visit;
    void *context;
} Selection;

static Status visit_listed(const Selection *selection, bool *any) {
    const Lock *lock = selection->lock;
    for (size_t i = 0; i < lock->bundle_count; i++) {
        const LockedBundle *bundle = &lock->bundles[i];
        bool is_chosen = identity_has_values(&bundle->identity, selection->chosen);
        if (is_chosen && selection->arch)
            TRY(is_loaded_on(lock, bundle, *selection->arch, &is_chosen));
        if (is_chosen)
            TRY(visit_once(selection->visit, selection->context,
                           &(Wanted){.identity = bundle->identity, .lock = lock}));
        *any |= is_chosen;
    }
    return STATUS_OK;
}

static Status with_choices(const Selection *selection, Identity listed, Wanted *wanted) {
    const Identity *chosen = selection->chosen;
    const Target *arch = selection->arch;
    *wanted = (Wanted){.identity = {.name = listed.name,
                                    .revision = listed.revision,
                                    .target = arch ? *arch : listed.target},
                       .lock = selection->lock,
                       .device_sm = arch && arch->kind == TARGET_PLAIN ? arch->sm : 0};
    Identity *identity = &wanted->identity;
    for (size_t i = 0; i < listed.field_count; i++) {
        const Field *set = field_find(chosen->fields, chosen->field_count, listed.fields[i].name);
        APPEND(selection->pool, identity->fields, identity->field_count,
               set ? *set : listed.fields[i]);
    }
    for (size_t i = 0; i < chosen->field_count; i++)
        if (!field_find(listed.fields, listed.field_count, chosen->fields[i].name))
            APPEND(selection->pool, identity->fields, identity->field_count, chosen->fields[i]);
    return STATUS_OK;
}

// Another build of the revision may have stored these. If not, the lookup explains the miss.
static Status visit_unlisted(const Selection *selection) {
    DigestMap seen = {.pool = selection->pool};
    for (size_t i = 0; i < selection->lock->bundle_count; i++) {
        Wanted wanted;
        Key key;
        TRY(with_choices(selection, selection->lock->bundles[i].identity, &wanted));
        TRY(key_make(selection->pool, &wanted.identity, &key));
        if (digest_map_find(&seen, key.digest)) continue;
        TRY(digest_map_put(&seen, key.digest, i));
        TRY(visit_once(selection->visit, selection->context, &wanted));
    }
    return STATUS_OK;
}

static Status visit_all(const Invocation *call, megaaot_request *request, Visit *visit,
                        void *context) {
    const char *arch_name = option_value(call, "arch");
    if (!request->lock) {
        Wanted wanted;
        if (arch_name)
            return FAILURE(STATUS_INVALID,
                           "a key names one bundle, so --arch works only with a lock file");
        TRY(request_wanted(request, call->pool, &wanted));
        return visit_once(visit, context, &wanted);
    }
    Target arch;
    if (arch_name) TRY(about_option("arch", target_parse(arch_name, &arch)));
    const Selection selection = {
        call->pool, request->lock, &request->identity, arch_name ? &arch : NULL, visit, context};
    bool any = false;
    TRY(visit_listed(&selection, &any));
    return any ? STATUS_OK : visit_unlisted(&selection);
}

Status select_bundles(const Invocation *call, const char *operand, Visit *visit, void *context) {
    const char **programs = &operand;
    size_t count = 1;
    // A pipe can be read only once, so it has to hold one program.
    const bool is_pipe = access(operand, F_OK) == 0 && !file_is_regular(operand);
    if (!is_pipe && !is_key(operand, &(Digest){0}))
        TRY(lock_programs(call->pool, operand, &programs, &count));
    Status status = STATUS_OK;
    for (size_t i = 0; i < count && !status; i++) {
        megaaot_request *request;
        status = request_operand(call, programs[i], &request);
        if (!status) status = visit_all(call, request, visit, context);
        megaaot_request_free(request);
    }
    return status;
}

const char *identity_show(Pool *pool, Digest key, const Identity *identity, uint64_t stored_bytes) {
    Text text = {.pool = pool};
    text_format(&text, "%s  %-7s %9s  %s", digest_hex(key).text, target_name(identity->target).text,
                stored_bytes ? show_size(stored_bytes).text : "-",
                fields_show(pool, identity->fields, identity->field_count));
    return text_string(&text);
}
