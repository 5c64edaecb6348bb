// Least squares with the runtime API and cuBLAS. The first run records the step; later ones load it
// and never start cuBLAS.
//
//     nvcc -arch=native train.cu -IDIR/include -LDIR/lib -lmegaaot_aot -lcublas -o train
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <megaaot_aot.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <vector>

constexpr int BATCH = 512, FEATURES = 64, OUTPUTS = 16;

static void require(bool holds, const char *what) {
    if (holds) return;
    std::fprintf(stderr, "train: %s\n", what);
    std::exit(1);
}

#define CUDA(call) require((call) == 0, #call " failed")

static void check(megaaot_status status) { require(status == MEGAAOT_OK, megaaot_last_error()); }

// The host writes this variable, so the recording keeps its value.
__constant__ float rate;

__global__ void subtract(float *error, const float *y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    error[i] = (error[i] - y[i]) / BATCH;
}

__global__ void descend(float *w, const float *gradient) { w[threadIdx.x] -= rate * gradient[threadIdx.x]; }

struct Step {
    float *w, *x, *y, *loss, *error, *gradient;
    cudaStream_t stream;
    cublasHandle_t cublas;

    void run() const {
        const float one = 1, zero = 0;
        CUDA(cublasSgemm(cublas, CUBLAS_OP_N, CUBLAS_OP_N, OUTPUTS, BATCH, FEATURES, &one, w, OUTPUTS, x,
                         FEATURES, &zero, error, OUTPUTS));
        subtract<<<BATCH, OUTPUTS, 0, stream>>>(error, y);
        CUDA(cublasSgemm(cublas, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, BATCH * OUTPUTS, &one, error, 1, error,
                         BATCH * OUTPUTS, &zero, loss, 1));
        CUDA(cublasSgemm(cublas, CUBLAS_OP_N, CUBLAS_OP_T, OUTPUTS, FEATURES, BATCH, &one, error, OUTPUTS,
                         x, FEATURES, &zero, gradient, OUTPUTS));
        descend<<<1, FEATURES * OUTPUTS, 0, stream>>>(w, gradient);
    }
};

// Each target is twice one of the features.
struct Batch {
    std::vector<float> x, y;

    explicit Batch(int seed) : x(BATCH * FEATURES), y(BATCH * OUTPUTS) {
        std::mt19937 random(seed);
        for (float &value : x) value = std::normal_distribution<float>()(random);
        for (int i = 0; i < BATCH * OUTPUTS; i++) y[i] = 2 * x[i / OUTPUTS * FEATURES + i % OUTPUTS];
    }
};

static float *scratch(size_t bytes) {
    void *memory = megaaot_scratch_alloc(bytes, 0, nullptr);
    require(memory, megaaot_last_error());
    return static_cast<float *>(memory);
}

static float *declare(megaaot_recording *recording, const char *name, const char *role, std::vector<int64_t> shape) {
    megaaot_tensor tensor = {name, role, "f32", shape.size(), shape.data()};
    check(megaaot_record_tensor(recording, &tensor, sizeof tensor));
    return static_cast<float *>(tensor.data);
}

static void record(megaaot_recording *recording, float *w, float learning_rate, cudaStream_t stream) {
    const size_t workspace = 32 << 20;
    Step step = {w,
                 declare(recording, "x", "input", {BATCH, FEATURES}),
                 declare(recording, "y", "input", {BATCH, OUTPUTS}),
                 declare(recording, "loss", "output", {}),
                 scratch(sizeof(float) * BATCH * OUTPUTS),
                 scratch(sizeof(float) * FEATURES * OUTPUTS),
                 stream};
    CUDA(cudaMemcpyToSymbol(rate, &learning_rate, sizeof learning_rate));
    CUDA(cublasCreate(&step.cublas));
    CUDA(cublasSetStream(step.cublas, stream));
    // Left to itself, cuBLAS would use memory outside the arena.
    CUDA(cublasSetWorkspace(step.cublas, scratch(workspace), workspace));

    cudaGraph_t graph;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    step.run();
    CUDA(cudaStreamEndCapture(stream, &graph));
    check(megaaot_record_graph(recording, "step", graph));
    CUDA(cudaGraphDestroy(graph));

    const auto make_inputs = [](const megaaot_call *call, void *user) {
        const Step &step = *static_cast<Step *>(user);
        const Batch batch(call->round);
        return cudaMemcpy(step.x, batch.x.data(), sizeof(float) * batch.x.size(), cudaMemcpyDefault) +
               cudaMemcpy(step.y, batch.y.data(), sizeof(float) * batch.y.size(), cudaMemcpyDefault);
    };
    const auto run_plain = [](const megaaot_call *, void *user) {
        static_cast<Step *>(user)->run();
        return 0;
    };
    check(megaaot_record_finish(recording, make_inputs, run_plain, &step));
    CUDA(cublasDestroy(step.cublas));
    std::puts("recorded");
}

int main(int argc, char **argv) {
    const float learning_rate = argc > 1 ? std::strtof(argv[1], nullptr) : 0.5F;
    check(megaaot_watch_modules());
    cudaStream_t stream;
    CUDA(cudaSetDevice(0));
    CUDA(cudaStreamCreate(&stream));

    const int64_t shape[] = {FEATURES, OUTPUTS};
    megaaot_tensor w = {"w", "parameter", "f32", 2, shape};
    megaaot_arena *arena;
    check(megaaot_arena_create(MEGAAOT_ANY_SLOT, &w, 1, sizeof w, &arena));

    // The key must cover all that the graph depends on: this program, the library and the rate.
    std::ifstream self("/proc/self/exe", std::ios::binary);
    const std::vector<char> program(std::istreambuf_iterator<char>(self), {});
    megaaot_request *request;
    megaaot_request_from_arena("least_squares", program.data(), program.size(), arena, &request);
    megaaot_request_int(request, "cublas", CUBLAS_VERSION);
    megaaot_request_float(request, "rate", learning_rate);

    megaaot_bundle *bundle;
    if (megaaot_load(request, &bundle) != MEGAAOT_OK) {
        std::printf("%s\n", megaaot_last_error());
        megaaot_recording *recording;
        check(megaaot_record_begin(request, arena, &recording));
        if (recording) record(recording, static_cast<float *>(w.data), learning_rate, stream);
        check(megaaot_record_free(recording));
        check(megaaot_load(request, &bundle));
    }
    check(megaaot_write_lock(bundle, "least_squares.lock"));

    megaaot_graph *graph;
    const megaaot_tensor *loss;
    check(megaaot_find_graph(bundle, "step", &graph));
    check(megaaot_find_tensor(bundle, "loss", &loss));
    for (int i = 0; i <= 20; i++) {
        const Batch batch(100 + i);
        float value;
        check(megaaot_write_tensor(bundle, "x", batch.x.data(), sizeof(float) * batch.x.size(), stream));
        check(megaaot_write_tensor(bundle, "y", batch.y.data(), sizeof(float) * batch.y.size(), stream));
        check(megaaot_launch(graph, stream));
        CUDA(cudaMemcpy(&value, loss->data, sizeof value, cudaMemcpyDeviceToHost));
        if (i % 10 == 0) std::printf("step %d: loss %g\n", i, value * BATCH);
    }
    megaaot_unload(bundle);
    megaaot_request_free(request);
    megaaot_arena_free(arena);
}
