// An empty CUDA program. It prints when it had a context, and its GPU's architecture.
#include "tools/benchmarks/gpu/support.h"

int main(void) {
    int major, minor;
    make_context();
    const double ready = read_clock(CLOCK_REALTIME);
    CUDA(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    CUDA(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
    printf("{\"ready_at\": %.6f, \"target\": \"sm_%d%d\"}\n", ready, major, minor);
    return 0;
}
