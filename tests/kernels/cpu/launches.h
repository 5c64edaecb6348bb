// Runs a kernel with the arguments of a launch that the fake driver was given.
#pragma once

#include <tuple>
#include <type_traits>

#include "cpu_kernels.h"
#include "threads.h"

namespace cpu {

// Reads the argument that comes next after `offset`.
template <class T> T take(const CpuLaunch &given, std::size_t &offset) {
    T value;
    offset = (offset + sizeof value - 1) / sizeof value * sizeof value;
    std::memcpy(&value, given.arguments + offset, sizeof value);
    offset += sizeof value;
    if constexpr (std::is_pointer_v<T>)
        value = static_cast<T>(given.to_host(reinterpret_cast<uint64_t>(value)));
    return value;
}

template <class... T> void launch(const CpuLaunch &given, void (*function)(T...)) {
    std::size_t offset = 0;
    const std::tuple<T...> arguments{take<T>(given, offset)...};
    launch({given.grid_x, given.grid_y}, given.block, [&] { std::apply(function, arguments); });
}

} // namespace cpu
