#include "cache/pages.h"

#include <stdbool.h>
#include <string.h>

#include "cache/page_layout.h"

typedef struct {
    Bytes file;
    size_t page_size;
    Meta meta;
    bool *taken; // for each page
    uint64_t taken_count;
    bool in_free_tree;
    Counts counts; // of the tree that is being walked
    Bytes previous_key;
    bool previous_is_separator;
    RowWitness *witness;
    void *context;
} Walk;

static uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

// No page may have two owners.
static bool take(Walk *walk, uint64_t first, uint64_t count) {
    if (first < 2 || first > walk->meta.last_page || count > walk->meta.last_page - first + 1)
        return false;
    for (uint64_t page = first; page < first + count; page++) {
        if (walk->taken[page]) return false;
        walk->taken[page] = true;
    }
    walk->taken_count += count;
    return true;
}

// LMDB doesn't write a page that it freed at once, so free pages, and only those, may lie past the
// end of a sound file.
static bool take_written(Walk *walk, uint64_t first, uint64_t count) {
    return take(walk, first, count) && first + count <= walk->file.size / walk->page_size;
}

static const uint8_t *open_page(Walk *walk, uint64_t number, uint16_t flags, PageHeader *header) {
    if (!take_written(walk, number, 1)) return NULL;
    const uint8_t *page = walk->file.data + number * walk->page_size;
    memcpy(header, page, sizeof *header);
    return header->number == number && header->flags == flags ? page : NULL;
}

static bool key_follows(Walk *walk, Bytes key, bool is_separator) {
    const Bytes previous = walk->previous_key;
    if (key.size == 0 || (walk->in_free_tree && key.size != sizeof(uint64_t))) return false;
    // The free tree's keys are the numbers of past transactions.
    if (walk->in_free_tree &&
        (word_at(key.data) == 0 || word_at(key.data) > walk->meta.transaction))
        return false;
    int order = 1;
    if (previous.data && walk->in_free_tree) {
        order = (word_at(key.data) > word_at(previous.data)) -
                (word_at(key.data) < word_at(previous.data));
    } else if (previous.data) {
        order =
            memcmp(key.data, previous.data, key.size < previous.size ? key.size : previous.size);
        if (order == 0) order = (int)key.size - (int)previous.size;
    }
    const bool follows = order > 0 || (order == 0 && walk->previous_is_separator);
    walk->previous_key = key;
    walk->previous_is_separator = is_separator;
    return follows;
}

// A count, then that many page numbers, falling.
static bool check_free_list(Walk *walk, Bytes list) {
    if (list.size < 8 || word_at(list.data) > list.size / 8 - 1) return false;
    for (uint64_t i = 1; i <= word_at(list.data); i++) {
        const uint64_t page = word_at(list.data + 8 * i);
        if (!take(walk, page, 1) || (i > 1 && page > word_at(list.data + 8 * (i - 1))))
            return false;
    }
    return true;
}

static bool check_value(Walk *walk, NodeHeader node, const uint8_t *data) {
    Bytes value = {data, node.low | (size_t)node.high << 16};
    if (node.flags == NODE_OVERFLOWS) {
        PageHeader header;
        const uint8_t *page = open_page(walk, word_at(data), PAGE_OVERFLOW, &header);
        if (!page) return false;
        const uint64_t count = header.lower | (uint64_t)header.upper << 16;
        if (count * walk->page_size < sizeof header + value.size) return false;
        if (count > 1 && !take_written(walk, header.number + 1, count - 1)) return false;
        walk->counts.overflows += count;
        value.data = page + sizeof header;
    } else if (node.flags) {
        return false;
    }
    walk->counts.rows++;
    return !walk->in_free_tree || check_free_list(walk, value);
}

static bool show_row(const Walk *walk, NodeHeader node, Bytes key) {
    const bool is_database = node.flags == NODE_DATABASE && node.low == sizeof(Tree) && !node.high;
    return walk->in_free_tree || !walk->witness || walk->witness(key, is_database, walk->context);
}

static bool check_page(Walk *walk, uint64_t number, int depth) {
    const bool leaf = depth == 1;
    PageHeader header;
    const uint8_t *page = open_page(walk, number, leaf ? PAGE_LEAF : PAGE_BRANCH, &header);
    if (!page || header.lower % 2 || header.lower > header.upper || header.upper > walk->page_size)
        return false;
    if (header.lower < sizeof header + (leaf || walk->in_free_tree ? 2 : 4)) return false;
    *(leaf ? &walk->counts.leaves : &walk->counts.branches) += 1;
    size_t used = 0;
    for (size_t slot = sizeof header; slot < header.lower; slot += 2) {
        const size_t at = page[slot] | (size_t)page[slot + 1] << 8;
        NodeHeader node;
        if (at % 2 || at < header.upper || at + sizeof node > walk->page_size) return false;
        memcpy(&node, page + at, sizeof node);
        const Bytes key = {page + at + sizeof node, node.key_size};
        const uint64_t low_bits = node.low | (uint64_t)node.high << 16;
        size_t size = sizeof node + key.size;
        if (leaf) size += node.flags == NODE_OVERFLOWS ? sizeof(uint64_t) : low_bits;
        if (key.size > KEY_BYTES_MAX || at + size > walk->page_size) return false;
        used += size + size % 2;
        // A branch's first key is never read.
        if ((leaf || slot > sizeof header) && !key_follows(walk, key, !leaf)) return false;
        if (leaf ? !show_row(walk, node, key) || !check_value(walk, node, key.data + key.size)
                 : !check_page(walk, low_bits | (uint64_t)node.flags << 32, depth - 1))
            return false;
    }
    return used == walk->page_size - header.upper;
}

static bool check_tree(Walk *walk, const Tree *tree) {
    walk->in_free_tree = tree == &walk->meta.free;
    walk->previous_key = (Bytes){0};
    walk->counts = (Counts){0};
    const bool sound = tree->root == UINT64_MAX ? tree->depth == 0
                                                : tree->depth >= 1 && tree->depth <= DEPTH_MAX &&
                                                      check_page(walk, tree->root, tree->depth);
    // Compacting works out where the root will be from the counts.
    return sound && memcmp(&walk->counts, &tree->counts, sizeof(Counts)) == 0;
}

static bool read_meta(Bytes file, size_t offset, Meta *meta) {
    if (file.size < offset + sizeof *meta) return false;
    memcpy(meta, file.data + offset, sizeof *meta);
    const uint32_t size = meta->free.page_size;
    return meta->header.flags == PAGE_META && meta->magic == 0xbeefc0de && meta->version == 1 &&
           !meta->address && size >= PAGE_BYTES_MIN && size <= PAGE_BYTES_MAX &&
           !(size & (size - 1)) && (meta->free.flags & ~NO_SUBDIRECTORY) == INTEGER_KEYS &&
           meta->main.flags == 0 && meta->transaction < INT64_MAX;
}

Status pages_check(Bytes file) { return pages_survey(file, NULL, NULL); }

Status pages_survey(Bytes file, RowWitness *witness, void *context) {
    if (file.size == 0) return FAILURE(STATUS_CORRUPT, "it is empty");
    Meta metas[2];
    if (!read_meta(file, 0, &metas[0]) || !read_meta(file, metas[0].free.page_size, &metas[1]) ||
        metas[0].free.page_size != metas[1].free.page_size)
        return FAILURE(STATUS_CORRUPT, "it has no valid LMDB header");
    const size_t newest = metas[0].transaction < metas[1].transaction;
    Walk walk = {.file = file,
                 .page_size = metas[0].free.page_size,
                 .meta = metas[newest],
                 .witness = witness,
                 .context = context};
    const uint64_t last_page = walk.meta.last_page, transaction = walk.meta.transaction;
    if (transaction % 2 != newest ||
        transaction - metas[!newest].transaction != (transaction > 0) || last_page < 1)
        return FAILURE(STATUS_CORRUPT, "it has no valid LMDB header");
    const char *damage =
        last_page < file.size / walk.page_size ? "its pages are damaged" : "it is cut short";
    // Even a free page takes a word of the file.
    if (last_page > file.size / sizeof(uint64_t)) return FAILURE(STATUS_CORRUPT, "%s", damage);
    Pool pool = {0};
    NEW(&pool, walk.taken, last_page + 1);
    const bool sound = check_tree(&walk, &walk.meta.main) && check_tree(&walk, &walk.meta.free) &&
                       walk.taken_count == last_page - 1;
    pool_free(&pool);
    return sound ? STATUS_OK : FAILURE(STATUS_CORRUPT, "%s", damage);
}
