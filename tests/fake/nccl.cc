#include "tests/fake/nccl.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <random>
#include <set>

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
    bool is_blocking = true;
    std::set<std::pair<size_t, size_t>> connections = {};
    // What is left of the last call. It returns NCCL_IN_PROGRESS until it is done.
    std::function<int()> job = nullptr;
    std::atomic<int> threads_inside{0};
    std::shared_ptr<std::atomic<bool>> is_aborted = std::make_shared<std::atomic<bool>>(false);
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
        else if (type == NCCL_U64)
            reduce(*board, size, static_cast<int>(how), at, count,
                   reinterpret_cast<uint64_t *>(to));
        else
            reduce(*board, size, static_cast<int>(how), at, count, reinterpret_cast<int *>(to));
    }

    // One poll of a kernel. It reduces only f32, i32 and u64, and moves only bytes.
    bool advance(const Shape &shape, CUdeviceptr from, CUdeviceptr to) {
        if (*is_aborted && fake_nccl().ignores_abort) return false;
        if (*is_aborted) {
            board->shapes[rank] = shape;
            board->posted[rank] = ++board->taken[rank];
            return true;
        }
        const size_t element = shape[2] == NCCL_U8 ? 1 : shape[2] == NCCL_U64 ? 8 : 4;
        const size_t piece = shape[1] * element, done = board->taken[rank];
        if (board->posted[rank] == board->taken[rank]) {
            if (!all_reach(board->taken, static_cast<long>(done))) return false;
            const size_t bytes = piece * (shape[0] == REDUCE_SCATTER ? size : 1);
            std::memcpy(board->data[rank], fake_driver().bytes_at(from, bytes), bytes);
            board->shapes[rank] = shape;
            board->posted[rank]++;
        }
        if (!all_reach(board->posted, board->posted[rank])) return false;
        fake_nccl().mismatches += std::count(board->shapes, board->shapes + size, shape) != size;
        if (!fake_nccl().loses_results)
            deliver(shape, fake_driver().bytes_at(to, piece * (shape[0] == ALL_GATHER ? size : 1)));
        board->taken[rank]++;
        return true;
    }
};

namespace {

// Notes that a thread is inside a communicator, for as long as it lasts.
class Visit {
public:
    explicit Visit(NcclComm comm) : comm(comm) { fake_nccl().overlaps += comm->threads_inside++; }
    ~Visit() { comm->threads_inside--; }

private:
    NcclComm comm;
};

// A blocking communicator does the job at once. Another does it as it is polled.
int carry_out(NcclComm comm, const std::function<int()> &job) {
    const Visit visit(comm);
    int result = NCCL_IN_PROGRESS;
    if (!comm->is_blocking) comm->job = job;
    while (comm->is_blocking && (result = job()) == NCCL_IN_PROGRESS) usleep(200);
    return result;
}

int join(const std::string &name, int rank, int size, bool is_blocking, NcclComm *made) {
    const int file = open(board_path(name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof(Board)) != 0) return SYSTEM_ERROR;
    auto *comm = *made = new ncclComm{name, rank, size};
    comm->board = static_cast<Board *>(
        mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    comm->is_blocking = is_blocking;
    comm->board->pids[rank] = getpid();
    fake_nccl().live++;
    return carry_out(comm, [comm] {
        if (!comm->all_reach(comm->board->pids, 1)) return NCCL_IN_PROGRESS;
        unlink(board_path(comm->name).c_str());
        return NCCL_SUCCESS;
    });
}

int collective(const char *function, NcclComm comm, Shape shape, const void *from, void *to,
               CUstream stream) {
    if (fails(function)) return SYSTEM_ERROR;
    CUgraphNode_st node = {};
    node.type = CU_GRAPH_NODE_TYPE_HOST;
    node.symbol = function;
    node.work = [comm, user = comm->users, shape, from, to] {
        return comm->advance(shape, reinterpret_cast<CUdeviceptr>(from),
                             reinterpret_cast<CUdeviceptr>(to));
    };
    // The first call for each kind and type connects the ranks, and isn't done until it has.
    const bool connects = comm->connections.insert({shape[0], shape[2]}).second;
    if (connects) comm->board->connected[comm->rank]++;
    return carry_out(comm, [=]() -> int {
        if (connects &&
            !comm->all_reach(comm->board->connected, comm->board->connected[comm->rank]))
            return *comm->is_aborted || comm->error ? REMOTE_ERROR : NCCL_IN_PROGRESS;
        if (!fake_capture(stream, node)) fake_enqueue(stream, node.work);
        return NCCL_SUCCESS;
    });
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

int ncclCommInitRankConfig(NcclComm *comm, int size, NcclId id, int rank, NcclConfig *config) {
    const bool is_blocking = !config || config->blocking != 0;
    return fails(__func__) ? SYSTEM_ERROR : join(id.bytes, rank, size, is_blocking, comm);
}

// As with a parent that has `splitShare`: aborting either ends the kernels of both.
extern "C" int ncclCommSplit(NcclComm parent, int, int key, NcclComm *comm, NcclConfig *) {
    const std::string name = parent->name + "." + std::to_string(parent->splits++);
    const int result = join(name, key, parent->size, true, comm);
    if (result == NCCL_SUCCESS) (*comm)->is_aborted = parent->is_aborted;
    return result;
}

int ncclCommDestroy(NcclComm comm) {
    fake_nccl().overlaps += comm->threads_inside;
    comm->job = nullptr;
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
    fake_nccl().overlaps += comm->threads_inside;
    *comm->is_aborted = true;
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
    const Visit visit(comm);
    *result = comm->job ? comm->job() : comm->error.load();
    if (*result != NCCL_IN_PROGRESS) comm->job = nullptr;
    // Long enough for a thread that doesn't take turns to be caught.
    if (*result == NCCL_IN_PROGRESS) usleep(200);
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
