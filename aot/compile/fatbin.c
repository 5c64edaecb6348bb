// NVIDIA doesn't document the fatbin format. This reads what fatbinary writes in CUDA 12 and 13.
#include "aot/compile/fatbin.h"

#include <lz4.h>
#include <string.h>
#include <zstd.h>

#include "base/text.h"

#define MAGIC 0xba55ed50U

enum { KIND_CUBIN = 2, CUBIN_BYTES_MAX = 1 << 30 };
enum { FLAG_LZ4 = 0x2000, FLAG_ZSTD = 0x8000, FLAG_SPECIFIC = 0x100000, FLAG_FAMILY = 0x200000 };

typedef struct {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
} Header;

typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size; // with padding
    uint32_t packed_size, unused[2], sm, name[2];
    uint64_t flags, reserved, unpacked_size;
} Member;

static Status malformed(void) {
    return FAILURE(STATUS_INVALID, "it is not a whole fatbin; make one with nvcc -fatbin");
}

static bool skip(Bytes *rest, uint64_t size) {
    if (size > rest->size) return false;
    *rest = (Bytes){rest->data + size, rest->size - size};
    return true;
}

static Status unpack(Pool *pool, const Member *member, Bytes *body) {
    if (!(member->flags & (FLAG_LZ4 | FLAG_ZSTD))) return STATUS_OK;
    const size_t size = member->unpacked_size;
    if (member->packed_size > body->size || member->packed_size > INT32_MAX) return malformed();
    if (size > CUBIN_BYTES_MAX)
        return FAILURE(STATUS_INVALID,
                       "its cubin would unpack to %zu bytes, and the limit is 1 GiB; make a fatbin "
                       "of fewer kernels",
                       size);
    const Bytes packed = {body->data, member->packed_size};
    // The memory isn't zeroed, so a file that claims a huge size costs no pages.
    uint8_t *to = pool_resize(pool, NULL, size);
    NEED(to);
    *body = (Bytes){to, size};
    const size_t unpacked = member->flags & FLAG_LZ4
                                ? (size_t)LZ4_decompress_safe((const char *)packed.data, (char *)to,
                                                              (int)packed.size, (int)size)
                                : ZSTD_decompress(to, size, packed.data, packed.size);
    return unpacked == size ? STATUS_OK : malformed();
}

static Target target_of(const Member *member) {
    return (Target){member->sm, member->flags & FLAG_SPECIFIC ? TARGET_SPECIFIC
                                : member->flags & FLAG_FAMILY ? TARGET_FAMILY
                                                              : TARGET_PLAIN};
}

// How well a cubin suits the target: higher is better, and 0 is for one that can't be used. The
// latest architecture wins, and then the kind that uses the most of what the target asks for.
static uint64_t suitability(Target held, Target target) {
    if (!target_serves(held, target)) return 0;
    return (uint64_t)held.sm * (TARGET_KIND_COUNT + 1) +
           (held.kind <= target.kind ? held.kind + 1 : 0);
}

Status fatbin_extract(Pool *pool, Bytes fatbin, Target target, Bytes *cubin) {
    Header header = {0};
    if (fatbin.size >= sizeof header) memcpy(&header, fatbin.data, sizeof header);
    if (header.magic != MAGIC || !skip(&fatbin, header.header_size) || header.size > fatbin.size)
        return malformed();
    Text held = {.pool = pool};
    Member member, best = {0};
    uint64_t best_score = 0;
    for (Bytes rest = {fatbin.data, header.size}; rest.size;) {
        if (rest.size < sizeof member) return malformed();
        memcpy(&member, rest.data, sizeof member);
        if (member.header_size < sizeof member || !skip(&rest, member.header_size))
            return malformed();
        const Bytes body = {rest.data, member.size};
        if (!skip(&rest, member.size)) return malformed();
        if (member.kind != KIND_CUBIN) continue;
        const Target its = target_of(&member);
        text_format(&held, "%s%s", held.size ? ", " : "only ", target_name(its).text);
        if (suitability(its, target) <= best_score) continue;
        best_score = suitability(its, target);
        best = member;
        *cubin = body;
    }
    if (best_score) return unpack(pool, &best, cubin);
    return FAILURE(STATUS_INVALID,
                   "it has no machine code for %s (it has %s); change `arch`, or take its PTX out "
                   "with cuobjdump -xptx and name that as the source",
                   target_name(target).text, held.size ? text_string(&held) : "none");
}
