#include "aot/record/prune/variables.h"

#include <string.h>

// The driver is not known to align a variable further.
enum { JOINED_ALIGNMENT_MAX = 16 };
// R_CUDA_64, as in the constant bank from which kernels read their variables' addresses.
enum { RELOCATION_ADDRESS = 2 };

// One section of variables.
typedef struct {
    Pool *pool;
    ElfFile *file;
    const Content *contents;
    ElfSection *table;
    uint32_t section;
} Joiner;

static bool is_inside(const Joiner *joiner, uint32_t symbol) {
    return symbol_at(joiner->table, symbol).st_shndx == joiner->section;
}

static bool is_variable(const Joiner *joiner, uint32_t symbol) {
    return is_inside(joiner, symbol) &&
           ELF64_ST_TYPE(symbol_at(joiner->table, symbol).st_info) != STT_SECTION;
}

static bool is_named(Symbols named, const char *name) {
    for (size_t i = 0; i < named.count; i++)
        if (strcmp(named.items[i], name) == 0) return true;
    return false;
}

// Returns 0 unless all are plain. A managed variable says so in st_other.
static size_t count_plain(const Joiner *joiner, Symbols named) {
    const uint64_t size = joiner->file->sections[joiner->section].header.sh_size;
    size_t count = 0;
    for (uint32_t i = 0; i < symbol_count(joiner->table); i++) {
        if (!is_variable(joiner, i)) continue;
        const Elf64_Sym symbol = symbol_at(joiner->table, i);
        if (ELF64_ST_TYPE(symbol.st_info) != STT_OBJECT || symbol.st_other ||
            symbol.st_value > size || symbol.st_size > size - symbol.st_value ||
            is_named(named,
                     elf_string(joiner->file, joiner->table->header.sh_link, symbol.st_name)))
            return 0;
        count++;
    }
    return count;
}

static bool is_plain_use(const Joiner *joiner, const ElfSection *user, const Record *record) {
    if (record->subject.count && is_inside(joiner, elf_word(record->bytes, record->subject.at)))
        return false;
    for (size_t i = 0; i < record->needs.count; i++) {
        const uint32_t symbol = elf_word(record->bytes, record->needs.at + i * sizeof symbol);
        if (is_inside(joiner, symbol) &&
            (user->header.sh_type != SHT_RELA || !is_variable(joiner, symbol) ||
             elf_word(record->bytes, offsetof(Elf64_Rela, r_info)) != RELOCATION_ADDRESS))
            return false;
    }
    return true;
}

static bool has_plain_uses(const Joiner *joiner) {
    for (size_t i = 1; i < joiner->file->section_count; i++) {
        const ElfSection *user = &joiner->file->sections[i];
        if (user->is_dropped || joiner->contents[i] < CONTENT_RELOCATIONS) continue;
        // The driver writes addresses into some of the variables.
        if (user->header.sh_info == joiner->section && user->body.size) return false;
        Record record = {0};
        for (Bytes rest = user->body; rest.size;)
            if (elf_next_record(user, joiner->contents[i], &rest, &record) ||
                !is_plain_use(joiner, user, &record))
                return false;
    }
    return true;
}

// The loader tells by their names whether a module has variables that kernels may write, and shares
// it only if it has none. So the one that stays is such a variable, if there is any.
static uint32_t choose_survivor(const Joiner *joiner, const Cubin *cubin) {
    CubinVariable variable;
    for (size_t next = 0; cubin_next_variable(cubin, &next, &variable);)
        if (variable.section == joiner->section) return (uint32_t)next - 1;
    uint32_t first = 0;
    while (!is_variable(joiner, first)) first++;
    return first;
}

static Status copy_body(Pool *pool, ElfSection *section, uint8_t **body) {
    NEED(*body = pool_copy(pool, section->body.data, section->body.size));
    section->body.data = *body;
    return STATUS_OK;
}

static Status redirect(const Joiner *joiner, ElfSection *relocations, uint32_t survivor) {
    uint8_t *body;
    TRY(copy_body(joiner->pool, relocations, &body));
    for (size_t at = 0; at < relocations->body.size; at += sizeof(Elf64_Rela)) {
        Elf64_Rela one;
        memcpy(&one, body + at, sizeof one);
        const uint32_t symbol = ELF64_R_SYM(one.r_info);
        if (!is_inside(joiner, symbol)) continue;
        one.r_info = ELF64_R_INFO(survivor, RELOCATION_ADDRESS);
        one.r_addend =
            (int64_t)((uint64_t)one.r_addend + symbol_at(joiner->table, symbol).st_value);
        memcpy(body + at, &one, sizeof one);
    }
    return STATUS_OK;
}

static Status join(const Joiner *joiner, uint32_t survivor) {
    ElfSection *sections = joiner->file->sections, *table = joiner->table;
    for (ElfSection *user = sections; user < sections + joiner->file->section_count; user++)
        if (!user->is_dropped && user->header.sh_type == SHT_RELA && user->body.size)
            TRY(redirect(joiner, user, survivor));
    if (!table->is_symbol_dropped) NEW(joiner->pool, table->is_symbol_dropped, symbol_count(table));
    for (uint32_t i = 0; i < symbol_count(table); i++)
        table->is_symbol_dropped[i] |= is_variable(joiner, i) && i != survivor;
    Elf64_Sym whole = symbol_at(table, survivor);
    whole.st_value = 0;
    whole.st_size = sections[joiner->section].header.sh_size;
    uint8_t *body;
    TRY(copy_body(joiner->pool, table, &body));
    memcpy(body + survivor * sizeof whole, &whole, sizeof whole);
    return STATUS_OK;
}

Status variables_join(Pool *pool, const Cubin *cubin, ElfFile *file, const Content *contents,
                      Symbols named) {
    Joiner joiner = {.pool = pool, .file = file, .contents = contents};
    for (size_t i = 1; i < file->section_count; i++) {
        if (contents[i] != CONTENT_SYMBOLS) continue;
        // Mercury lists the variables again, and what the driver needs of that list is unknown.
        if (joiner.table || i != cubin->symbols_section) return STATUS_OK;
        joiner.table = &file->sections[i];
    }
    for (uint32_t i = 1; joiner.table && i < file->section_count; i++) {
        const ElfSection *section = &file->sections[i];
        joiner.section = i;
        const bool has_variables = strcmp(section->name, ".nv.global") == 0 ||
                                   strcmp(section->name, ".nv.global.init") == 0;
        if (has_variables && !section->is_dropped &&
            section->header.sh_addralign <= JOINED_ALIGNMENT_MAX &&
            count_plain(&joiner, named) > 1 && has_plain_uses(&joiner))
            TRY(join(&joiner, choose_survivor(&joiner, cubin)));
    }
    return STATUS_OK;
}
