// The source of module.cubin: nvcc -cubin -arch=sm_90 module.cu, with CUDA 13.0.
struct alignas(64) Map {
    char bytes[128];
};
struct Large {
    char bytes[5000];
};
__device__ int counter;
__constant__ int table[2] = {3, 4};

extern "C" __global__ void __launch_bounds__(128) small(float *out, char index, double scale) {
    __shared__ float held[100];
    held[threadIdx.x] = scale * table[index] + counter++;
    __syncthreads();
    *out = held[index];
}

extern "C" __global__ void mapped(int *out, const __grid_constant__ Map map) { *out = map.bytes[*out]; }

extern "C" __global__ void __cluster_dims__(2, 1, 1) large(int *out, Large values) { *out = values.bytes[*out]; }
