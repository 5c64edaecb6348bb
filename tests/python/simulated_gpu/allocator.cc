// PyTorch's allocator for CPU tensors, with pools like those of its allocator for CUDA. While a
// pool is active, every thread's tensors come from its segments, which the library's functions
// supply.
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr size_t ALIGNMENT = 512, SEGMENT_BYTES = 2 << 20;

using Take = void *(size_t bytes, int device, void *stream);
using Give = void(void *pointer, size_t bytes, int device, void *stream);

struct Segment {
    char *start;
    size_t size, used;
};

struct Pool {
    Take *take;
    Give *give;
    std::vector<Segment> segments;
    std::multimap<size_t, char *> free_blocks; // by rounded size
    size_t live_count;
    bool is_dropped;
};

struct Block {
    int pool;
    size_t size;
};

struct Pools {
    std::mutex mutex;
    std::map<int, Pool> by_number;
    std::map<char *, Block> live;
    int last = 0, active = 0; // 0 is no pool
};

// Never destroyed, since tensors are freed during exit too.
Pools &pools = *new Pools;

size_t rounded(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

char *carve(Pool &pool, size_t size) {
    if (pool.segments.empty() || pool.segments.back().used + size > pool.segments.back().size) {
        const size_t whole = std::max(size, SEGMENT_BYTES);
        auto *start = static_cast<char *>(pool.take(whole, 0, nullptr));
        TORCH_CHECK(start, "the simulated GPU has no memory for this pool");
        pool.segments.push_back({start, whole, 0});
    }
    Segment &segment = pool.segments.back();
    segment.used += size;
    return segment.start + segment.used - size;
}

char *find_room(Pool &pool, size_t size) {
    if (auto reused = pool.free_blocks.extract(size)) return reused.mapped();
    // A tensor that outlives its recording has an address that the next recording is given too.
    char *address = carve(pool, size);
    while (pools.live.count(address)) address = carve(pool, size);
    return address;
}

void release(void *pointer) {
    const std::lock_guard lock(pools.mutex);
    const auto block = pools.live.extract(static_cast<char *>(pointer));
    if (block.empty()) {
        c10::free_cpu(pointer);
        return;
    }
    Pool &pool = pools.by_number.at(block.mapped().pool);
    pool.free_blocks.emplace(rounded(block.mapped().size), block.key());
    pool.live_count--;
}

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        const std::lock_guard lock(pools.mutex);
        if (!pools.active || !size) return wrap(c10::alloc_cpu(size));
        Pool &pool = pools.by_number.at(pools.active);
        char *address = find_room(pool, rounded(size));
        pools.live[address] = {pools.active, size};
        pool.live_count++;
        return wrap(address);
    }

    static c10::DataPtr wrap(void *data) { return {data, data, release, c10::DeviceType::CPU}; }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

std::string number_of(const void *address) {
    return std::to_string(reinterpret_cast<uintptr_t>(address));
}

} // namespace

extern "C" {

void simulated_install() { c10::SetCPUAllocator(new Allocator, 1); }

int simulated_new_pool(Take *take, Give *give) {
    const std::lock_guard lock(pools.mutex);
    pools.by_number[++pools.last] = {take, give, {}, {}, 0, false};
    return pools.last;
}

void simulated_drop_pool(int number) {
    const std::lock_guard lock(pools.mutex);
    pools.by_number.at(number).is_dropped = true;
}

// Returns the pool that was active.
int simulated_activate(int number) {
    const std::lock_guard lock(pools.mutex);
    return std::exchange(pools.active, number);
}

// Gives back the segments of each dropped pool that has no tensor left.
void simulated_empty_cache() {
    const std::lock_guard lock(pools.mutex);
    for (auto at = pools.by_number.begin(); at != pools.by_number.end();) {
        const Pool &pool = at->second;
        if (!pool.is_dropped || pool.live_count) {
            ++at;
            continue;
        }
        for (const Segment &one : pool.segments) pool.give(one.start, one.size, 0, nullptr);
        at = pools.by_number.erase(at);
    }
}

// PyTorch gives Python these two only in its builds for CUDA.
void simulated_forbid_storage(c10::StorageImpl *storage, const char *message) {
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void simulated_forbid_tensor(c10::TensorImpl *tensor, const char *message) {
    tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(message);
}

// A line for each segment and then for each live block: its kind, pool, address and size.
const char *simulated_snapshot() {
    static std::string text;
    const std::lock_guard lock(pools.mutex);
    const auto add = [](const char *kind, int pool, const char *address, size_t size) {
        text += kind + std::to_string(pool) + ' ' + number_of(address) + ' ';
        text += std::to_string(size) + '\n';
    };
    text.clear();
    for (const auto &[number, pool] : pools.by_number)
        for (const Segment &one : pool.segments) add("segment ", number, one.start, one.size);
    for (const auto &[address, block] : pools.live) add("block ", block.pool, address, block.size);
    return text.c_str();
}
}
