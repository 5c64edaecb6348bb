// Two kernels that talk only through the module.
namespace {
__device__ int total;
}
__constant__ int increment = 2;

extern "C" __global__ void count() {
    __nanosleep(100000);
    total += increment;
}

extern "C" __global__ void report(int *out) { *out = total; }
