// Kernels for newest_compilers_test.py. Between them they use what the pruner must follow:
// variables, constants, shared memory, a call, a table of the toolkit's, and an import.
__constant__ float weights[4] = {0.5F, 1.5F, 2.5F, 3.5F};
__device__ float shifts[4] = {1, 2, 3, 4};
__device__ float unused[64] = {9};
__device__ unsigned visits;

__device__ __noinline__ float weigh(float x, unsigned i) { return x * weights[i % 4] + shifts[i % 4]; }

extern "C" __global__ void never_kept(float *values) { unused[threadIdx.x % 64] += values[0]; }

extern "C" __global__ void weighed(float *values) {
    values[threadIdx.x] = weigh(values[threadIdx.x], threadIdx.x);
}

extern "C" __global__ void reversed(float *values) {
    __shared__ float tile[128];
    tile[threadIdx.x] = values[threadIdx.x];
    atomicAdd(&visits, 1);
    __syncthreads();
    values[threadIdx.x] = tile[127 - threadIdx.x] + static_cast<float>(atomicAdd(&visits, 0));
}

// The sine of a large angle reads a table.
extern "C" __global__ void sines(float *values) {
    if (values[threadIdx.x] < 0) printf("a negative angle\n");
    values[threadIdx.x] = sinf(values[threadIdx.x] * 1048576);
}
