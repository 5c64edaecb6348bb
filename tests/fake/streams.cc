// The fake driver's streams: work that waits, capture, and pinned memory.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "tests/fake/driver.h"

namespace {

bool is_idle(CUstream stream) {
    const FakeLock lock;
    return !fake_driver().queues.count(stream);
}

void await(const std::function<bool()> &is_done) {
    while (!is_done()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// Stands for the GPU, for as long as the stream has work.
void serve(CUstream stream) {
    await([stream] {
        const FakeLock lock;
        std::deque<FakeWork> &queue = fake_driver().queues[stream];
        while (!queue.empty() && (fake_driver().has_asserted || queue.front()())) queue.pop_front();
        return queue.empty() && fake_driver().queues.erase(stream);
    });
}

} // namespace

void fake_enqueue(CUstream stream, const FakeWork &work) {
    const FakeLock lock;
    const bool was_idle = is_idle(stream);
    if (fake_driver().has_asserted || (was_idle && work())) return;
    fake_driver().queues[stream].push_back(work);
    if (was_idle) std::thread(serve, stream).detach();
}

void fake_await(CUstream stream) {
    await([stream] { return is_idle(stream); });
}

void fake_await_all() {
    await([] {
        const FakeLock lock;
        return fake_driver().queues.empty();
    });
}

bool fake_capture(CUstream stream, CUgraphNode_st node) {
    const FakeLock lock;
    if (!stream || !stream->graph) return false;
    node.index = stream->graph->nodes.size();
    for (CUgraphNode from : stream->dependencies)
        stream->graph->edges.push_back({from->index, node.index, {}});
    stream->dependencies = {&stream->graph->nodes.emplace_back(node)};
    return true;
}

CUresult cuCtxSynchronize() {
    fake_await_all();
    FAKE_CALL();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    FAKE_CALL();
    *stream = &fake_driver().streams.emplace_back();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    fake_await(stream);
    FAKE_CALL();
    return fake_driver().has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

// Only an answer of "done" counts as a call, since the number of polls differs from run to run.
CUresult cuStreamQuery(CUstream stream) {
    if (!is_idle(stream)) return CUDA_ERROR_NOT_READY;
    FAKE_CALL();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    const FakeLock lock;
    fake_driver().misuses += stream->graph != nullptr;
    return fake_destroy(__func__, fake_driver().streams, stream);
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
    FAKE_CALL();
    fake_enqueue(stream, [=] {
        __atomic_store_n(reinterpret_cast<uint32_t *>(address), value, __ATOMIC_SEQ_CST);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned) {
    FAKE_CALL();
    *memory = fake_driver().pinned.emplace_back(size, 0xcd).data();
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory) {
    fake_await_all();
    const FakeCall call(__func__);
    auto &pinned = fake_driver().pinned;
    const size_t before = pinned.size();
    pinned.remove_if([memory](const std::vector<uint8_t> &held) { return held.data() == memory; });
    fake_driver().misuses += pinned.size() == before;
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    FAKE_CALL();
    fake_enqueue(stream, [=] {
        if (const uint8_t *bytes = fake_driver().bytes_at(from, size)) std::memcpy(to, bytes, size);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *,
                                     const CUgraphEdgeData *, size_t, CUstreamCaptureMode) {
    FAKE_CALL();
    *stream = {graph, {}};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    const FakeCall call(__func__);
    *graph = stream->graph;
    *stream = {};
    return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *state) {
    FAKE_CALL();
    *state =
        stream && stream->graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *state, cuuint64_t *,
                                CUgraph *graph, const CUgraphNode **dependencies,
                                const CUgraphEdgeData **, size_t *count) {
    FAKE_CALL();
    *state = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (graph) *graph = stream->graph;
    *dependencies = stream->dependencies.data();
    *count = stream->dependencies.size();
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes,
                                           const CUgraphEdgeData *, size_t count, unsigned flags) {
    FAKE_CALL();
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) stream->dependencies.clear();
    stream->dependencies.insert(stream->dependencies.end(), nodes, nodes + count);
    return CUDA_SUCCESS;
}
