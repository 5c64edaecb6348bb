// The loader's own two kernels, of runtime/confirm.ptx. The fake runs them itself.
#include <cstring>

#include "tests/fake/driver.h"

void fake_run_confirmation(const CUgraphNode_st &node) {
    const bool is_offer = node.symbol == "megaaot_confirm_offer";
    if (!is_offer && node.symbol != "megaaot_confirm_check") return;
    struct {
        CUdeviceptr words;
        uint32_t *flags;
        uint64_t weight;
    } given = {};
    std::memcpy(&given, node.arguments.data(), sizeof given);
    auto *words = reinterpret_cast<uint64_t *>(fake_driver().bytes_at(given.words, 24));
    if (is_offer ? __atomic_load_n(&given.flags[0], __ATOMIC_SEQ_CST) != 0
                 : words[2] != words[0] * given.weight) {
        __atomic_store_n(&given.flags[1], 1, __ATOMIC_SEQ_CST);
        fake_driver().has_asserted = true;
    } else if (is_offer) {
        words[0] = words[0] * 6364136223846793005U + 1442695040888963407U;
        words[1] = words[0] * given.weight;
    }
}
