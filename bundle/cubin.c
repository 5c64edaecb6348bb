#include "bundle/cubin.h"

#include <elf.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/round.h"
#include "base/suggest.h"

// A `.nv.info` section is a run of attributes: a form byte, an id byte, and a 16-bit field that is
// either the value or the length of the value that follows.
enum { FORM_SIZED = 4 };
enum {
    INFO_MAX_THREADS = 0x05,
    INFO_REQUIRED_BLOCK = 0x10,
    INFO_PARAMETER = 0x17,
    INFO_ARGUMENT_BYTES = 0x19,
    INFO_REGISTERS = 0x2f,
    INFO_CLUSTER = 0x3d,
    INFO_LARGE_PARAMETER = 0x45,
};
// Flags of the header, an attribute of `.nv.compat`, and an offset in `.note.nv.cuinfo`.
enum { ABI_7_SPECIFIC = 0x800, ABI_8_SPECIFIC = 0x8, COMPAT_SPECIFIC = 0x09, NOTE_RELEASE_AT = 28 };
enum {
    SYMBOL_IS_ENTRY = 0x10,
    SYMBOL_CUDA_OBJECT = 13,
    PARAMETERS_MAX = 32768,
    SYSTEM_SHARED = 1024
};

typedef struct {
    uint8_t id;
    uint16_t field;
    uint32_t words[3];
} Info;

static Status malformed(const char *what) {
    return FAILURE(STATUS_CORRUPT, "the cubin's %s is malformed", what);
}

static Elf64_Shdr section_at(const Cubin *cubin, size_t index) {
    Elf64_Shdr section;
    memcpy(&section, cubin->image.data + cubin->section_table + index * sizeof section,
           sizeof section);
    return section;
}

// Empty for a section that doesn't exist or has no bytes in the file.
static Bytes section_body(const Cubin *cubin, size_t index) {
    if (index == 0 || index >= cubin->section_count) return (Bytes){0};
    const Elf64_Shdr section = section_at(cubin, index);
    if (section.sh_type == SHT_NOBITS ||
        !within(section.sh_offset, section.sh_size, cubin->image.size))
        return (Bytes){0};
    return (Bytes){cubin->image.data + section.sh_offset, section.sh_size};
}

static const char *string_at(Bytes table, uint32_t offset) {
    return offset < table.size && table.data[table.size - 1] == 0
               ? (const char *)table.data + offset
               : "";
}

static const char *after(const char *text, const char *prefix) {
    for (; *prefix; prefix++, text++)
        if (*text != *prefix) return NULL;
    return text;
}

static Status next_info(Bytes *rest, Info *info) {
    if (rest->size < 4) return malformed("list of attributes");
    *info = (Info){.id = rest->data[1], .field = (uint16_t)(rest->data[2] | rest->data[3] << 8)};
    const size_t length = rest->data[0] == FORM_SIZED ? info->field : 0;
    if (length > rest->size - 4) return malformed("list of attributes");
    memcpy(info->words, rest->data + 4, length < sizeof info->words ? length : sizeof info->words);
    rest->data += 4 + length;
    rest->size -= 4 + length;
    return STATUS_OK;
}

// The header has the architecture. Before CUDA 13 it also says whether the code is specific to it.
static void read_header_marks(const Elf64_Ehdr *header, Cubin *cubin) {
    const bool is_abi_7 = header->e_ident[EI_ABIVERSION] < 8;
    const bool is_specific = header->e_flags & (is_abi_7 ? ABI_7_SPECIFIC : ABI_8_SPECIFIC);
    cubin->target = (Target){(is_abi_7 ? header->e_flags : header->e_flags >> 8) & 0xff,
                             is_specific ? TARGET_SPECIFIC : TARGET_PLAIN};
    // ABI 7 has the release here, as 129 for 12.9. ABI 8 came with CUDA 12.
    cubin->cuda_major = is_abi_7 ? header->e_version / 10 : 12;
}

// From CUDA 13, two sections say whether the code is specific and which release made it.
static Status read_section_marks(const char *name, Bytes body, Cubin *cubin) {
    if (strcmp(name, ".note.nv.cuinfo") == 0 && body.size >= NOTE_RELEASE_AT + sizeof(uint16_t)) {
        uint16_t release;
        memcpy(&release, body.data + NOTE_RELEASE_AT, sizeof release);
        cubin->cuda_major = release / 10U;
    }
    if (strcmp(name, ".nv.compat") != 0) return STATUS_OK;
    for (Info info; body.size;) {
        TRY(next_info(&body, &info));
        if (info.id == COMPAT_SPECIFIC && info.field) cubin->target.kind = TARGET_SPECIFIC;
    }
    return STATUS_OK;
}

static Status read_sections(Cubin *cubin) {
    const Bytes names = section_body(cubin, cubin->names_section);
    for (size_t i = 1; i < cubin->section_count; i++) {
        const Elf64_Shdr section = section_at(cubin, i);
        const char *name = string_at(names, section.sh_name);
        // NVIDIA's own section types include some that, like SHT_NOBITS, take no room in the file.
        const bool in_file = section.sh_type != SHT_NOBITS &&
                             (section.sh_type < SHT_LOPROC || after(name, ".nv.info"));
        if (in_file && !within(section.sh_offset, section.sh_size, cubin->image.size))
            return malformed("section table");
        if (section.sh_type == SHT_SYMTAB) cubin->symbols_section = i;
        if (strcmp(name, ".nv.info") == 0) cubin->info_section = i;
        TRY(read_section_marks(name, section_body(cubin, i), cubin));
    }
    return cubin->symbols_section && names.size ? STATUS_OK : malformed("section table");
}

// Returns false past the last.
static bool symbol_at(const Cubin *cubin, size_t index, Elf64_Sym *symbol, const char **name) {
    const Bytes symbols = section_body(cubin, cubin->symbols_section);
    if (index >= symbols.size / sizeof *symbol) return false;
    memcpy(symbol, symbols.data + index * sizeof *symbol, sizeof *symbol);
    *name = string_at(section_body(cubin, section_at(cubin, cubin->symbols_section).sh_link),
                      symbol->st_name);
    return true;
}

// Tells a program's own variables from the toolkit's constexpr objects and the compiler's strings.
static bool is_toolkit_constant(const char *name) {
    static const char *const prefixes[] = {"$str", "__unnamed_", "__cudart_"};
    static const char *const spaces[] = {"2nv", "3cub", "4cuda", "6thrust", "18cooperative_groups"};
    for (size_t i = 0; i < LENGTH(prefixes); i++)
        if (after(name, prefixes[i])) return true;
    const char *scope = after(name, "_ZN");
    char *wrapper;
    // What has internal linkage is wrapped in a namespace of the compiler's making.
    const size_t length = scope ? strtoul(scope, &wrapper, 10) : 0;
    if (scope && after(wrapper, "_INTERNAL_") && length < strlen(wrapper)) scope = wrapper + length;
    for (size_t i = 0; scope && i < LENGTH(spaces); i++)
        if (after(scope, spaces[i])) return true;
    return false;
}

bool cubin_next_variable(const Cubin *cubin, size_t *next, CubinVariable *variable) {
    Elf64_Sym symbol;
    const char *name;
    while (symbol_at(cubin, (*next)++, &symbol, &name)) {
        const int type = ELF64_ST_TYPE(symbol.st_info);
        if ((type != STT_OBJECT && type != SYMBOL_CUDA_OBJECT) || symbol.st_size == 0 ||
            symbol.st_shndx >= cubin->section_count)
            continue;
        const char *section = string_at(section_body(cubin, cubin->names_section),
                                        section_at(cubin, symbol.st_shndx).sh_name);
        const bool is_constant = strcmp(section, ".nv.constant3") == 0;
        if ((!is_constant && !after(section, ".nv.global")) || is_toolkit_constant(name)) continue;
        const Bytes body = section_body(cubin, symbol.st_shndx);
        const bool has_initial = body.data && within(symbol.st_value, symbol.st_size, body.size);
        *variable = (CubinVariable){
            name,        symbol.st_size,  has_initial ? body.data + symbol.st_value : NULL,
            is_constant, symbol.st_shndx, symbol.st_value};
        return true;
    }
    return false;
}

bool cubin_variable_is_linked(const Cubin *cubin, const CubinVariable *variable) {
    for (size_t i = 1; i < cubin->section_count; i++) {
        const Elf64_Shdr section = section_at(cubin, i);
        if ((section.sh_type != SHT_REL && section.sh_type != SHT_RELA) ||
            section.sh_info != variable->section)
            continue;
        const Bytes body = section_body(cubin, i);
        const size_t size = section.sh_type == SHT_REL ? sizeof(Elf64_Rel) : sizeof(Elf64_Rela);
        for (size_t at = 0; at + size <= body.size; at += size) {
            uint64_t offset;
            memcpy(&offset, body.data + at, sizeof offset);
            if (offset - variable->offset < variable->size) return true;
        }
    }
    return false;
}

Status cubin_open(Bytes image, Cubin *cubin) {
    Elf64_Ehdr header = {0};
    if (image.size >= sizeof header) memcpy(&header, image.data, sizeof header);
    // The driver would compile anything else, PTX above all.
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
        header.e_machine != EM_CUDA || header.e_type != ET_EXEC)
        return FAILURE(STATUS_CORRUPT, "the module is not a linked cubin");
    if (header.e_shentsize != sizeof(Elf64_Shdr) ||
        !within(header.e_shoff, sizeof(Elf64_Shdr), image.size) ||
        !within(header.e_phoff, (uint64_t)header.e_phnum * header.e_phentsize, image.size))
        return malformed("header");
    *cubin = (Cubin){.image = image, .section_table = header.e_shoff};
    read_header_marks(&header, cubin);
    const Elf64_Shdr first = section_at(cubin, 0);
    cubin->section_count = header.e_shnum ? header.e_shnum : first.sh_size;
    cubin->names_section = header.e_shstrndx == SHN_XINDEX ? first.sh_link : header.e_shstrndx;
    if (cubin->section_count > (image.size - header.e_shoff) / sizeof first)
        return malformed("header");
    TRY(read_sections(cubin));
    CubinVariable variable;
    for (size_t next = 0; !cubin->has_variables && cubin_next_variable(cubin, &next, &variable);)
        cubin->has_variables = !variable.is_constant;
    return STATUS_OK;
}

static Status read_parameter(Pool *pool, const Info *info, CubinKernel *kernel) {
    const uint32_t ordinal = info->words[1] & 0xffff;
    if (ordinal >= PARAMETERS_MAX) return malformed("parameter table");
    while (kernel->parameter_count <= ordinal)
        APPEND(pool, kernel->parameters, kernel->parameter_count, (Parameter){0});
    kernel->parameters[ordinal] = (Parameter){
        .offset = info->words[1] >> 16,
        .size = info->id == INFO_PARAMETER ? info->words[2] >> 18 : info->words[2] & 0xffff,
    };
    return STATUS_OK;
}

static Status read_kernel_info(Pool *pool, Bytes rest, CubinKernel *kernel) {
    for (Info info; rest.size;) {
        TRY(next_info(&rest, &info));
        if (info.id == INFO_PARAMETER || info.id == INFO_LARGE_PARAMETER)
            TRY(read_parameter(pool, &info, kernel));
        if (info.id == INFO_ARGUMENT_BYTES) kernel->argument_bytes = info.field;
        if (info.id == INFO_MAX_THREADS)
            kernel->max_threads = (uint64_t)info.words[0] * info.words[1] * info.words[2];
        if (info.id == INFO_REQUIRED_BLOCK)
            memcpy(kernel->required_block, info.words, sizeof info.words);
        if (info.id == INFO_CLUSTER) memcpy(kernel->cluster, info.words, sizeof info.words);
    }
    for (size_t i = 0; i < kernel->parameter_count; i++) {
        const Parameter parameter = kernel->parameters[i];
        if (parameter.size == 0 || parameter.offset + parameter.size > kernel->argument_bytes)
            return malformed("parameter table");
    }
    return STATUS_OK;
}

// The number of the kernel's symbol, or 0. Every kernel on the way is offered to `suggestion`, if
// there is one.
static size_t find_entry(const Cubin *cubin, const char *wanted, Suggestion *suggestion) {
    Elf64_Sym symbol;
    const char *name;
    for (size_t i = 1; symbol_at(cubin, i, &symbol, &name); i++) {
        if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || !(symbol.st_other & SYMBOL_IS_ENTRY) ||
            symbol.st_shndx == SHN_UNDEF)
            continue;
        if (suggestion) suggestion_offer(suggestion, name);
        if (strcmp(name, wanted) == 0) return i;
    }
    return 0;
}

bool cubin_has_kernel(const Cubin *cubin, const char *symbol) {
    return find_entry(cubin, symbol, NULL);
}

size_t cubin_kernel_count(const Cubin *cubin) {
    Suggestion counter = {.wanted = ""};
    find_entry(cubin, "", &counter);
    return counter.offered;
}

Status cubin_kernel(Pool *pool, const Cubin *cubin, const char *symbol, CubinKernel *kernel) {
    *kernel = (CubinKernel){0};
    const size_t entry = find_entry(cubin, symbol, NULL);
    if (!entry) {
        Suggestion suggestion = {.wanted = symbol};
        find_entry(cubin, symbol, &suggestion);
        return SUGGESTING(&suggestion,
                          failure_set(0, "the machine code has no kernel '%s'", symbol));
    }
    const Bytes names = section_body(cubin, cubin->names_section);
    size_t info_section = 0;
    for (size_t i = 1; i < cubin->section_count; i++) {
        const Elf64_Shdr section = section_at(cubin, i);
        const char *name = string_at(names, section.sh_name);
        const char *info_of = after(name, ".nv.info."), *shared_of = after(name, ".nv.shared.");
        const char *code_of = after(name, ".text.");
        if (code_of && strcmp(code_of, symbol) == 0) kernel->code = section_body(cubin, i);
        if (info_of && strcmp(info_of, symbol) == 0) info_section = i;
        if (shared_of && strcmp(shared_of, symbol) == 0)
            kernel->static_shared = (uint32_t)section.sh_size;
    }
    if (!info_section) return malformed("section table");
    // From sm_90 on, the section starts with the part that the system keeps.
    if (cubin->target.sm >= 90 && kernel->static_shared >= SYSTEM_SHARED)
        kernel->static_shared -= SYSTEM_SHARED;
    Info info;
    for (Bytes rest = section_body(cubin, cubin->info_section); rest.size;) {
        TRY(next_info(&rest, &info));
        if (info.id == INFO_REGISTERS && info.words[0] == entry) kernel->registers = info.words[1];
    }
    return read_kernel_info(pool, section_body(cubin, info_section), kernel);
}

static Status check_extents(const char *what, const uint32_t extents[3], const uint32_t limits[3]) {
    for (int i = 0; i < 3; i++)
        if (extents[i] < 1 || extents[i] > limits[i])
            return FAILURE(STATUS_INVALID, "the %s's %c size is %u; it must be from 1 to %u", what,
                           'x' + i, extents[i], limits[i]);
    return STATUS_OK;
}

Status kernel_check_grid(const CubinKernel *kernel, const uint32_t grid[3]) {
    TRY(check_extents("grid", grid, (uint32_t[]){INT32_MAX, 65535, 65535}));
    // With __block_size__ the grid counts clusters, not blocks.
    for (int i = 0; i < 3 && !kernel->required_block[0]; i++)
        if (kernel->cluster[i] && grid[i] % kernel->cluster[i])
            return FAILURE(
                STATUS_INVALID,
                "the grid's %c size is %u; the kernel's __cluster_dims__ need a multiple of %u",
                'x' + i, grid[i], kernel->cluster[i]);
    return STATUS_OK;
}

Status kernel_check_block(const CubinKernel *kernel, const uint32_t block[3]) {
    enum { THREADS_MAX = 1024, REGISTERS_MAX = 65536 };
    TRY(check_extents("block", block, (uint32_t[]){THREADS_MAX, THREADS_MAX, 64}));
    const uint32_t threads = block[0] * block[1] * block[2], *required = kernel->required_block;
    if (threads > THREADS_MAX)
        return FAILURE(STATUS_INVALID, "the block has %u threads; the most is %d", threads,
                       THREADS_MAX);
    if (kernel->max_threads && threads > kernel->max_threads)
        return FAILURE(STATUS_INVALID,
                       "the block has %u threads; the kernel's __launch_bounds__ allow %" PRIu64,
                       threads, kernel->max_threads);
    if (required[0] && memcmp(required, block, sizeof kernel->required_block) != 0)
        return FAILURE(STATUS_INVALID, "the kernel was compiled for a block of %u, %u, %u",
                       required[0], required[1], required[2]);
    // Registers are handed out eight to a thread, and to four warps at a time.
    if (round_up(kernel->registers, 8) * round_up(threads, 128) > REGISTERS_MAX)
        return FAILURE(STATUS_INVALID,
                       "%u threads of %u registers each don't fit in a block; use fewer threads, "
                       "or add __launch_bounds__(%u)",
                       threads, kernel->registers, threads);
    return STATUS_OK;
}

Status kernel_check_shared(const CubinKernel *kernel, Target target, uint32_t dynamic_bytes) {
    if ((uint64_t)kernel->static_shared + dynamic_bytes <= target_shared_limit(target))
        return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "%u bytes of dynamic and %u of static shared memory are more than the %u that a "
                   "block has on %s",
                   dynamic_bytes, kernel->static_shared, target_shared_limit(target),
                   target_name(target).text);
}
