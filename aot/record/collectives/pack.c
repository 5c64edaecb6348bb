// Packs a caller's gradients into buckets, with the same code as the compiler.
#include "aot/passes/buckets.h"
#include "aot/record/state.h"
#include "loader/load.h"

static megaaot_gradient *gradient_at(megaaot_gradient *gradients, size_t size, size_t index) {
    return (megaaot_gradient *)((char *)gradients + index * size);
}

static Status pack(megaaot_gradient *gradients, size_t count, size_t size, BucketRules rules) {
    LOCAL_POOL(pool);
    BucketMember *members;
    Bucket *buckets;
    size_t bucket_count;
    NEW(&pool, members, count);
    for (size_t i = 0; i < count; i++) {
        const megaaot_gradient *gradient = gradient_at(gradients, size, i);
        TRY(find_word(type_names, "type", gradient->type, &members[i].type));
        if (gradient->bytes % type_size(members[i].type) || gradient->bytes > ARENA_AREA_BYTES)
            return FAILURE(STATUS_INVALID, "gradient %zu can't be %zu bytes of %s", i,
                           gradient->bytes, gradient->type);
        members[i].bytes = gradient->bytes;
    }
    TRY(buckets_pack(&pool, rules, members, count, &buckets, &bucket_count));
    for (size_t i = 0; i < count; i++) {
        gradient_at(gradients, size, i)->bucket = members[i].bucket;
        gradient_at(gradients, size, i)->offset = members[i].offset;
    }
    return STATUS_OK;
}

megaaot_status megaaot_pack_buckets(megaaot_gradient *gradients, size_t count, size_t gradient_size,
                                    size_t cap, size_t alignment, int close_after) {
    if (!gradients && count) return NULL_ARGUMENT();
    if (gradient_size < sizeof *gradients)
        return (megaaot_status)FAILURE(STATUS_INVALID,
                                       "gradient_size must be sizeof(megaaot_gradient)");
    if (alignment & (alignment - 1) || alignment > ARENA_PAGE_BYTES)
        return (megaaot_status)FAILURE(STATUS_INVALID,
                                       "the alignment must be 0, or a power of two up to 2 MiB");
    return (megaaot_status)pack(gradients, count, gradient_size,
                                (BucketRules){cap ? cap : BUCKET_CAP_DEFAULT,
                                              close_after ? CLOSE_AFTER : CLOSE_BEFORE,
                                              (uint32_t)alignment});
}
