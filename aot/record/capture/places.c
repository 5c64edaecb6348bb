#include "aot/record/capture/places.h"

#include "aot/record/capture/kernel_node.h"

static Status list_nodes(Pool *pool, const Driver *driver, Place *place) {
    TRY(CUDA(driver, cuGraphGetNodes, place->live, NULL, &place->node_count));
    NEW(pool, place->nodes, place->node_count);
    if (place->node_count == 0) return STATUS_OK;
    return CUDA(driver, cuGraphGetNodes, place->live, place->nodes, &place->node_count);
}

Status place_note(Pool *pool, const Driver *driver, CUstream stream, Place *place) {
    CUstreamCaptureStatus state;
    const CUgraphNode *tail;
    const CUgraphEdgeData *edges;
    size_t tail_count;
    TRY(CUDA(driver, cuStreamGetCaptureInfo, stream, &state, NULL, &place->live, &tail, &edges,
             &tail_count));
    return list_nodes(pool, driver, place);
}

Status places_number_nodes(const Driver *driver, CUgraph live, DigestMap *index_of) {
    Place end = {.live = live};
    TRY(list_nodes(index_of->pool, driver, &end));
    for (size_t i = 0; i < end.node_count; i++)
        TRY(digest_map_put(index_of, digest_of_handle(end.nodes[i]), i));
    return STATUS_OK;
}

// The driver lists nodes in the order in which they were made, and a plan keeps that order.
Status place_position(const DigestMap *index_of, const Place *place, uint32_t *position) {
    size_t count = 0, end = 0;
    for (size_t i = 0; i < place->node_count; i++) {
        const size_t *index = digest_map_find(index_of, digest_of_handle(place->nodes[i]));
        count += index != NULL;
        if (index && *index >= end) end = *index + 1;
    }
    *position = (uint32_t)count;
    if (end == count) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "this driver doesn't list a graph's nodes in the order of their capture, so a "
                   "cut or a stop can't be placed; upgrade megaaot");
}
