// Many copies in one launch, for the tensors that go in and out of a block.
// megaaot/torch/_block/copy_kernel.py repeats these sizes and fills in the table.

enum : size_t { THREADS = 256, LOADS = 4, BLOCK_WORDS = THREADS * LOADS, CAPACITY = 32 };

// Both addresses are multiples of 16, and the copy has at least one byte.
struct Copy {
    char *to;
    const char *from;
    size_t bytes, gives_way, first_block;
};

struct Table {
    size_t count;
    Copy copies[CAPACITY];
};

extern "C" __global__ __launch_bounds__(THREADS) void megaaot_copy(
    const __grid_constant__ Table table) {
    unsigned index = 0;
    for (unsigned step = CAPACITY / 2; step; step /= 2)
        if (index + step < table.count && table.copies[index + step].first_block <= blockIdx.x)
            index += step;
    const Copy copy = table.copies[index];
    const size_t block = blockIdx.x - copy.first_block, words = copy.bytes / sizeof(uint4);
    const size_t first = block * BLOCK_WORDS + threadIdx.x;

#if __CUDA_ARCH__ >= 900
    // The launch may overlap the kernel before it, so no memory may be touched above this. The next
    // kernel is not let start early: one of Inductor's may write to freed memory without waiting.
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif

    // An activation that is written is read next, so all else gives way to it in the cache.
    const uint4 *from = reinterpret_cast<const uint4 *>(copy.from);
    uint4 *to = reinterpret_cast<uint4 *>(copy.to), held[LOADS] = {};
    for (size_t i = 0; i < LOADS; i++)
        if (first + i * THREADS < words) held[i] = __ldcs(from + first + i * THREADS);
    for (size_t i = 0; i < LOADS; i++) {
        if (first + i * THREADS >= words) continue;
        if (copy.gives_way)
            __stcs(to + first + i * THREADS, held[i]);
        else
            to[first + i * THREADS] = held[i];
    }

    const size_t odd = words * sizeof(uint4) + threadIdx.x;
    if (block == 0 && odd < copy.bytes) copy.to[odd] = copy.from[odd];
}
