// A 16 x 8 x 16 product on the tensor cores, through CUTLASS's CuTe.
#include <cute/tensor.hpp>
#include <cutlass/numeric_types.h>

using namespace cute;

__global__ void multiply(const half_t *a, const half_t *b, float *c) {
    const auto rows = make_tensor(make_gmem_ptr(a), Shape<_16, _16>{}, LayoutRight{});
    const auto columns = make_tensor(make_gmem_ptr(b), Shape<_8, _16>{}, LayoutRight{});
    auto result = make_tensor(make_gmem_ptr(c), Shape<_16, _8>{}, LayoutRight{});
    const auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{});
    const auto thread = mma.get_slice(threadIdx.x);
    auto left = thread.partition_fragment_A(rows);
    auto right = thread.partition_fragment_B(columns);
    auto sum = thread.partition_fragment_C(result);
    copy(thread.partition_A(rows), left);
    copy(thread.partition_B(columns), right);
    clear(sum);
    gemm(mma, left, right, sum);
    copy(sum, thread.partition_C(result));
}
