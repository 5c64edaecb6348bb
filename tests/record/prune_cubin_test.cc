// The pruner, on cubins that NVRTC makes. They are read back here without the pruner's own code.
#include <elf.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "tests/fake/allocations.h"
#include "tests/support/support.h"

extern "C" {
#include "aot/compile/toolkit.h"
#include "aot/record/prune/prune_cubin.h"
#include "bundle/cubin.h"
}

namespace {

// With USED_ONLY it is what pruning to `direct` and `indirect` should leave.
constexpr char SOURCE[] = R"(
__device__ int counter;
__constant__ int table[2] = {3, 4};
__device__ __noinline__ float twice(float x) { return 2 * x + counter; }
__device__ __noinline__ float thrice(float x) { return 3 * x; }
__device__ float (*chosen[2])(float) = {twice, thrice};
#define KERNEL extern "C" __global__ void
#ifdef USED_ONLY
#define UNUSED(name)
#else
#define UNUSED(name) KERNEL name(int *o) { __shared__ int s[9]; s[*o] = 1; __syncthreads(); *o = s[2]; }
#endif
UNUSED(first)
KERNEL indirect(float *out, int i) { *out = chosen[i](*out); }
UNUSED(direct_too)
KERNEL direct(float *out, char index) {
    __shared__ float held[100];
    held[threadIdx.x] = thrice(*out);
    __syncthreads();
    *out = held[table[index]];
    if (*out < 0) printf("%f", *out);
}
UNUSED(last)
)";

constexpr char POINTERS[] = R"(
extern "C" __global__ void pointed(int *out) { *out = 1; }
extern "C" __global__ void pointer(void **out) { *out = (void *)pointed; }
extern "C" __global__ void alone(int *out) { *out = 2; }
)";

constexpr char VARIABLES[] = R"(
__device__ char letters[3] = {1, 2, 3};
__device__ int words[2] = {4, 5};
__device__ double wides[2] = {6, 7};
__device__ int total, parts[5];
extern "C" __global__ void reads(int *out, int i) {
    *out = letters[i] + words[i] + wides[i] + total++ + parts[i]++;
    if (*out < 0) printf("%d", *out);
}
)";

enum : uint32_t { INFO = 0x70000000, CALLS, PROTOTYPES, CAPSULE = 0x70000016 };
enum : uint32_t { MERCURY_RELA = 0x70000082, MERCURY_INFO, MERCURY_SYMTAB = 0x70000085 };

using Names = std::set<std::string>;

struct Elf {
    std::string image;

    template <class T> T &at(size_t offset) { return *reinterpret_cast<T *>(&image.at(offset)); }
    Elf64_Ehdr &header() { return at<Elf64_Ehdr>(0); }
    Elf64_Shdr &section(size_t i) {
        return at<Elf64_Shdr>(header().e_shoff + i * sizeof(Elf64_Shdr));
    }
    Elf64_Phdr &segment(size_t i) {
        return at<Elf64_Phdr>(header().e_phoff + i * sizeof(Elf64_Phdr));
    }
    std::string text(size_t table, size_t offset) {
        return &image.at(section(table).sh_offset + offset);
    }
    std::string name(size_t i) { return text(header().e_shstrndx, section(i).sh_name); }
    Elf64_Shdr &section(const std::string &wanted) {
        size_t i = 0;
        while (name(i) != wanted) i++;
        return section(i);
    }
    std::string symbol(size_t table, size_t i) {
        const auto one = at<Elf64_Sym>(section(table).sh_offset + i * sizeof(Elf64_Sym));
        return "<" + text(section(table).sh_link, one.st_name) + " in " + name(one.st_shndx) + " " +
               testing::PrintToString(
                   std::vector<uint64_t>{one.st_info, one.st_other, one.st_value, one.st_size}) +
               ">";
    }

    // Where the section holds the numbers of symbols, and where each of its records ends.
    void find_records(const Elf64_Shdr &one, std::set<size_t> &symbols, std::set<size_t> &ends) {
        const uint32_t type = one.sh_type;
        for (size_t offset = 0, size; offset < one.sh_size; ends.insert(offset += size)) {
            const uint32_t word = one.sh_size >= 4 ? at<uint32_t>(one.sh_offset + offset) : 0,
                           id = word >> 8 & 0xff;
            size = one.sh_entsize ? one.sh_entsize : one.sh_size;
            if (type == SHT_REL || type == SHT_RELA || type == MERCURY_RELA)
                symbols.insert(offset + 12);
            if (type != INFO && type != MERCURY_INFO) continue;
            size = 4 + ((word & 0xff) == 4 ? word >> 16 : 0);
            if (std::set<uint32_t>{0xa, 0x11, 0x12, 0x23, 0x2f}.count(id))
                symbols.insert(offset + 4);
            for (size_t i = 4; id == 0xf && i < size; i += 4) symbols.insert(offset + i);
        }
    }

    // The section's records, with a name in place of every number that pruning may change.
    Names records(const Elf64_Shdr &one) {
        Names found;
        const size_t strings = section(one.sh_link).sh_link, start = one.sh_offset;
        if (one.sh_type == SHT_STRTAB) return found;
        if (one.sh_type == SHT_NOBITS) return {std::to_string(one.sh_size)};
        if (one.sh_type == CAPSULE)
            return {name(at<uint32_t>(start)) + image.substr(start + 4, one.sh_size - 4)};
        if (one.sh_type == CALLS || one.sh_type == PROTOTYPES) {
            int list = -2;
            for (size_t offset = start; offset < start + one.sh_size; offset += 8) {
                const int first = at<int>(offset), second = at<int>(offset + 4);
                if (!first) list = second;
                found.insert(std::to_string(list) + symbol(one.sh_link, first) +
                             (!first                     ? ""
                              : list == -2 || list == -3 ? text(strings, second)
                                                         : symbol(one.sh_link, second)));
            }
            return found;
        }
        std::set<size_t> symbols, ends;
        find_records(one, symbols, ends);
        std::string record;
        for (size_t i = 0; i < one.sh_size;) {
            const bool is_symbol = symbols.count(i);
            record += is_symbol ? symbol(one.sh_link, at<uint32_t>(start + i))
                                : image.substr(start + i, 1);
            i += is_symbol ? 4 : 1;
            if (ends.count(i)) found.insert(std::exchange(record, ""));
        }
        return found;
    }

    // All of the file but its debugging information.
    std::map<std::string, Names> describe() {
        std::map<std::string, Names> all;
        for (size_t i = 1; i < header().e_shnum; i++) {
            const Elf64_Shdr one = section(i);
            if (name(i).find("debug_") != std::string::npos) continue;
            Names &lines = all[name(i)];
            std::string info;
            if (one.sh_type == SHT_SYMTAB || one.sh_type == MERCURY_SYMTAB) {
                for (size_t s = 0; s < one.sh_size / sizeof(Elf64_Sym); s++)
                    if (symbol(i, s).find("debug_") == std::string::npos)
                        lines.insert(symbol(i, s) + (s < one.sh_info ? " early" : " late"));
            } else {
                lines = records(one);
                info = one.sh_flags & SHF_EXECINSTR || one.sh_type == CAPSULE
                           ? std::to_string(one.sh_info >> 24) +
                                 symbol(one.sh_link, one.sh_info & 0xffffff)
                           : name(one.sh_info);
            }
            lines.insert(name(one.sh_link) + " " + info +
                         testing::PrintToString(std::vector<uint64_t>{
                             one.sh_type, one.sh_flags, one.sh_addralign, one.sh_entsize,
                             one.sh_offset % std::max<uint64_t>(one.sh_addralign, 1)}));
        }
        return all;
    }

    // The flags and the zero-filled size of each, and the sections whose bytes it holds.
    std::vector<Names> segments() {
        std::vector<Names> all;
        for (size_t i = 0; i < header().e_phnum; i++) {
            const Elf64_Phdr one = segment(i);
            Names &held = all.emplace_back(Names{testing::PrintToString(
                std::vector<uint64_t>{one.p_type, one.p_flags, one.p_memsz - one.p_filesz,
                                      one.p_offset == header().e_phoff ? one.p_filesz : 0})});
            for (size_t s = 1; s < header().e_shnum; s++)
                if (section(s).sh_type != SHT_NOBITS && section(s).sh_size &&
                    section(s).sh_offset >= one.p_offset &&
                    section(s).sh_offset + section(s).sh_size <= one.p_offset + one.p_filesz)
                    held.insert(name(s));
        }
        return all;
    }

    Names code() {
        Names names;
        for (size_t i = 1; i < header().e_shnum; i++)
            if (name(i).rfind(".text.", 0) == 0) names.insert(name(i).substr(6));
        return names;
    }

    Elf64_Sym symbol_at(size_t i) {
        return at<Elf64_Sym>(section(".symtab").sh_offset + i * sizeof(Elf64_Sym));
    }

    std::vector<Elf64_Sym> variables(const std::string &in) {
        std::vector<Elf64_Sym> found;
        for (size_t i = 0; i < section(".symtab").sh_size / sizeof(Elf64_Sym); i++)
            if (const Elf64_Sym one = symbol_at(i); one.st_size && name(one.st_shndx) == in)
                found.push_back(one);
        return found;
    }

    // For each address that the driver puts in the kernels' bank, the byte that it is of.
    std::map<uint64_t, std::pair<std::string, uint64_t>> addresses() {
        std::map<uint64_t, std::pair<std::string, uint64_t>> found;
        const Elf64_Shdr list = section(".rela.nv.constant4");
        for (size_t offset = 0; offset < list.sh_size; offset += sizeof(Elf64_Rela)) {
            const auto one = at<Elf64_Rela>(list.sh_offset + offset);
            const Elf64_Sym target = symbol_at(ELF64_R_SYM(one.r_info));
            found[one.r_offset] = {name(target.st_shndx), target.st_value + one.r_addend};
        }
        return found;
    }

    // As CUDA 12 writes it.
    Elf in_abi_7() const {
        Elf old = *this;
        old.header().e_ident[EI_ABIVERSION] = 7;
        old.header().e_flags >>= 8;
        for (size_t i = 0; i < old.header().e_shnum; i++)
            old.section(i).sh_flags &= ~uint64_t{SHF_INFO_LINK};
        return old;
    }
};

} // namespace

class PruneCubin : public PoolTest {
protected:
    Elf compile(const char *source, const std::string &arch,
                std::vector<const char *> options = {}) {
        const Settings settings = {};
        Toolkit toolkit;
        nvrtcProgram program;
        size_t size = 0;
        if (toolkit_open(&pool, &settings, &toolkit)) throw std::runtime_error(failure_message());
        const Nvrtc &nvrtc = toolkit.nvrtc;
        const std::string target = "-arch=" + arch;
        options.push_back(target.c_str());
        nvrtc.nvrtcCreateProgram(&program, source, "test.cu", 0, nullptr, nullptr);
        EXPECT_EQ(
            nvrtc.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()),
            0);
        nvrtc.nvrtcGetCUBINSize(program, &size);
        std::string image(size, 0);
        nvrtc.nvrtcGetCUBIN(program, image.data());
        nvrtc.nvrtcDestroyProgram(&program);
        return {image};
    }

    // From memory of exactly its size, so that a sanitizer sees a read past the end.
    static Status prune(const std::string &image, std::vector<const char *> kernels,
                        std::string *made = nullptr, std::vector<const char *> variables = {}) {
        const std::vector<uint8_t> exact(image.begin(), image.end());
        Pool scratch = {};
        Bytes bytes;
        const Status status =
            prune_cubin(&scratch, {exact.data(), exact.size()}, {kernels.data(), kernels.size()},
                        {variables.data(), variables.size()}, &bytes);
        if (made) *made = string_of(bytes);
        pool_free(&scratch);
        return status;
    }

    static Elf pruned(const Elf &elf, const std::vector<const char *> &kernels,
                      const std::vector<const char *> &variables = {}) {
        Elf made;
        EXPECT_OK(prune(elf.image, kernels, &made.image, variables));
        return made;
    }

    static void expect_alike(Elf made, Elf wanted) {
        auto sections = made.describe();
        for (const auto &[name, lines] : wanted.describe()) {
            EXPECT_EQ(sections[name], lines) << name;
            sections.erase(name);
        }
        for (const auto &[name, lines] : sections) ADD_FAILURE() << name << " is left over";
        EXPECT_EQ(made.segments(), wanted.segments());
    }

    const std::vector<const char *> used = {"direct", "indirect"};
};

TEST_F(PruneCubin, ItMakesWhatTheCompilerWouldWithoutThoseKernels) {
    for (const char *arch : {"sm_80", "sm_89", "sm_90a", "sm_100", "sm_121"}) {
        SCOPED_TRACE(arch);
        const Elf whole = compile(SOURCE, arch), wanted = compile(SOURCE, arch, {"-DUSED_ONLY"});
        const Elf made = pruned(whole, used, {"chosen"});
        expect_alike(made, wanted);
        expect_alike(pruned(whole.in_abi_7(), used, {"chosen"}), wanted.in_abi_7());
        EXPECT_LT(made.image.size(), wanted.image.size());
        EXPECT_EQ(made.image.find("direct_too"), std::string::npos);
        EXPECT_TRUE(pruned(whole, {"indirect", "direct", "direct"}, {"chosen"}).image ==
                    made.image);
    }
}

// Such a build gives each device function a section, and calls it through a relocation.
TEST_F(PruneCubin, ADebugBuildKeepsItsDeviceFunctionsAndLosesItsDebuggingInformation) {
    for (const char *arch : {"sm_80", "sm_100"}) {
        SCOPED_TRACE(arch);
        Elf made = pruned(compile(SOURCE, arch, {"-G"}), used);
        EXPECT_EQ(made.code(), (Names{"_Z5twicef", "_Z6thricef", "direct", "indirect"}));
        EXPECT_EQ(made.image.find("debug_info"), std::string::npos);
        expect_alike(made, compile(SOURCE, arch, {"-G", "-DUSED_ONLY"}));
    }
}

TEST_F(PruneCubin, WithEveryKernelKeptOnlyDebuggingInformationGoes) {
    const Elf whole = compile(POINTERS, "sm_90", {"-lineinfo"});
    const Elf made = pruned(whole, {"alone", "pointer"});
    expect_alike(made, whole);
    EXPECT_EQ(made.image.find("debug_"), std::string::npos);
    EXPECT_TRUE(pruned(made, {"alone", "pointer"}).image == made.image);
}

TEST_F(PruneCubin, EachSectionsVariablesBecomeOneAndEveryAddressMeansTheSameByte) {
    Elf whole = compile(VARIABLES, "sm_90"), made = pruned(whole, {"reads"});
    EXPECT_EQ(whole.variables(".nv.global.init").size(), 4U);
    EXPECT_EQ(whole.variables(".nv.global").size(), 2U);
    for (const char *name : {".nv.global.init", ".nv.global"}) {
        const auto left = made.variables(name);
        ASSERT_EQ(left.size(), 1U) << name;
        EXPECT_EQ(left[0].st_value, 0U);
        EXPECT_EQ(left[0].st_size, whole.section(name).sh_size);
    }
    EXPECT_GE(whole.addresses().size(), 6U);
    EXPECT_EQ(made.addresses(), whole.addresses());
    for (const char *name : {".nv.global.init", ".nv.constant4", ".text.reads"})
        EXPECT_EQ(made.describe()[name], whole.describe()[name]) << name;
}

TEST_F(PruneCubin, AModuleCanBeSharedAfterwardsExactlyIfItCouldBefore) {
    const char *const messages = R"(
        extern "C" __global__ void reads(int *out) { printf("one"); printf("two"); })";
    for (const std::string &source :
         {std::string(messages), "__device__ int a = 1;" + std::string(messages),
          messages + std::string("\n__device__ int z = 1;")}) {
        Elf made = pruned(compile(source.c_str(), "sm_90"), {"reads"});
        Cubin read;
        ASSERT_OK(cubin_open(bytes_of(made.image), &read));
        EXPECT_EQ(made.variables(".nv.global.init").size(), 1U);
        EXPECT_EQ(read.has_variables, source != messages) << source;
    }
}

TEST_F(PruneCubin, VariablesStayApartUnlessAllIsPlain) {
    const auto count = [](Elf elf, const std::vector<const char *> &named = {}) {
        elf = pruned(elf, {"reads"}, named);
        return std::pair(elf.variables(".nv.global.init").size(),
                         elf.variables(".nv.global").size());
    };
    const auto with = [&](const char *more) {
        return compile((std::string(VARIABLES) + more).c_str(), "sm_90");
    };
    using Counts = std::pair<size_t, size_t>;
    EXPECT_EQ(count(with(""), {"words"}), Counts(4, 1));
    EXPECT_EQ(count(with(""), {"total"}), Counts(1, 2));
    EXPECT_EQ(count(with("__device__ __align__(32) int wide = 1;")), Counts(5, 1));
    EXPECT_EQ(count(with("__device__ __managed__ int both;")), Counts(1, 3));
    EXPECT_EQ(count(with("__device__ int *linked = words + 1;")), Counts(5, 1));
    EXPECT_EQ(count(compile(VARIABLES, "sm_100")), Counts(4, 2));
    // This has addresses in its instructions.
    EXPECT_EQ(count(compile(VARIABLES, "sm_90", {"-G"})), Counts(4, 2));
}

TEST_F(PruneCubin, AnyOneKindOfReferenceKeepsAKernel) {
    const Elf whole = compile(POINTERS, "sm_90", {"-G"});
    const auto only = [&](const std::string &reference) {
        Elf edited = whole;
        for (const char *name : {".rela.text.pointer", ".nv.info.pointer", ".nv.callgraph"})
            if (name != reference) edited.section(name).sh_size = 0;
        return edited;
    };
    for (const char *reference : {".rela.text.pointer", ".nv.info.pointer", ".nv.callgraph"})
        EXPECT_EQ(pruned(only(reference), {"pointer"}).code(), (Names{"pointed", "pointer"}))
            << reference;
    EXPECT_EQ(pruned(only(""), {"pointer"}).code(), Names{"pointer"});
    // What only a dropped kernel refers to goes too, unless the module lists or holds its address.
    EXPECT_EQ(pruned(only(".rela.text.pointer"), {"alone"}).code(), Names{"alone"});
    EXPECT_EQ(pruned(only(".nv.callgraph"), {"alone"}).code(), (Names{"alone", "pointed"}));
    Elf in_a_bank = compile(POINTERS, "sm_90");
    in_a_bank.section(".nv.callgraph").sh_size = 0;
    EXPECT_EQ(pruned(in_a_bank, {"alone"}).code(), (Names{"alone", "pointed"}));
}

TEST_F(PruneCubin, AnythingUnknownLeavesItAlone) {
    const Elf whole = compile(SOURCE, "sm_100");
    const auto word = [](Elf &elf, const char *section, size_t index) -> uint32_t & {
        return elf.at<uint32_t>(elf.section(section).sh_offset + 4 * index);
    };
    const std::pair<std::function<void(Elf &)>, const char *> cases[] = {
        {[](Elf &elf) { elf.header().e_ident[EI_ABIVERSION] = 9; }, "its ELF ABI, 9, is unknown"},
        {[](Elf &elf) { elf.header().e_type = ET_REL; }, "not a linked cubin"},
        {[](Elf &elf) { elf.section(".nv.compat").sh_type++; }, "'.nv.compat', of type 0x70000087"},
        {[&](Elf &elf) { word(elf, ".nv.info.last", 0) |= 0xff00; }, "the attribute 0xff"},
        {[&](Elf &elf) { word(elf, ".nv.info", 0) = 0x00081c04; }, "the attribute 0x1c"},
        {[&](Elf &elf) { word(elf, ".nv.callgraph", 1) = -5; }, "its section '.nv.callgraph'"},
        {[&](Elf &elf) { word(elf, ".nv.capmerc.text.last", 0)++; }, "refers to something unknown"},
        {[](Elf &elf) { elf.section(".nv.shared.last").sh_info++; }, "refers to something unknown"},
        {[](Elf &elf) { elf.image.replace(elf.image.find("vprintf"), 7, "cnpCall"); },
         "what 'cnpCall' can reach is unknown"},
        {[](Elf &elf) { elf.segment(3).p_memsz++; }, "the layout of its segments"},
        {[](Elf &elf) { elf.section(".text.last").sh_size += 256; }, "the layout of its sections"},
    };
    for (const auto &[edit, cause] : cases) {
        Elf edited = whole;
        std::string made;
        edit(edited);
        EXPECT_FAILURE(prune(edited.image, used, &made), STATUS_INVALID, cause);
        EXPECT_TRUE(made == edited.image);
    }
    EXPECT_FAILURE(prune(whole.image, {"absent"}), STATUS_INVALID, "'absent' has no section");
}

// One has Mercury, and the other has variables to join.
class PruneEither : public PruneCubin, public testing::WithParamInterface<bool> {
protected:
    Elf subject() { return GetParam() ? compile(POINTERS, "sm_100") : compile(VARIABLES, "sm_90"); }

    const char *kernel = GetParam() ? "pointer" : "reads";
};

INSTANTIATE_TEST_SUITE_P(Mercury, PruneEither, testing::Bool());

TEST_P(PruneEither, DamageIsRefusedOrGivesACubinThatIsSound) {
    Elf whole = subject();
    size_t refused = 0, accepted = 0;
    std::vector<bool> is_opaque(whole.image.size());
    for (size_t i = 0; i < whole.header().e_shnum; i++)
        if (const Elf64_Shdr one = whole.section(i); one.sh_type == SHT_PROGBITS)
            std::fill_n(is_opaque.begin() + static_cast<long>(one.sh_offset), one.sh_size, true);
    for (size_t at = 0; at < whole.image.size(); at++) {
        if (is_opaque[at]) continue;
        for (const int change : {0x01, 0xff}) {
            std::string damaged = whole.image, made;
            damaged[at] = static_cast<char>(damaged[at] ^ change);
            const Status status = prune(damaged, {kernel}, &made);
            ++(status ? refused : accepted);
            if (status)
                ASSERT_EQ(status, STATUS_INVALID) << at;
            else
                ASSERT_OK(prune(made, {kernel})) << " after damage at " << at;
        }
        ASSERT_EQ(prune(whole.image.substr(0, at), {kernel}), STATUS_INVALID) << at;
    }
    EXPECT_GT(refused, 1000U);
    EXPECT_GT(accepted, 1000U);
}

TEST_P(PruneEither, EachAllocationFailsInTurn) {
    const Elf whole = subject();
    const long live = allocations_live();
    for (long number = 1;; number++) {
        Pool scratch = {};
        Bytes made;
        fail_allocation(number);
        const Status status = prune_cubin(&scratch, bytes_of(whole.image), {&kernel, 1}, {}, &made);
        const bool failed = allocation_has_failed();
        fail_allocation(0);
        pool_free(&scratch);
        ASSERT_EQ(status, failed ? STATUS_ENVIRONMENT : STATUS_OK) << number;
        ASSERT_EQ(allocations_live(), live);
        if (!failed) break;
    }
}
