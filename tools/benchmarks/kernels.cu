// Machine code for the cache benchmarks to store. It is never run.
extern "C" __global__ void scale(float *x) { x[threadIdx.x] *= 2; }

#ifdef FAMILY
// Like a library's module: one tiled product in many shapes and with several endings.
template <int M, int N, int K, int GAIN>
__global__ void product(const float *a, const float *b, float *c, int depth, float bias) {
    __shared__ float left[K][16 * M], right[K][16 * N];
    float sum[M][N] = {};
    for (int step = 0; step < depth; step += K) {
        for (int k = 0; k < K; k++) {
            for (int m = 0; m < M; m++)
                left[k][threadIdx.x * M + m] = a[(blockIdx.x * M + m) * depth + step + k];
            for (int n = 0; n < N; n++)
                right[k][threadIdx.y * N + n] = b[(blockIdx.y * N + n) * depth + step + k];
        }
        __syncthreads();
        for (int k = 0; k < K; k++)
            for (int m = 0; m < M; m++)
                for (int n = 0; n < N; n++)
                    sum[m][n] += left[k][threadIdx.y * M + m] * right[k][threadIdx.x * N + n];
        __syncthreads();
    }
    for (int m = 0; m < M; m++)
        for (int n = 0; n < N; n++)
            c[(threadIdx.x * M + m) * depth + threadIdx.y * N + n] = tanhf(sum[m][n] + bias) * GAIN;
}

#define KERNEL(M, N, K, GAIN) template __global__ void product<M, N, K, GAIN>(const float *, const float *, float *, int, float);
#define SHAPE(M, N, K) KERNEL(M, N, K, 2) KERNEL(M, N, K, 3) KERNEL(M, N, K, 5)
#define DEPTHS(M, N) SHAPE(M, N, 2) SHAPE(M, N, 4)
#define WIDTHS(M) DEPTHS(M, 1) DEPTHS(M, 2) DEPTHS(M, 4)
WIDTHS(1) WIDTHS(2) WIDTHS(3) WIDTHS(4)
#endif
