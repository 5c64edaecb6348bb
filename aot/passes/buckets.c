#include "aot/passes/buckets.h"

#include "base/round.h"

typedef struct {
    Bucket bucket;
    size_t last_member;
    uint32_t number;
} Filling;

static bool has_room(BucketRules rules, const Bucket *bucket, uint64_t bytes) {
    if (rules.closing == CLOSE_AFTER) return bucket->bytes < rules.cap;
    return round_up(bucket->bytes, rules.alignment) + bytes <= rules.cap;
}

Status buckets_pack(Pool *pool, BucketRules rules, BucketMember *members, size_t member_count,
                    Bucket **buckets, size_t *bucket_count) {
    Filling *fillings, *newest[TYPE_COUNT] = {0};
    size_t count = 0;
    NEW(pool, fillings, member_count);
    for (size_t i = 0; i < member_count; i++) {
        BucketMember *member = &members[i];
        Filling *filling = newest[member->type];
        if (!filling || !has_room(rules, &filling->bucket, member->bytes))
            filling = newest[member->type] = &fillings[count++];
        member->bucket = (uint32_t)(filling - fillings);
        member->offset = round_up(filling->bucket.bytes, rules.alignment);
        filling->bucket = (Bucket){member->type, member->offset + member->bytes};
        filling->last_member = i;
    }
    // Number them as they fill, not as they open, or a rare type's bucket would delay all the later
    // ones.
    NEW(pool, *buckets, count);
    *bucket_count = 0;
    for (size_t i = 0; i < member_count; i++) {
        Filling *filling = &fillings[members[i].bucket];
        if (filling->last_member != i) continue;
        filling->number = (uint32_t)*bucket_count;
        (*buckets)[(*bucket_count)++] = filling->bucket;
    }
    for (size_t i = 0; i < member_count; i++)
        members[i].bucket = fillings[members[i].bucket].number;
    return STATUS_OK;
}

size_t buckets_launchable(const size_t *pending, size_t bucket_count, size_t launched) {
    while (launched < bucket_count && pending[launched] == 0) launched++;
    return launched;
}
