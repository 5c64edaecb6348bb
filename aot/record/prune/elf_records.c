#include "aot/record/prune/elf_records.h"

#include <string.h>

// A name that ends in * stands for all that start so.
static bool matches(const char *pattern, const char *name) {
    const size_t length = strlen(pattern);
    return pattern[length - 1] == '*' ? strncmp(pattern, name, length - 1) == 0
                                      : strcmp(pattern, name) == 0;
}

static const struct {
    const char *name;
    uint32_t type;
    Content content;
} known_sections[] = {
    {".shstrtab", SHT_STRTAB, CONTENT_STRINGS},
    {".strtab", SHT_STRTAB, CONTENT_STRINGS},
    {".symtab", SHT_SYMTAB, CONTENT_SYMBOLS},
    {".text.*", SHT_PROGBITS, CONTENT_CODE},
    {".rel.*", SHT_REL, CONTENT_RELOCATIONS},
    {".rela.*", SHT_RELA, CONTENT_RELOCATIONS},
    {".debug_*", SHT_PROGBITS, CONTENT_DEBUG},
    {".nv_debug_*", SHT_PROGBITS, CONTENT_DEBUG},
    {".nv_debug.shared", SHT_NOBITS, CONTENT_DATA},
    {".note.nv.cuinfo", SHT_NOTE, CONTENT_DATA},
    {".note.nv.cuver", SHT_NOTE, CONTENT_DATA},
    {".note.nv.tkinfo", SHT_NOTE, CONTENT_DATA},
    {".nv.callgraph", SECTION_CALL_GRAPH, CONTENT_CALL_GRAPH},
    {".nv.compat", SECTION_COMPATIBILITY, CONTENT_DATA},
    {".nv.constant0.*", SHT_PROGBITS, CONTENT_DATA},
    {".nv.constant2.*", SHT_PROGBITS, CONTENT_DATA},
    {".nv.constant3", SHT_PROGBITS, CONTENT_DATA},
    {".nv.constant4", SHT_PROGBITS, CONTENT_DATA},
    {".nv.global", SHT_NOBITS, CONTENT_DATA},
    {".nv.global.init", SHT_PROGBITS, CONTENT_DATA},
    {".nv.info", SECTION_INFO, CONTENT_ATTRIBUTES},
    {".nv.info.*", SECTION_INFO, CONTENT_ATTRIBUTES},
    {".nv.prototype", SECTION_PROTOTYPES, CONTENT_PROTOTYPES},
    {".nv.rel.action", SECTION_RELOCATION_ACTIONS, CONTENT_DATA},
    {".nv.shared.*", SHT_NOBITS, CONTENT_DATA},
    {".nv.capmerc.text.*", SECTION_MERCURY_CODE, CONTENT_MERCURY_CODE},
    {".nv.merc.debug_*", SHT_PROGBITS, CONTENT_DEBUG},
    {".nv.merc.nv_debug_*", SHT_PROGBITS, CONTENT_DEBUG},
    {".nv.merc.nv.callgraph", SECTION_MERCURY_CALL_GRAPH, CONTENT_CALL_GRAPH},
    {".nv.merc.nv.constant.optimizer.*", SECTION_MERCURY_CODE_CONSTANTS, CONTENT_DATA},
    {".nv.merc.nv.constant.pic", SECTION_MERCURY_ADDRESSES, CONTENT_DATA},
    {".nv.merc.nv.constant.user", SECTION_MERCURY_USER_CONSTANTS, CONTENT_DATA},
    {".nv.merc.nv.global.init", SECTION_GLOBAL_INIT, CONTENT_DATA},
    {".nv.merc.nv.info", SECTION_MERCURY_INFO, CONTENT_ATTRIBUTES},
    {".nv.merc.nv.info.*", SECTION_MERCURY_INFO, CONTENT_ATTRIBUTES},
    {".nv.merc.nv.shared.reserved.*", SECTION_RESERVED_SHARED, CONTENT_DATA},
    {".nv.merc.rela.*", SECTION_MERCURY_RELOCATIONS, CONTENT_RELOCATIONS},
    {".nv.merc.symtab", SECTION_MERCURY_SYMBOLS, CONTENT_SYMBOLS},
};

Status elf_content(const ElfSection *section, Content *content) {
    for (size_t i = 0; i < LENGTH(known_sections); i++) {
        if (known_sections[i].type != section->header.sh_type ||
            !matches(known_sections[i].name, section->name))
            continue;
        *content = known_sections[i].content;
        return STATUS_OK;
    }
    return FAILURE(STATUS_INVALID, "its section '%.100s', of type 0x%x, is unknown", section->name,
                   section->header.sh_type);
}

// The functions that launch kernels from the device must never be listed here.
bool elf_is_plain_import(const char *name) {
    static const char *const imports[] = {
        "__assertfail",       "free",   "malloc", "vprintf", "__cuda_syscall_cp_async_bulk*",
        ".nv.reservedSmem.*", "__UDT*", "__UFT*"};
    for (size_t i = 0; i < LENGTH(imports); i++)
        if (matches(imports[i], name)) return true;
    return !name[0];
}

uint32_t elf_word(Bytes bytes, size_t at) {
    uint32_t word;
    memcpy(&word, bytes.data + at, sizeof word);
    return word;
}

static Status malformed(const ElfSection *section) {
    return FAILURE(STATUS_INVALID, "a record of its section '%.100s' is unknown", section->name);
}

// An attribute is a form byte, an id byte, and a 16-bit field that is either the value or the
// length of the value that follows.
enum { FORM_SIZED = 4, ATTRIBUTE_HEAD = 4 };

typedef enum {
    HOLDS_UNKNOWN,
    HOLDS_NUMBERS,      // flags, counts, and offsets in the function's own code
    HOLDS_SUBJECT,      // a function, and a number
    HOLDS_FIRST_SYMBOL, // a symbol, and numbers
    HOLDS_SYMBOLS,
} Holding;

// Each is named as cuobjdump names it, after EIATTR_.
static const Holding holdings[256] = {
    [0x04] = HOLDS_NUMBERS,      // CTAIDZ_USED
    [0x05] = HOLDS_NUMBERS,      // MAX_THREADS
    [0x0a] = HOLDS_FIRST_SYMBOL, // PARAM_CBANK
    [0x0f] = HOLDS_SYMBOLS,      // EXTERNS
    [0x10] = HOLDS_NUMBERS,      // REQNTID
    [0x11] = HOLDS_SUBJECT,      // FRAME_SIZE
    [0x12] = HOLDS_SUBJECT,      // MIN_STACK_SIZE
    [0x17] = HOLDS_NUMBERS,      // KPARAM_INFO
    [0x19] = HOLDS_NUMBERS,      // CBANK_PARAM_SIZE
    [0x1b] = HOLDS_NUMBERS,      // MAXREG_COUNT
    [0x1c] = HOLDS_NUMBERS,      // EXIT_INSTR_OFFSETS
    [0x1d] = HOLDS_NUMBERS,      // S2RCTAID_INSTR_OFFSETS
    [0x1e] = HOLDS_NUMBERS,      // CRS_STACK_SIZE
    [0x21] = HOLDS_NUMBERS,      // EXPLICIT_CACHING
    [0x23] = HOLDS_SUBJECT,      // MAX_STACK_SIZE
    [0x25] = HOLDS_NUMBERS,      // LD_CACHEMOD_INSTR_OFFSETS
    [0x27] = HOLDS_NUMBERS,      // ATOM_SYS_INSTR_OFFSETS
    [0x28] = HOLDS_NUMBERS,      // COOP_GROUP_INSTR_OFFSETS
    [0x29] = HOLDS_NUMBERS,      // COOP_GROUP_MASK_REGIDS
    [0x2a] = HOLDS_NUMBERS,      // SW1850030_WAR
    [0x2b] = HOLDS_NUMBERS,      // WMMA_USED
    [0x2d] = HOLDS_NUMBERS,      // ATOMF16_EMUL_INSTR_OFFSETS
    [0x2e] = HOLDS_NUMBERS,      // ATOM16_EMUL_INSTR_REG_MAP
    [0x2f] = HOLDS_SUBJECT,      // REGCOUNT
    [0x30] = HOLDS_NUMBERS,      // SW2393858_WAR
    [0x31] = HOLDS_NUMBERS,      // INT_WARP_WIDE_INSTR_OFFSETS
    [0x34] = HOLDS_NUMBERS,      // INDIRECT_BRANCH_TARGETS
    [0x35] = HOLDS_NUMBERS,      // SW2861232_WAR
    [0x36] = HOLDS_NUMBERS,      // SW_WAR
    [0x37] = HOLDS_NUMBERS,      // CUDA_API_VERSION
    [0x38] = HOLDS_NUMBERS,      // NUM_MBARRIERS
    [0x39] = HOLDS_NUMBERS,      // MBARRIER_INSTR_OFFSETS
    [0x3d] = HOLDS_NUMBERS,      // CTA_PER_CLUSTER
    [0x3e] = HOLDS_NUMBERS,      // EXPLICIT_CLUSTER
    [0x3f] = HOLDS_NUMBERS,      // MAX_CLUSTER_RANK
    [0x40] = HOLDS_NUMBERS,      // INSTR_REG_MAP
    [0x41] = HOLDS_NUMBERS,      // RESERVED_SMEM_USED
    [0x42] = HOLDS_NUMBERS,      // RESERVED_SMEM_0_SIZE
    [0x44] = HOLDS_NUMBERS,      // UNUSED_LOAD_BYTE_OFFSET
    [0x45] = HOLDS_NUMBERS,      // KPARAM_INFO_V2
    [0x46] = HOLDS_NUMBERS,      // SYSCALL_OFFSETS
    [0x47] = HOLDS_NUMBERS,      // SW_WAR_MEMBAR_SYS_INSTR_OFFSETS
    [0x4a] = HOLDS_NUMBERS,      // VRC_CTA_INIT_COUNT
    [0x4c] = HOLDS_NUMBERS,      // NUM_BARRIERS
    [0x4f] = HOLDS_NUMBERS,      // AT_ENTRY_FRAGMENTS
    [0x50] = HOLDS_NUMBERS,      // SPARSE_MMA_MASK
    [0x51] = HOLDS_NUMBERS,      // TCGEN05_1CTA_USED
    [0x52] = HOLDS_NUMBERS,      // TCGEN05_2CTA_USED
    [0x53] = HOLDS_NUMBERS,      // GEN_ERRBAR_AT_EXIT
    [0x54] = HOLDS_NUMBERS,      // REG_RECONFIG
    [0x55] = HOLDS_NUMBERS,      // ANNOTATIONS
    [0x57] = HOLDS_NUMBERS,      // STACK_CANARY_TRAP_OFFSETS
    [0x59] = HOLDS_NUMBERS,      // LOCAL_CTA_ASYNC_STORE_OFFSETS
    [0x5a] = HOLDS_NUMBERS,      // MERCURY_FINALIZER_OPTIONS
    [0x5b] = HOLDS_NUMBERS,      // BLOCKS_ARE_CLUSTERS
    [0x5f] = HOLDS_NUMBERS,      // MERCURY_ISA_VERSION
    [0x62] = HOLDS_NUMBERS,      // CLUSTER_LAUNCH_CONTROL_USED
    [0x66] = HOLDS_NUMBERS,      // LANGUAGE
    [0x6b] = HOLDS_NUMBERS,      // NVSAL_SW_WAR
    [0x6d] = HOLDS_NUMBERS,      // PREEXIT_USED
};

static Status read_attribute(const ElfSection *section, Record *record) {
    const uint8_t form = record->bytes.data[0], id = record->bytes.data[1];
    const size_t length = record->bytes.size - ATTRIBUTE_HEAD, words = length / sizeof(uint32_t);
    const bool is_whole = length % sizeof(uint32_t) == 0;
    bool is_known = false;
    switch (holdings[id]) {
    // Among the module's own attributes, a value would have to say whose it is.
    case HOLDS_NUMBERS: is_known = section->header.sh_info || length == 0; break;
    case HOLDS_SUBJECT:
        is_known = is_whole && words == 2;
        record->subject = (Words){ATTRIBUTE_HEAD, 1};
        break;
    case HOLDS_FIRST_SYMBOL:
    case HOLDS_SYMBOLS:
        is_known = is_whole && words > 0;
        record->needs = (Words){ATTRIBUTE_HEAD, holdings[id] == HOLDS_SYMBOLS ? words : 1};
        break;
    case HOLDS_UNKNOWN: break;
    }
    if (is_known && form >= 1 && form <= FORM_SIZED) return STATUS_OK;
    return FAILURE(STATUS_INVALID, "the attribute 0x%x in its section '%.100s' is unknown", id,
                   section->name);
}

// A call graph is lists of pairs. Each starts with 0 and the negative of its number.
enum { LIST_CALLS = 1, LIST_ADDRESS_TAKEN, LIST_INDIRECT_CALLS, LIST_ADDRESS_USES };

static Status read_call(const ElfSection *section, Record *record) {
    const Words first = {0, 1}, second = {sizeof(uint32_t), 1};
    const bool is_heading = elf_word(record->bytes, first.at) == 0;
    if (is_heading) record->list = -elf_word(record->bytes, second.at);
    if (record->list < LIST_CALLS || record->list > LIST_ADDRESS_USES) return malformed(section);
    if (is_heading) return STATUS_OK;
    // Anything might be given the address of a function, so the module needs that.
    *(record->list == LIST_ADDRESS_TAKEN ? &record->needs : &record->subject) = first;
    const bool has_prototype =
        record->list == LIST_ADDRESS_TAKEN || record->list == LIST_INDIRECT_CALLS;
    *(has_prototype ? &record->strings : &record->needs) = second;
    return STATUS_OK;
}

static size_t record_size(const ElfSection *section, Content content, Bytes rest) {
    if (content == CONTENT_RELOCATIONS)
        return section->header.sh_type == SHT_REL ? sizeof(Elf64_Rel) : sizeof(Elf64_Rela);
    if (content != CONTENT_ATTRIBUTES) return 2 * sizeof(uint32_t);
    const bool is_sized = rest.size >= ATTRIBUTE_HEAD && rest.data[0] == FORM_SIZED;
    return ATTRIBUTE_HEAD + (is_sized ? elf_word(rest, 0) >> 16 : 0);
}

Status elf_next_record(const ElfSection *section, Content content, Bytes *rest, Record *record) {
    const size_t size = record_size(section, content, *rest);
    if (size > rest->size || (content != CONTENT_ATTRIBUTES && section->header.sh_entsize != size))
        return malformed(section);
    *record = (Record){.bytes = {rest->data, size}, .list = record->list};
    *rest = (Bytes){rest->data + size, rest->size - size};
    if (content == CONTENT_ATTRIBUTES) return read_attribute(section, record);
    if (content == CONTENT_CALL_GRAPH) return read_call(section, record);
    if (content == CONTENT_RELOCATIONS) {
        record->needs = (Words){offsetof(Elf64_Rel, r_info) + sizeof(uint32_t), 1};
    } else {
        record->subject = (Words){0, 1};
        record->strings = (Words){sizeof(uint32_t), 1};
    }
    return STATUS_OK;
}
