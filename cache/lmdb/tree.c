#include "cache/lmdb/tree.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "cache/lmdb/page_layout.h"

typedef struct {
    NodeHeader header;
    Bytes key;
    Bytes rest; // of the page, after the key
} TreeNode;

static Status damaged(TreeReader *reader) {
    reader->is_damaged = true;
    return FAILURE(STATUS_CORRUPT, "its pages are damaged");
}

static Status read_at(TreeReader *reader, uint64_t at, void *to, size_t size) {
    if (at > reader->file.size || size > reader->file.size - at) return damaged(reader);
    if (reader->file.data) {
        memcpy(to, reader->file.data + at, size);
        return STATUS_OK;
    }
    for (size_t done = 0; done < size;) {
        const ssize_t got =
            pread(reader->descriptor, (uint8_t *)to + done, size - done, (off_t)(at + done));
        if (got < 0) return SYSTEM_FAILURE(errno, "cannot read the database");
        if (got == 0) return damaged(reader);
        done += (size_t)got;
    }
    return STATUS_OK;
}

Status tree_open(TreeReader *reader) {
    Meta metas[2];
    TRY(read_at(reader, 0, &metas[0], sizeof(Meta)));
    reader->page_size = metas[0].free.page_size;
    if (reader->page_size < PAGE_BYTES_MIN || reader->page_size > PAGE_BYTES_MAX)
        return damaged(reader);
    TRY(read_at(reader, reader->page_size, &metas[1], sizeof(Meta)));
    const Tree *tree = &metas[metas[0].transaction < metas[1].transaction].main;
    reader->root = tree->root;
    reader->depth = tree->depth;
    return tree->depth > DEPTH_MAX || (tree->depth == 0) != (tree->root == UINT64_MAX)
               ? damaged(reader)
               : STATUS_OK;
}

static Status node_at(TreeReader *reader, const uint8_t *page, size_t index, TreeNode *node) {
    const uint8_t *slot = page + sizeof(PageHeader) + 2 * index;
    const size_t key_at = (slot[0] | (size_t)slot[1] << 8) + sizeof(NodeHeader);
    if (key_at > reader->page_size) return damaged(reader);
    memcpy(&node->header, page + key_at - sizeof(NodeHeader), sizeof(NodeHeader));
    const size_t end = key_at + node->header.key_size;
    if (end > reader->page_size) return damaged(reader);
    node->key = (Bytes){page + key_at, node->header.key_size};
    node->rest = (Bytes){page + end, reader->page_size - end};
    return STATUS_OK;
}

// Reads the page, and gives its last node whose key isn't above `key`, or else its first.
static Status search_page(TreeReader *reader, uint64_t number, uint16_t flags, Bytes key,
                          uint8_t *page, TreeNode *node) {
    PageHeader header;
    TRY(read_at(reader, number * reader->page_size, page, reader->page_size));
    memcpy(&header, page, sizeof header);
    if (header.number != number || header.flags != flags || header.lower < sizeof header + 2 ||
        header.lower > reader->page_size)
        return damaged(reader);
    size_t low = 0, high = (header.lower - sizeof header) / 2;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        TRY(node_at(reader, page, middle, node));
        *(compare_keys(node->key, key) <= 0 ? &low : &high) = middle;
    }
    return node_at(reader, page, low, node);
}

static Status copy_value(TreeReader *reader, Pool *pool, const TreeNode *node, Bytes *value) {
    const size_t size = node->header.low | (size_t)node->header.high << 16;
    const bool overflows = node->header.flags == NODE_OVERFLOWS;
    uint64_t number;
    if ((overflows ? sizeof number : size) > node->rest.size || size > reader->file.size)
        return damaged(reader);
    uint8_t *data = pool_resize(pool, NULL, size);
    NEED(data);
    *value = (Bytes){data, size};
    if (!overflows) {
        memcpy(data, node->rest.data, size);
        return STATUS_OK;
    }
    memcpy(&number, node->rest.data, sizeof number);
    return read_at(reader, number * reader->page_size + sizeof(PageHeader), data, size);
}

Status tree_get(TreeReader *reader, Pool *pool, Bytes key, Bytes *value) {
    uint8_t page[PAGE_BYTES_MAX];
    uint64_t number = reader->root;
    for (int depth = reader->depth; depth > 0; depth--) {
        TreeNode node;
        TRY(search_page(reader, number, depth == 1 ? PAGE_LEAF : PAGE_BRANCH, key, page, &node));
        if (depth == 1 && compare_keys(node.key, key) == 0)
            return copy_value(reader, pool, &node, value);
        number =
            node.header.low | (uint64_t)node.header.high << 16 | (uint64_t)node.header.flags << 32;
    }
    return FAILURE(STATUS_MISS, "it is not there");
}
