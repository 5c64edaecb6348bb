#include "aot/compile/unit.h"

#include "base/codec.h"

// Raise this when a unit's result can change though nothing else in its key does.
enum { UNIT_VERSION = 6 };

Status unit_key(Pool *pool, const Toolkit *toolkit, const Unit *unit, Key *key) {
    Text text = {.pool = pool};
    text_format(&text, "compile %d\ncompiler %s\ntarget %s\nsources %s", UNIT_VERSION,
                toolkit->identity, target_name(unit->target).text,
                digest_hex(unit->sources->digest).text);
    for (size_t i = 0; i < unit->option_count + unit->entry_count; i++) {
        const bool is_option = i < unit->option_count;
        text_add(&text, is_option ? "\noption " : "\nentry ");
        value_write(&text, value_string(is_option ? unit->options[i]
                                                  : unit->entries[i - unit->option_count]));
    }
    TRY(text_to_string(&text, &key->text));
    key->digest = digest_of(bytes_of_string(key->text));
    return STATUS_OK;
}

static void code_entry(Codec *codec, CompiledEntry *entry) {
    codec_string(codec, &entry->symbol);
    prototype_code(codec, &entry->prototype);
    codec_u32(codec, &entry->shared);
}

static void code_result(Codec *codec, UnitResult *result) {
    codec_u32(codec, &result->outcome);
    codec_string(codec, &result->log);
    CODEC_LIST(codec, result->entries, result->entry_count, code_entry);
    codec_bytes(codec, &result->cubin);
}

Status unit_result_encode(Pool *pool, const UnitResult *result, Bytes *bytes) {
    UnitResult copy = *result;
    Codec codec = codec_writer(pool);
    code_result(&codec, &copy);
    return codec_written(&codec, bytes);
}

Status unit_result_decode(Pool *pool, Bytes bytes, UnitResult *result) {
    *result = (UnitResult){0};
    Codec codec = codec_reader(pool, bytes);
    code_result(&codec, result);
    return codec_read_all(&codec);
}
