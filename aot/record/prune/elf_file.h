// A cubin taken apart into its sections, and put together again without some of them.
#pragma once

#include <elf.h>
#include <stdbool.h>

#include "base/pool.h"
#include "bundle/cubin.h"

// From sm_100 on, a cubin also has its code in a second form, Mercury, from which the driver can
// make code for a related GPU. That has symbols of its own, and sections with this flag.
enum { SECTION_IS_MERCURY = 0x10000000 };

enum {
    SECTION_INFO = 0x70000000,
    SECTION_CALL_GRAPH = 0x70000001,
    SECTION_PROTOTYPES = 0x70000002,
    SECTION_GLOBAL_INIT = 0x70000008,
    SECTION_RELOCATION_ACTIONS = 0x7000000b,
    SECTION_RESERVED_SHARED = 0x70000015,
    SECTION_MERCURY_CODE = 0x70000016,
    SECTION_MERCURY_USER_CONSTANTS = 0x7000007c,
    SECTION_MERCURY_ADDRESSES = 0x7000007d,
    SECTION_MERCURY_RELOCATIONS = 0x70000082,
    SECTION_MERCURY_INFO = 0x70000083,
    SECTION_MERCURY_CODE_CONSTANTS = 0x70000084,
    SECTION_MERCURY_SYMBOLS = 0x70000085,
    SECTION_COMPATIBILITY = 0x70000086,
    SECTION_MERCURY_CALL_GRAPH = 0x7000008a,
};

typedef struct {
    Elf64_Shdr header;
    const char *name;
    Bytes body;       // empty if it takes no room in the file
    uint32_t twin;    // the earlier section whose bytes it shares, or 0
    uint32_t segment; // the number of the one that holds it plus one, or 0
    bool is_dropped;
    bool *is_symbol_dropped; // of a table, beyond those in dropped sections. NULL if none is
} ElfSection;

typedef struct {
    Elf64_Ehdr header;
    ElfSection *sections;
    size_t section_count;
    Elf64_Phdr *segments;
    size_t segment_count;
} ElfFile;

// Points into the cubin's image. A file that elf_write would lay out otherwise is STATUS_INVALID.
Status elf_read(Pool *pool, const Cubin *cubin, ElfFile *file);
// Sets every offset, size and count. The caller has renumbered the sections.
Status elf_write(Pool *pool, ElfFile *file, Bytes *image);

// NULL unless the offset is in a table of strings.
const char *elf_string(const ElfFile *file, size_t section, uint32_t offset);
