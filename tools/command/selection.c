#include "tools/command/selection.h"

#include "base/file.h"
#include "tools/command/output.h"

Status request_operand(const Invocation *call, const char *operand, megaaot_request **request) {
    Digest key;
    *request = NULL;
    if (digest_parse(operand, &key) && !file_is_regular(operand))
        TRY(request_from_key(key, request));
    else
        TRY((Status)megaaot_request_from_lock(operand, request));
    (*request)->settings = call->settings;
    (*request)->notice = print_warning;
    for (size_t i = 0; option_at(call, "set", i); i++)
        TRY(about_option("set", request_assign(*request, option_at(call, "set", i))));
    return STATUS_OK;
}

static bool has_values(const Identity *identity, const Identity *chosen) {
    for (size_t i = 0; i < chosen->field_count; i++) {
        const Field *field =
            field_find(identity->fields, identity->field_count, chosen->fields[i].name);
        if (!field || !value_equal(field->value, chosen->fields[i].value)) return false;
    }
    return true;
}

// Whether this is the one of the lock's bundles with its values that a device would load.
static Status is_loaded_on(const Lock *lock, const LockedBundle *bundle, Target arch,
                           bool *is_loaded) {
    Target choices[TARGET_CHOICES_MAX] = {arch};
    const size_t count = arch.specific ? 1 : target_choices(arch.sm, choices);
    const LockedBundle *best = NULL;
    Pool pool = {0};
    Status status = STATUS_OK;
    for (size_t i = 0; i < count && !best && !status; i++) {
        Identity identity = bundle->identity;
        identity.target = choices[i];
        Key key;
        status = key_make(&pool, &identity, &key);
        if (!status) best = lock_find(lock, key.digest);
    }
    pool_free(&pool);
    *is_loaded = best == bundle || target_equal(bundle->identity.target, arch);
    return status;
}

static Status visit_once(Visit *visit, void *context, const Wanted *wanted) {
    Pool pool = {0};
    const Status status = visit(context, &pool, wanted);
    pool_free(&pool);
    return status;
}

static Status visit_all(const Invocation *call, megaaot_request *request, Visit *visit,
                        void *context) {
    const Lock *lock = request->lock;
    const char *arch_name = option_value(call, "arch");
    Target arch = lock ? lock->bundles[0].identity.target : (Target){0};
    if (arch_name && !lock)
        return FAILURE(STATUS_INVALID,
                       "a key names one bundle, so --arch works only with a lock file");
    if (arch_name) TRY(about_option("arch", target_parse(arch_name, &arch)));
    const Identity *like = NULL;
    bool any = false;
    for (size_t i = 0; lock && i < lock->bundle_count; i++) {
        const LockedBundle *bundle = &lock->bundles[i];
        bool is_chosen = has_values(&bundle->identity, &request->identity);
        if (is_chosen && !like) like = &bundle->identity;
        if (is_chosen && arch_name) TRY(is_loaded_on(lock, bundle, arch, &is_chosen));
        if (is_chosen)
            TRY(visit_once(visit, context, &(Wanted){.identity = bundle->identity, .lock = lock}));
        any |= is_chosen;
    }
    if (any) return STATUS_OK;
    Wanted wanted = {.identity = like ? *like : (Identity){0}, .lock = lock};
    if (!like) TRY(request_wanted(request, call->pool, &wanted));
    wanted.identity.target = arch;
    wanted.device_sm = arch_name && !arch.specific ? arch.sm : 0;
    return visit_once(visit, context, &wanted);
}

Status select_bundles(const Invocation *call, const char *operand, Visit *visit, void *context) {
    megaaot_request *request;
    Status status = request_operand(call, operand, &request);
    if (!status) status = visit_all(call, request, visit, context);
    megaaot_request_free(request);
    return status;
}

void identity_write_json(Json *json, Digest key, const Identity *identity) {
    json_string(json, "key", digest_hex(key).text);
    json_string(json, "arch", target_name(identity->target).text);
    fields_write_json(json, identity->fields, identity->field_count);
}

const char *identity_show(Pool *pool, Digest key, const Identity *identity, uint64_t stored_bytes) {
    Text text = {.pool = pool};
    text_format(&text, "%s  %-7s %9s  %s", digest_hex(key).text, target_name(identity->target).text,
                show_size(stored_bytes).text,
                fields_show(pool, identity->fields, identity->field_count));
    return text_string(&text);
}
