#include "cache/lmdb/pages.h"

#include <string.h>

#include "cache/lmdb/page_layout.h"

#define LMDB_MAGIC 0xbeefc0de

// A leaf of the main tree whose check has been put off.
typedef struct {
    uint64_t number;
    Bytes separator; // none of its keys is lower; empty for the first leaf
    bool is_checked;
} Leaf;

typedef struct PageCheck {
    Bytes file;
    size_t page_size;
    Meta meta;
    bool *taken; // for each page
    uint64_t taken_count;
    bool in_free_tree;
    Counts counts; // of the tree that is being walked
    Bytes previous_key;
    bool previous_is_separator;
    RowVisitor *visit_row;
    void *context;
    Leaf *leaves; // in order; NULL if each is checked as it is met
    bool is_complete, is_damaged;
} Walk;

typedef struct {
    NodeHeader header;
    Bytes key;
    uint64_t low_bits; // a leaf's size of value, or the low bits of a branch's page number
    size_t at, end;    // in the page
} Node;

static uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

// Marks pages as used. Fails if one is out of range, or already used.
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

// The page must lie within the file.
static const uint8_t *open_page(const Walk *walk, uint64_t number, uint16_t flags,
                                PageHeader *header) {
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
        order = compare_keys(key, previous);
    }
    const bool follows = order > 0 || (order == 0 && walk->previous_is_separator && !is_separator);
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

static bool check_value(Walk *walk, const Node *node) {
    Bytes value = {node->key.data + node->key.size, node->low_bits};
    if (node->header.flags == NODE_OVERFLOWS) {
        PageHeader header;
        const uint64_t number = word_at(value.data);
        const uint8_t *page =
            take_written(walk, number, 1) ? open_page(walk, number, PAGE_OVERFLOW, &header) : NULL;
        if (!page) return false;
        const uint64_t count = header.lower | (uint64_t)header.upper << 16;
        if (count * walk->page_size < sizeof header + value.size) return false;
        if (count > 1 && !take_written(walk, number + 1, count - 1)) return false;
        walk->counts.overflows += count;
        value.data = page + sizeof header;
    } else if (node->header.flags) {
        return false;
    }
    walk->counts.rows++;
    return !walk->in_free_tree || check_free_list(walk, value);
}

static bool visit_node(const Walk *walk, const Node *node) {
    const bool is_database = node->header.flags == NODE_DATABASE && node->low_bits == sizeof(Tree);
    return walk->in_free_tree || !walk->visit_row ||
           walk->visit_row(node->key, node->low_bits, is_database, walk->context);
}

// `slot` is the place in the page of the node's offset. Fails if the node leaves the page.
static bool read_node(const Walk *walk, const uint8_t *page, size_t slot, bool leaf, Node *node) {
    *node = (Node){.at = page[slot] | (size_t)page[slot + 1] << 8};
    if (node->at % 2 || node->at + sizeof node->header > walk->page_size) return false;
    memcpy(&node->header, page + node->at, sizeof node->header);
    node->key = (Bytes){page + node->at + sizeof node->header, node->header.key_size};
    node->low_bits = node->header.low | (uint64_t)node->header.high << 16;
    size_t size = sizeof node->header + node->key.size;
    if (leaf) size += node->header.flags == NODE_OVERFLOWS ? sizeof(uint64_t) : node->low_bits;
    node->end = node->at + size + size % 2;
    return node->key.size <= KEY_BYTES_MAX && node->end <= walk->page_size;
}

static void toggle(uint64_t *edges, size_t at) { edges[at / 128] ^= UINT64_C(1) << at / 2 % 64; }

// The nodes must fill the end of the page exactly, since LMDB moves them about by their sizes. They
// do if their sizes add up, and each one's edges meet a neighbour's.
static bool is_well_formed(const Walk *walk, const uint8_t *page, PageHeader header) {
    if (header.lower % 2 || header.upper % 2 || header.lower < sizeof header + 2 ||
        header.lower > header.upper || header.upper > walk->page_size)
        return false;
    uint64_t edges[PAGE_BYTES_MAX / 128 + 1], unmatched = 0;
    const size_t words = walk->page_size / 128 + 1;
    memset(edges, 0, words * sizeof *edges);
    toggle(edges, header.upper);
    toggle(edges, walk->page_size);
    size_t used = 0;
    for (size_t slot = sizeof header; slot < header.lower; slot += 2) {
        Node node;
        if (!read_node(walk, page, slot, header.flags == PAGE_LEAF, &node)) return false;
        toggle(edges, node.at);
        toggle(edges, node.end);
        used += node.end - node.at;
    }
    for (size_t i = 0; i < words; i++) unmatched |= edges[i];
    return !unmatched && used == walk->page_size - header.upper;
}

static bool check_leaf(Walk *walk, uint64_t number) {
    PageHeader header;
    const uint8_t *page = open_page(walk, number, PAGE_LEAF, &header);
    if (!page || !is_well_formed(walk, page, header)) return false;
    for (size_t slot = sizeof header; slot < header.lower; slot += 2) {
        Node node;
        if (!read_node(walk, page, slot, true, &node) || !key_follows(walk, node.key, false) ||
            !visit_node(walk, &node) || !check_value(walk, &node))
            return false;
    }
    return true;
}

static bool check_or_defer_leaf(Walk *walk, uint64_t number) {
    const uint64_t index = walk->counts.leaves++;
    if (walk->in_free_tree || !walk->leaves) return check_leaf(walk, number);
    if (index >= walk->meta.main.counts.leaves) return false;
    walk->leaves[index] = (Leaf){number, walk->previous_key, false};
    return true;
}

static bool check_page(Walk *walk, uint64_t number, int depth) {
    if (!take_written(walk, number, 1)) return false;
    if (depth == 1) return check_or_defer_leaf(walk, number);
    PageHeader header;
    const uint8_t *page = open_page(walk, number, PAGE_BRANCH, &header);
    if (!page || !is_well_formed(walk, page, header)) return false;
    if (!walk->in_free_tree && header.lower < sizeof header + 4) return false;
    walk->counts.branches++;
    for (size_t slot = sizeof header; slot < header.lower; slot += 2) {
        Node node;
        if (!read_node(walk, page, slot, false, &node)) return false;
        // A branch's first key is never read.
        if (slot > sizeof header && !key_follows(walk, node.key, true)) return false;
        if (!check_page(walk, node.low_bits | (uint64_t)node.header.flags << 32, depth - 1))
            return false;
    }
    return true;
}

static bool check_tree(Walk *walk, const Tree *tree) {
    walk->in_free_tree = tree == &walk->meta.free;
    walk->previous_key = (Bytes){0};
    walk->counts = (Counts){0};
    return tree->root == UINT64_MAX ? tree->depth == 0
                                    : tree->depth >= 1 && tree->depth <= DEPTH_MAX &&
                                          check_page(walk, tree->root, tree->depth);
}

static bool counts_match(const Walk *walk, const Tree *tree) {
    return memcmp(&walk->counts, &tree->counts, sizeof(Counts)) == 0;
}

static bool is_page_size(uint32_t size) {
    return size >= PAGE_BYTES_MIN && size <= PAGE_BYTES_MAX && !(size & (size - 1));
}

static bool copy_meta(Bytes file, size_t offset, Meta *meta) {
    if (file.size < offset + sizeof *meta) return false;
    memcpy(meta, file.data + offset, sizeof *meta);
    return meta->header.flags == PAGE_META && meta->magic == LMDB_MAGIC;
}

static bool has_own_format(const Meta *meta) {
    return meta->version == 1 && !meta->address && is_page_size(meta->free.page_size) &&
           (meta->free.flags & ~NO_SUBDIRECTORY) == INTEGER_KEYS && meta->main.flags == 0;
}

static bool read_meta(Bytes file, size_t offset, Meta *meta) {
    return copy_meta(file, offset, meta) && has_own_format(meta) && meta->transaction < INT64_MAX;
}

static Status damaged(const Walk *walk) {
    const bool is_whole = walk->meta.last_page < walk->file.size / walk->page_size;
    return FAILURE(STATUS_CORRUPT, is_whole ? "its pages are damaged" : "it is cut short");
}

static Status start_walk(Pool *pool, Walk *walk) {
    const Bytes file = walk->file;
    if (file.size == 0) return FAILURE(STATUS_CORRUPT, "it is empty");
    Meta metas[2];
    if (!read_meta(file, 0, &metas[0]) || !read_meta(file, metas[0].free.page_size, &metas[1]) ||
        metas[0].free.page_size != metas[1].free.page_size)
        return FAILURE(STATUS_CORRUPT, "it has no valid LMDB header");
    const size_t newest = metas[0].transaction < metas[1].transaction;
    walk->page_size = metas[0].free.page_size;
    walk->meta = metas[newest];
    const uint64_t last_page = walk->meta.last_page, transaction = walk->meta.transaction;
    if (transaction % 2 != newest ||
        transaction - metas[!newest].transaction != (transaction > 0) || last_page < 1)
        return FAILURE(STATUS_CORRUPT, "it has no valid LMDB header");
    // Even a free page takes a word of the file.
    if (last_page > file.size / sizeof(uint64_t)) return damaged(walk);
    NEW(pool, walk->taken, last_page + 1);
    return STATUS_OK;
}

Status pages_check(Bytes file) { return pages_visit_rows(file, NULL, NULL); }

Status pages_visit_rows(Bytes file, RowVisitor *visit_row, void *context) {
    LOCAL_POOL(pool);
    Walk walk = {.file = file, .visit_row = visit_row, .context = context};
    const Meta *meta = &walk.meta;
    TRY(start_walk(&pool, &walk));
    const bool is_whole = check_tree(&walk, &meta->main) && counts_match(&walk, &meta->main) &&
                          check_tree(&walk, &meta->free) && counts_match(&walk, &meta->free) &&
                          walk.taken_count == meta->last_page - 1;
    return is_whole ? STATUS_OK : damaged(&walk);
}

// What the first header says, or else the usual one.
static size_t likely_page_size(Bytes file) {
    Meta meta;
    return copy_meta(file, 0, &meta) && is_page_size(meta.free.page_size) ? meta.free.page_size
                                                                          : PAGE_BYTES_MIN;
}

void pages_scan_leaves(Bytes file, RowVisitor *visit_row, void *context) {
    const Walk walk = {.file = file,
                       .page_size = likely_page_size(file),
                       .visit_row = visit_row,
                       .context = context};
    const size_t size = file.size < SCANNED_BYTES_MAX ? file.size : SCANNED_BYTES_MAX;
    for (uint64_t number = 2; number < size / walk.page_size; number++) {
        PageHeader header;
        const uint8_t *page = open_page(&walk, number, PAGE_LEAF, &header);
        if (!page || !is_well_formed(&walk, page, header)) continue;
        for (size_t slot = sizeof header; slot < header.lower; slot += 2) {
            Node node;
            if (!read_node(&walk, page, slot, true, &node) || !visit_node(&walk, &node)) return;
        }
    }
}

bool pages_have_other_format(Bytes file) {
    Meta meta;
    return (copy_meta(file, 0, &meta) && !has_own_format(&meta)) ||
           (copy_meta(file, likely_page_size(file), &meta) && !has_own_format(&meta));
}

Status pages_begin(Pool *pool, Bytes file, PageCheck **check) {
    Walk *walk;
    NEW(pool, walk, 1);
    walk->file = file;
    TRY(start_walk(pool, walk));
    const Meta *meta = &walk->meta;
    const Counts *claimed = &meta->main.counts;
    if (claimed->leaves > file.size / walk->page_size) return damaged(walk);
    NEW(pool, walk->leaves, claimed->leaves + 1);
    // The main tree goes last, so that the walk is left in it for the leaves.
    const bool sound = check_tree(walk, &meta->free) && counts_match(walk, &meta->free) &&
                       check_tree(walk, &meta->main) && walk->counts.leaves == claimed->leaves &&
                       walk->counts.branches == claimed->branches &&
                       meta->last_page - 1 - walk->taken_count == claimed->overflows;
    if (!sound) return damaged(walk);
    *check = walk;
    return STATUS_OK;
}

static void check_leaves(Walk *walk, size_t first, size_t count) {
    const size_t total = walk->counts.leaves;
    for (size_t i = first; i < total && i - first < count && !walk->is_damaged; i++) {
        Leaf *leaf = &walk->leaves[i];
        if (leaf->is_checked) continue;
        leaf->is_checked = true;
        walk->previous_key = leaf->separator;
        walk->previous_is_separator = true;
        walk->is_damaged = !check_leaf(walk, leaf->number) ||
                           (i + 1 < total && !key_follows(walk, leaf[1].separator, true));
    }
}

Status pages_check_leaves(PageCheck *check, Bytes key, size_t count) {
    size_t low = 0, high = check->counts.leaves;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(compare_keys(check->leaves[middle].separator, key) <= 0 ? &low : &high) = middle;
    }
    check_leaves(check, low, count);
    return check->is_damaged ? damaged(check) : STATUS_OK;
}

Status pages_check_rest(PageCheck *check) {
    if (!check->is_complete) check_leaves(check, 0, SIZE_MAX);
    check->is_complete = true;
    check->is_damaged |= !counts_match(check, &check->meta.main);
    return check->is_damaged ? damaged(check) : STATUS_OK;
}

bool pages_are_damaged(const PageCheck *check) { return check->is_damaged; }
