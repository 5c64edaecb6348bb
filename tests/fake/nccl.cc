#include "tests/fake/nccl.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <random>

#include "tests/fake/driver.h"

extern "C" {
#include "runtime/nccl.h"
}

namespace {

constexpr int MOST_RANKS = 8, MOST_BYTES = 1 << 20, SYSTEM_ERROR = 2, REMOTE_ERROR = 6;
enum Kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST };

using Counters = std::atomic<long>[MOST_RANKS];
// The kind, the count, the type, and the reduction or the root.
using Shape = std::array<size_t, 4>;

// What the ranks of one communicator share.
struct Board {
    Counters pids, connected, posted, taken;
    Shape shapes[MOST_RANKS];
    uint8_t data[MOST_RANKS][MOST_BYTES];
};

std::string board_path(const std::string &name) {
    const char *directory = std::getenv("TEST_TMPDIR");
    return std::string(directory ? directory : "/tmp") + "/fake-nccl-" + name;
}

bool is_dead(long pid) {
    std::string line;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
    return line.empty() || line.find(") Z ") != std::string::npos;
}

bool fails(const char *function) {
    if (++fake_nccl().calls != fake_nccl().failing_call) return false;
    fake_nccl().failed_function = function;
    return true;
}

int queued() { return fake_nccl().is_non_blocking ? NCCL_IN_PROGRESS : NCCL_SUCCESS; }

template <class T>
void reduce(const Board &board, int size, int how, size_t at, size_t count, T *to) {
    for (size_t i = 0; i < count; i++) {
        T total = reinterpret_cast<const T *>(board.data[0])[at + i];
        for (int rank = 1; rank < size; rank++) {
            const T value = reinterpret_cast<const T *>(board.data[rank])[at + i];
            total = how == NCCL_PRODUCT ? total * value
                    : how == NCCL_MAX   ? std::max(total, value)
                    : how == NCCL_MIN   ? std::min(total, value)
                                        : total + value;
        }
        to[i] = how == NCCL_AVERAGE ? total / static_cast<T>(size) : total;
    }
}

} // namespace

struct ncclComm {
    std::string name;
    int rank = 0, size = 0, splits = 0;
    Board *board = nullptr;
    std::atomic<bool> is_aborted{false};
    std::atomic<int> error{NCCL_SUCCESS};
    // Each graph, and each kernel in flight, holds a copy.
    std::shared_ptr<int> users = std::make_shared<int>();

    bool all_reach(const Counters &counters, long least) {
        for (int peer = 0; peer < size; peer++) {
            const bool was_dead = counters[peer] < least && board->pids[peer] &&
                                  fake_nccl().reports_dead_peers && is_dead(board->pids[peer]);
            if (was_dead && counters[peer] < least) error = REMOTE_ERROR;
        }
        return std::all_of(counters, counters + size, [least](long n) { return n >= least; });
    }

    void deliver(const Shape &shape, uint8_t *to) const {
        const auto [kind, count, type, how] = shape;
        const size_t at = kind == REDUCE_SCATTER ? rank * count : 0;
        if (kind == BROADCAST)
            std::memcpy(to, board->data[how], count);
        else if (kind == ALL_GATHER)
            for (int peer = 0; peer < size; peer++)
                std::memcpy(to + peer * count, board->data[peer], count);
        else if (type == NCCL_F32)
            reduce(*board, size, static_cast<int>(how), at, count, reinterpret_cast<float *>(to));
        else
            reduce(*board, size, static_cast<int>(how), at, count, reinterpret_cast<int *>(to));
    }

    // One poll of a kernel. It reduces only f32 and i32, and moves only bytes.
    bool advance(const Shape &shape, CUdeviceptr from, CUdeviceptr to) {
        if (is_aborted) return !fake_nccl().ignores_abort;
        const size_t piece = shape[1] * (shape[2] == NCCL_U8 ? 1 : 4), done = board->taken[rank];
        if (board->posted[rank] == board->taken[rank]) {
            if (!all_reach(board->taken, static_cast<long>(done))) return false;
            const size_t bytes = piece * (shape[0] == REDUCE_SCATTER ? size : 1);
            std::memcpy(board->data[rank], fake_driver().bytes_at(from, bytes), bytes);
            board->shapes[rank] = shape;
            board->posted[rank]++;
        }
        if (!all_reach(board->posted, board->posted[rank])) return false;
        fake_nccl().mismatches += std::count(board->shapes, board->shapes + size, shape) != size;
        deliver(shape, fake_driver().bytes_at(to, piece * (shape[0] == ALL_GATHER ? size : 1)));
        board->taken[rank]++;
        return true;
    }
};

namespace {

int join(const std::string &name, int rank, int size, NcclComm *made) {
    const int file = open(board_path(name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof(Board)) != 0) return SYSTEM_ERROR;
    auto *comm = new ncclComm{name, rank, size};
    comm->board = static_cast<Board *>(
        mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    comm->board->pids[rank] = getpid();
    while (!comm->all_reach(comm->board->pids, 1)) usleep(200);
    unlink(board_path(name).c_str());
    fake_nccl().live++;
    *made = comm;
    return queued();
}

int collective(const char *function, NcclComm comm, Shape shape, const void *from, void *to,
               CUstream stream) {
    if (fails(function)) return SYSTEM_ERROR;
    // The first call connects the ranks, and blocks the host until it has.
    const std::shared_ptr<int> user = comm->users;
    comm->board->connected[comm->rank] = 1;
    while (!comm->all_reach(comm->board->connected, 1)) {
        if (comm->is_aborted || comm->error) return REMOTE_ERROR;
        usleep(200);
    }
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_HOST;
    node.symbol = function;
    node.work = [comm, user, shape, from, to] {
        return comm->advance(shape, reinterpret_cast<CUdeviceptr>(from),
                             reinterpret_cast<CUdeviceptr>(to));
    };
    if (!fake_capture(stream, node)) fake_enqueue(stream, node.work);
    return queued();
}

Shape shape_of(Kind kind, size_t count, int type, int how) {
    return {kind, count, static_cast<size_t>(type), static_cast<size_t>(how)};
}

} // namespace

FakeNccl &fake_nccl() {
    static FakeNccl nccl;
    return nccl;
}

int ncclGetUniqueId(NcclId *id) {
    if (fails(__func__)) return SYSTEM_ERROR;
    *id = {};
    snprintf(id->bytes, sizeof id->bytes, "%d-%u", getpid(), std::random_device()());
    return NCCL_SUCCESS;
}

int ncclCommInitRank(NcclComm *comm, int size, NcclId id, int rank) {
    return fails(__func__) ? SYSTEM_ERROR : join(id.bytes, rank, size, comm);
}

int ncclCommSplit(NcclComm parent, int, int key, NcclComm *comm, NcclConfig *) {
    if (fails(__func__)) return SYSTEM_ERROR;
    return join(parent->name + "." + std::to_string(parent->splits++), key, parent->size, comm);
}

int ncclCommDestroy(NcclComm comm) {
    while (comm->users.use_count() > 1) usleep(200);
    // It frees device memory, which waits for all kernels.
    fake_await_all();
    munmap(comm->board, sizeof(Board));
    delete comm;
    fake_nccl().live--;
    return NCCL_SUCCESS;
}

int ncclCommAbort(NcclComm comm) {
    fake_nccl().aborted++;
    comm->is_aborted = true;
    return ncclCommDestroy(comm);
}

int ncclCommCount(NcclComm comm, int *size) {
    *size = comm->size;
    return fails(__func__) ? SYSTEM_ERROR : NCCL_SUCCESS;
}

int ncclCommUserRank(NcclComm comm, int *rank) {
    *rank = comm->rank;
    return fails(__func__) ? SYSTEM_ERROR : NCCL_SUCCESS;
}

int ncclCommCuDevice(NcclComm, int *ordinal) {
    *ordinal = 0;
    return fails(__func__) ? SYSTEM_ERROR : NCCL_SUCCESS;
}

int ncclCommGetAsyncError(NcclComm comm, int *result) {
    *result = comm->error;
    return NCCL_SUCCESS;
}

const char *ncclGetErrorString(int) { return "the fake NCCL said no"; }

const char *ncclGetLastError(NcclComm) { return ""; }

int ncclAllReduce(const void *from, void *to, size_t count, int type, int reduction, NcclComm comm,
                  CUstream stream) {
    return collective(__func__, comm, shape_of(ALL_REDUCE, count, type, reduction), from, to,
                      stream);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int reduction,
                      NcclComm comm, CUstream stream) {
    return collective(__func__, comm, shape_of(REDUCE_SCATTER, count, type, reduction), from, to,
                      stream);
}

int ncclAllGather(const void *from, void *to, size_t count, int type, NcclComm comm,
                  CUstream stream) {
    return collective(__func__, comm, shape_of(ALL_GATHER, count, type, 0), from, to, stream);
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, NcclComm comm,
                  CUstream stream) {
    return collective(__func__, comm, shape_of(BROADCAST, count, type, root), from, to, stream);
}
