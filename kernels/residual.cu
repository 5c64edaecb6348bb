// Adds a bf16 branch to the residual stream. The norms have this fused in.
#include "values.cuh"

/* contract
kernel: residual_add<T>(in x, in branch, out sum, count)
sizes: {x: count, branch: count, sum: count}
in_place: x, branch, sum
grid: ceil_div(count, 2048)
block: 256
free: grid_x, block_x
*/
template <class T>
__global__ void __launch_bounds__(256)
    residual_add(const T *x, const bf16 *branch, T *sum, i64 count) {
    constexpr int size = 16 / sizeof(T);
    for_each_piece<size>(count, [=](Piece<size> piece) {
        auto values = piece.load(x);
        values += piece.load(branch);
        piece.store(sum, values);
    });
}

/* contract
kernel: residual_add_backward<T>(in dsum, out dbranch, count)
sizes: {dsum: count, dbranch: count}
in_place: dsum, dbranch
grid: ceil_div(count, 2048)
block: 256
free: grid_x, block_x
*/
template <class T>
__global__ void __launch_bounds__(256)
    residual_add_backward(const T *dsum, bf16 *dbranch, i64 count) {
    for_each_piece<8>(count, [=](Piece<8> piece) { piece.store(dbranch, piece.load(dsum)); });
}
