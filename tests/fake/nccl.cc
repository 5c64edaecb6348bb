#include "tests/fake/nccl.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include "tests/fake/driver.h"
#include "tests/fake/nccl_numbers.h"

extern "C" {
#include "runtime/nccl.h"
}

namespace {

constexpr int MOST_RANKS = 8, MOST_BYTES = 1 << 20, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4,
              REMOTE_ERROR = 6, FIRST_CREATED = NCCL_AVERAGE + 1;
enum Kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST };

using Counters = std::atomic<long>[MOST_RANKS];
// The kind, the count, the type, and the reduction or the root.
using Shape = std::array<size_t, 4>;

// Holds one message at a time, from one rank to another.
struct Mailbox {
    std::atomic<long> sent, taken;
    size_t bytes;
    uint8_t data[MOST_BYTES / 16];
};

// What the ranks of one communicator share.
struct Board {
    Counters pids, connected, posted, taken;
    Shape shapes[MOST_RANKS];
    uint8_t data[MOST_RANKS][MOST_BYTES];
    Mailbox mail[MOST_RANKS][MOST_RANKS];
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

// NCCL registers a buffer by the piece of memory in which it starts, so this refuses one in two.
bool is_in_one_piece(const void *buffer, size_t bytes) {
    const FakeLock lock;
    const auto start = reinterpret_cast<CUdeviceptr>(buffer);
    const auto next = fake_driver().mapped.upper_bound(start);
    return next == fake_driver().mapped.end() || next->first >= start + bytes;
}

// A send or a receive.
struct Post {
    bool is_send;
    int peer;
    CUdeviceptr data;
    size_t bytes;
    enum { WAITING, OFFERED, DONE } state;
};

// A premultiplied sum's factor: at an address, or else these bytes.
struct Factor {
    CUdeviceptr address;
    std::array<uint8_t, 8> bytes;
};

} // namespace

struct ncclComm {
    std::string name;
    int rank = 0, size = 0, splits = 0;
    Board *board = nullptr;
    bool is_blocking = true;
    std::set<std::pair<size_t, size_t>> connections = {};
    std::map<int, Factor> factors = {};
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
        else
            for (int peer = 0; peer < size; peer++)
                fake_reduce(static_cast<int>(type), static_cast<int>(how), peer, size,
                            board->data[peer] + at * fake_type_size(static_cast<int>(type)), count,
                            to);
    }

    // One poll of a collective's kernel. It moves only bytes.
    bool advance(const Shape &shape, CUdeviceptr from, CUdeviceptr to,
                 const std::optional<Factor> &factor) {
        if (*is_aborted && fake_nccl().ignores_abort) return false;
        if (*is_aborted) {
            board->shapes[rank] = shape;
            board->posted[rank] = ++board->taken[rank];
            return true;
        }
        const int type = static_cast<int>(shape[2]);
        const size_t element = fake_type_size(type);
        const size_t piece = shape[1] * element, done = board->taken[rank];
        if (board->posted[rank] == board->taken[rank]) {
            if (!all_reach(board->taken, static_cast<long>(done))) return false;
            const size_t bytes = piece * (shape[0] == REDUCE_SCATTER ? size : 1);
            std::memcpy(board->data[rank], fake_driver().bytes_at(from, bytes), bytes);
            if (factor)
                fake_multiply(type,
                              factor->address ? fake_driver().bytes_at(factor->address, element)
                                              : factor->bytes.data(),
                              bytes / element, board->data[rank]);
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

    // Returns whether it has got any further. A send ends only when it has been received.
    bool advance(Post &post) {
        Mailbox &box = post.is_send ? board->mail[rank][post.peer] : board->mail[post.peer][rank];
        if ((box.sent == box.taken) != post.is_send) return false;
        if (post.is_send && post.state == Post::WAITING) {
            box.bytes = post.bytes;
            std::memcpy(box.data, fake_driver().bytes_at(post.data, post.bytes), post.bytes);
            box.sent++;
            post.state = Post::OFFERED;
            return true;
        }
        if (!post.is_send) {
            fake_nccl().mismatches += box.bytes != post.bytes;
            std::memcpy(fake_driver().bytes_at(post.data, post.bytes), box.data, post.bytes);
            box.taken++;
        }
        post.state = Post::DONE;
        return true;
    }

    // One poll of the kernel of a group of calls. Those with one peer and direction go in order.
    bool advance(std::vector<Post> &posts) {
        if (*is_aborted) return !fake_nccl().ignores_abort;
        std::set<std::pair<bool, int>> held_up;
        for (Post &post : posts) {
            if (held_up.count({post.is_send, post.peer})) continue;
            while (post.state != Post::DONE && advance(post)) continue;
            if (post.state != Post::DONE) held_up.insert({post.is_send, post.peer});
        }
        if (!held_up.empty()) return false;
        for (Post &post : posts) post.state = Post::WAITING;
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

CUgraphNode_st node_of(const char *function, FakeWork work) {
    CUgraphNode_st node = {};
    node.type = fake_nccl().node_type;
    node.symbol = function;
    node.work = std::move(work);
    return node;
}

// Buffers are apart, or else in place at the rank's own piece.
bool are_usable(NcclComm comm, const Shape &shape, const void *from, const void *to) {
    const size_t piece = shape[1] * fake_type_size(static_cast<int>(shape[2]));
    const size_t from_bytes = piece * (shape[0] == REDUCE_SCATTER ? comm->size : 1),
                 to_bytes = piece * (shape[0] == ALL_GATHER ? comm->size : 1);
    const auto read = reinterpret_cast<CUdeviceptr>(from),
               written = reinterpret_cast<CUdeviceptr>(to);
    const bool is_apart = read + from_bytes <= written || written + to_bytes <= read,
               is_in_place = read + (shape[0] == REDUCE_SCATTER ? comm->rank * piece : 0) ==
                             written + (shape[0] == ALL_GATHER ? comm->rank * piece : 0);
    return (is_apart || is_in_place) && is_in_one_piece(from, from_bytes) &&
           is_in_one_piece(to, to_bytes);
}

int collective(const char *function, NcclComm comm, Shape shape, const void *from, void *to,
               CUstream stream) {
    if (fails(function)) return SYSTEM_ERROR;
    std::optional<Factor> factor;
    if (shape[0] <= REDUCE_SCATTER && shape[3] >= FIRST_CREATED) {
        factor = comm->factors.at(static_cast<int>(shape[3]));
        shape[3] = NCCL_SUM;
    }
    if (!are_usable(comm, shape, from, to)) return INVALID_ARGUMENT;
    const CUgraphNode_st node =
        node_of(function, [comm, user = comm->users, shape, from, to, factor] {
            return comm->advance(shape, reinterpret_cast<CUdeviceptr>(from),
                                 reinterpret_cast<CUdeviceptr>(to), factor);
        });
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

// The calls since this thread's ncclGroupStart. They must all be on one communicator and stream.
struct CallGroup {
    bool is_open;
    NcclComm comm;
    CUstream stream;
    std::vector<Post> posts;
};
thread_local CallGroup call_group;

int add_post(const char *function, Post post, int type, NcclComm comm, CUstream stream) {
    if (fails(function)) return SYSTEM_ERROR;
    if (!call_group.is_open || type != NCCL_U8 || post.bytes > sizeof Mailbox::data ||
        post.peer < 0 || post.peer >= comm->size)
        return INVALID_ARGUMENT;
    if (!is_in_one_piece(reinterpret_cast<void *>(post.data), post.bytes)) return INVALID_ARGUMENT;
    call_group.comm = comm;
    call_group.stream = stream;
    call_group.posts.push_back(post);
    return NCCL_SUCCESS;
}

Shape shape_of(Kind kind, size_t count, int type, int how) {
    return {kind, count, static_cast<size_t>(type), static_cast<size_t>(how)};
}

} // namespace

FakeNccl &fake_nccl() {
    static FakeNccl nccl;
    return nccl;
}

int ncclGetVersion(int *version) {
    *version = fake_nccl().version;
    return NCCL_SUCCESS;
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

int ncclGroupStart() {
    if (fails(__func__)) return SYSTEM_ERROR;
    fake_nccl().mismatches += call_group.is_open;
    call_group = {true};
    return NCCL_SUCCESS;
}

int ncclSend(const void *from, size_t count, int type, int peer, NcclComm comm, CUstream stream) {
    return add_post(__func__, {true, peer, reinterpret_cast<CUdeviceptr>(from), count}, type, comm,
                    stream);
}

int ncclRecv(void *to, size_t count, int type, int peer, NcclComm comm, CUstream stream) {
    return add_post(__func__, {false, peer, reinterpret_cast<CUdeviceptr>(to), count}, type, comm,
                    stream);
}

int ncclGroupEnd() {
    const CallGroup ended = std::exchange(call_group, {});
    if (fails(__func__)) return SYSTEM_ERROR;
    if (ended.posts.empty()) return NCCL_SUCCESS;
    const CUgraphNode_st node =
        node_of(__func__, [comm = ended.comm, user = ended.comm->users,
                           posts = std::make_shared<std::vector<Post>>(ended.posts)] {
            return comm->advance(*posts);
        });
    return carry_out(ended.comm, [node, stream = ended.stream]() -> int {
        if (!fake_capture(stream, node)) fake_enqueue(stream, node.work);
        return NCCL_SUCCESS;
    });
}

int ncclRedOpCreatePreMulSum(int *reduction, void *scalar, int type, int residence, NcclComm comm) {
    if (fails(__func__)) return SYSTEM_ERROR;
    const Visit visit(comm);
    Factor factor = {};
    if (residence == NCCL_SCALAR_ON_DEVICE)
        factor.address = reinterpret_cast<CUdeviceptr>(scalar);
    else
        std::memcpy(factor.bytes.data(), scalar, fake_type_size(type));
    // The loader has one at a time, so a second means that the first has leaked.
    *reduction = FIRST_CREATED;
    return comm->factors.emplace(*reduction, factor).second ? NCCL_SUCCESS : INVALID_ARGUMENT;
}

int ncclRedOpDestroy(int reduction, NcclComm comm) {
    if (fails(__func__)) return SYSTEM_ERROR;
    const Visit visit(comm);
    return comm->factors.erase(reduction) ? NCCL_SUCCESS : INVALID_ARGUMENT;
}
