// A kernel for each way to launch one. Each gives a wrong answer, or traps, if it is launched plainly.
#include <cooperative_groups.h>
#include <cuda_device_runtime_api.h>

namespace cg = cooperative_groups;

struct Line {
    char sign;
    double slope;
    short offset;
};

struct Job {
    bool is_on;
    const float *x;
    Line line;
    const float *nothing;
    float *y;
    int count;
};

__global__ void line(char first, Job job, float last) {
    const int i = threadIdx.x;
    if (job.is_on && !job.nothing && i < job.count)
        job.y[i] = job.line.sign * job.line.slope * job.x[i] + job.line.offset + first + last;
}

// Each block reads the next one's shared memory.
__global__ void rotate(const float *x, float *y) {
    extern __shared__ float own[];
    const cg::cluster_group cluster = cg::this_cluster();
    const int far = 20000 + threadIdx.x, i = blockIdx.x * blockDim.x + threadIdx.x;
    own[far] = x[i];
    cluster.sync();
    y[i] = cluster.map_shared_rank(own, (cluster.block_rank() + 1) % cluster.num_blocks())[far];
    cluster.sync();
}

__global__ void reverse(const float *x, float *doubled, float *y) {
    const cg::grid_group grid = cg::this_grid();
    doubled[grid.thread_rank()] = 2 * x[grid.thread_rank()];
    grid.sync();
    y[grid.thread_rank()] = doubled[grid.size() - 1 - grid.thread_rank()];
}

// It waits a while for a sign that `follow` has started, which a plain edge would never give.
__global__ void lead(const float *x, float *late, volatile int *flags) {
    cudaTriggerProgrammaticLaunchCompletion();
    for (int i = 0; i < 20000 && !flags[0]; i++) __nanosleep(10000);
    flags[1] = flags[0];
    late[threadIdx.x] = x[threadIdx.x] + 1;
}

__global__ void follow(const float *late, float *y, volatile int *flags) {
    flags[0] = 1;
    cudaGridDependencySynchronize();
    y[threadIdx.x] = 2 * late[threadIdx.x];
}

struct alignas(128) TensorMap {
    unsigned long long opaque[16];
};

// Copies out a box of 8 rows of 32, as TMA has laid it in shared memory.
__global__ void fetch(int row, const __grid_constant__ TensorMap map, int column, float *y) {
    __shared__ alignas(1024) float box[8 * 32];
    __shared__ unsigned long long barrier;
    const unsigned to = __cvta_generic_to_shared(box), at = __cvta_generic_to_shared(&barrier);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(at) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(at)
                     : "memory");
    }
    __syncthreads();
    unsigned done = 0;
    for (int i = 0; i < 100000 && !done; i++)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                     " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at) : "memory");
    if (!done) __trap();
    y[threadIdx.x] = box[threadIdx.x];
}
