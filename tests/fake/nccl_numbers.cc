#include "tests/fake/nccl_numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>

extern "C" {
#include "runtime/nccl.h"
}

namespace {

// A float of 8 or 16 bits. It takes the codes of infinities and NaNs for large numbers.
template <class Bits, int FRACTION> struct Narrow {
    static constexpr int SIGN = 1 << (8 * sizeof(Bits) - 1), BIAS = (SIGN >> FRACTION) / 2 - 1;
    Bits bits;

    static double size_of(int code) {
        const int exponent = code >> FRACTION, fraction = code % (1 << FRACTION);
        return std::ldexp(fraction + (exponent ? 1 << FRACTION : 0),
                          std::max(exponent, 1) - BIAS - FRACTION);
    }

    Narrow() = default;
    Narrow(double value) {
        int code = 0;
        for (int bit = SIGN / 2; bit; bit /= 2)
            if (size_of(code + bit) <= std::fabs(value)) code += bit;
        const double middle = (size_of(code) + size_of(code + 1)) / 2;
        code += std::fabs(value) > middle || (std::fabs(value) == middle && code % 2);
        bits = static_cast<Bits>(code | (value < 0 ? SIGN : 0));
    }
    operator double() const { return (bits & SIGN ? -1 : 1) * size_of(bits % SIGN); }
};

// Calls `act` with a value of that type.
template <class Act> void with_type(int type, Act act) {
    switch (type) {
    case NCCL_I8: return act(int8_t{});
    case NCCL_U8: return act(uint8_t{});
    case NCCL_I32: return act(int32_t{});
    case NCCL_U32: return act(uint32_t{});
    case NCCL_I64: return act(int64_t{});
    case NCCL_U64: return act(uint64_t{});
    case NCCL_F16: return act(Narrow<uint16_t, 10>{});
    case NCCL_BF16: return act(Narrow<uint16_t, 7>{});
    case NCCL_F8E4M3: return act(Narrow<uint8_t, 3>{});
    case NCCL_F8E5M2: return act(Narrow<uint8_t, 2>{});
    case NCCL_F32: return act(float{});
    default: return act(double{});
    }
}

template <class T> T combine(int reduction, T a, T b) {
    if (reduction == NCCL_MAX) return std::max(a, b);
    if (reduction == NCCL_MIN) return std::min(a, b);
    return static_cast<T>(reduction == NCCL_PRODUCT ? a * b : a + b);
}

} // namespace

size_t fake_type_size(int type) {
    size_t size = 0;
    with_type(type, [&size](auto value) { size = sizeof value; });
    return size;
}

void fake_reduce(int type, int reduction, int rank, int size, const uint8_t *own, size_t count,
                 uint8_t *total) {
    with_type(type, [=](auto value) {
        using T = decltype(value);
        const auto *from = reinterpret_cast<const T *>(own);
        auto *to = reinterpret_cast<T *>(total);
        for (size_t i = 0; i < count; i++) {
            to[i] = rank ? combine(reduction, to[i], from[i]) : from[i];
            if (reduction == NCCL_AVERAGE && rank == size - 1)
                to[i] = static_cast<T>(to[i] / static_cast<T>(size));
        }
    });
}

void fake_multiply(int type, const uint8_t *factor, size_t count, uint8_t *elements) {
    with_type(type, [=](auto value) {
        auto *all = reinterpret_cast<decltype(value) *>(elements);
        std::memcpy(&value, factor, sizeof value);
        for (size_t i = 0; i < count; i++) all[i] = combine(NCCL_PRODUCT, all[i], value);
    });
}
