#include "aot/record/prune/unused.h"

#include <string.h>

enum { SYMBOL_IS_ENTRY = 0x10, LINKS_MAX = 4 };

// A section's owner is the code section of a kernel, or one of these. The module owns all that
// isn't one kernel's own, such as variables and separate device functions, and is always kept.
enum { OWNER_MODULE = 0, OWNER_DEBUGGER = SHN_LORESERVE };

typedef struct {
    uint32_t from, to; // owners
} Reference;

typedef struct {
    Pool *pool;
    const ElfFile *file;
    Content *contents; // for each section
    uint32_t *owners;  // likewise
    Reference *references;
    size_t reference_count;
} Analysis;

size_t symbol_count(const ElfSection *table) { return table->body.size / sizeof(Elf64_Sym); }

Elf64_Sym symbol_at(const ElfSection *table, size_t index) {
    Elf64_Sym symbol;
    memcpy(&symbol, table->body.data + index * sizeof symbol, sizeof symbol);
    return symbol;
}

static Status unlinked(const ElfSection *section) {
    return FAILURE(STATUS_INVALID, "its section '%.100s' refers to something unknown",
                   section->name);
}

static Status check_symbols(const Analysis *analysis, const ElfSection *table) {
    if (table->header.sh_entsize != sizeof(Elf64_Sym) || table->body.size % sizeof(Elf64_Sym) ||
        symbol_count(table) == 0 || table->header.sh_info > symbol_count(table) ||
        symbol_at(table, 0).st_shndx != SHN_UNDEF)
        return unlinked(table);
    for (size_t i = 0; i < symbol_count(table); i++) {
        const Elf64_Sym symbol = symbol_at(table, i);
        const char *name = elf_string(analysis->file, table->header.sh_link, symbol.st_name);
        if (!name || symbol.st_shndx >= analysis->file->section_count) return unlinked(table);
        if (symbol.st_shndx == SHN_UNDEF && !elf_is_plain_import(name))
            return FAILURE(STATUS_INVALID, "what '%.100s' can reach is unknown", name);
    }
    return STATUS_OK;
}

static Status check_links(const Analysis *analysis, size_t index) {
    const ElfSection *section = &analysis->file->sections[index];
    const Content content = analysis->contents[index];
    const uint32_t link = section->header.sh_link;
    if (link >= analysis->file->section_count) return unlinked(section);
    // Bytes that are rewritten can't be shared.
    if (section->twin && (content > CONTENT_DEBUG || analysis->contents[section->twin] != content))
        return unlinked(section);
    if (content == CONTENT_SYMBOLS) return check_symbols(analysis, section);
    if (content >= CONTENT_CODE && analysis->contents[link] != CONTENT_SYMBOLS)
        return unlinked(section);
    const bool is_code = content == CONTENT_CODE || content == CONTENT_MERCURY_CODE;
    return is_code || section->header.sh_info < analysis->file->section_count ? STATUS_OK
                                                                              : unlinked(section);
}

// Of a section of code, in either form.
static Status function_of(const Analysis *analysis, size_t index, const char **name,
                          bool *is_kernel) {
    const ElfSection *code = &analysis->file->sections[index],
                     *table = &analysis->file->sections[code->header.sh_link];
    const uint32_t number = code->header.sh_info & CODE_SYMBOL_MASK;
    if (number >= symbol_count(table)) return unlinked(code);
    const Elf64_Sym symbol = symbol_at(table, number);
    *name = elf_string(analysis->file, table->header.sh_link, symbol.st_name);
    *is_kernel = symbol.st_other & SYMBOL_IS_ENTRY;
    return symbol.st_shndx == index && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC ? STATUS_OK
                                                                                 : unlinked(code);
}

static bool ends_with(const char *text, const char *end) {
    const size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

// Follows sh_info from a section up to its code. ABI 7 links so without setting SHF_INFO_LINK.
static Status find_owner(Analysis *analysis, uint32_t index) {
    const ElfFile *file = analysis->file;
    uint32_t at = index;
    for (int links = 0; at && links < LINKS_MAX; links++) {
        const ElfSection *section = &file->sections[at];
        const char *name;
        bool is_kernel;
        switch (analysis->contents[at]) {
        case CONTENT_SYMBOLS: return at == index ? STATUS_OK : unlinked(&file->sections[index]);
        case CONTENT_DEBUG:
            analysis->owners[index] = OWNER_DEBUGGER;
            return at == index || analysis->contents[index] == CONTENT_RELOCATIONS
                       ? STATUS_OK
                       : unlinked(&file->sections[index]);
        case CONTENT_CODE:
            TRY(function_of(analysis, at, &name, &is_kernel));
            analysis->owners[index] = is_kernel ? at : OWNER_MODULE;
            return ends_with(file->sections[index].name, name) ? STATUS_OK
                                                               : unlinked(&file->sections[index]);
        case CONTENT_MERCURY_CODE:
            TRY(function_of(analysis, at, &name, &is_kernel));
            at = section->body.size >= sizeof at ? elf_word(section->body, 0) : 0;
            if (at >= file->section_count || analysis->contents[at] != CONTENT_CODE)
                return unlinked(section);
            break;
        default: at = section->header.sh_info;
        }
    }
    return at ? unlinked(&file->sections[index]) : STATUS_OK;
}

static Status add_reference(Analysis *analysis, const ElfSection *section, uint32_t from,
                            uint32_t to) {
    if (from == to || to == OWNER_MODULE) return STATUS_OK;
    if (from == OWNER_DEBUGGER || to == OWNER_DEBUGGER) return unlinked(section);
    APPEND(analysis->pool, analysis->references, analysis->reference_count, (Reference){from, to});
    return STATUS_OK;
}

static Status owner_of_symbol(const Analysis *analysis, const ElfSection *section, uint32_t number,
                              uint32_t *owner) {
    const ElfSection *table = &analysis->file->sections[section->header.sh_link];
    if (number >= symbol_count(table)) return unlinked(section);
    *owner = analysis->owners[symbol_at(table, number).st_shndx];
    return STATUS_OK;
}

static Status read_references(Analysis *analysis, size_t index) {
    const ElfFile *file = analysis->file;
    const ElfSection *section = &file->sections[index];
    const uint32_t owner = analysis->owners[index];
    if (owner == OWNER_DEBUGGER) return STATUS_OK;
    TRY(add_reference(analysis, section, owner, analysis->owners[section->header.sh_link]));
    if (analysis->contents[index] < CONTENT_RELOCATIONS) return STATUS_OK;
    const uint32_t strings = file->sections[section->header.sh_link].header.sh_link;
    Record record = {0};
    for (Bytes rest = section->body; rest.size;) {
        uint32_t from = owner, to;
        TRY(elf_next_record(section, analysis->contents[index], &rest, &record));
        if (record.subject.count)
            TRY(owner_of_symbol(analysis, section, elf_word(record.bytes, record.subject.at),
                                &from));
        if (owner != OWNER_MODULE) TRY(add_reference(analysis, section, owner, from));
        for (size_t i = 0; i < record.needs.count; i++) {
            const uint32_t number = elf_word(record.bytes, record.needs.at + i * sizeof number);
            TRY(owner_of_symbol(analysis, section, number, &to));
            TRY(add_reference(analysis, section, from, to));
        }
        if (record.strings.count &&
            !elf_string(file, strings, elf_word(record.bytes, record.strings.at)))
            return unlinked(section);
    }
    return STATUS_OK;
}

static Status keep_named(const Analysis *analysis, const char *kernel, bool *is_kept) {
    bool is_found = false;
    for (size_t i = 1; i < analysis->file->section_count; i++) {
        if (analysis->owners[i] != i) continue;
        const char *name;
        bool is_kernel;
        TRY(function_of(analysis, i, &name, &is_kernel));
        if (strcmp(name, kernel) == 0) is_found = is_kept[i] = true;
    }
    return is_found ? STATUS_OK
                    : FAILURE(STATUS_INVALID, "'%.100s' has no section of its own", kernel);
}

static void keep_reached(const Analysis *analysis, bool *is_kept) {
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (size_t i = 0; i < analysis->reference_count; i++) {
            const Reference reference = analysis->references[i];
            if (is_kept[reference.from] && !is_kept[reference.to])
                has_grown = is_kept[reference.to] = true;
        }
    }
}

Status unused_sections_mark(Pool *pool, ElfFile *file, Symbols kernels, Content **contents) {
    const uint32_t count = (uint32_t)file->section_count;
    Analysis analysis = {.pool = pool, .file = file};
    bool *is_kept; // by owner
    NEW(pool, analysis.contents, count);
    NEW(pool, analysis.owners, count);
    NEW(pool, is_kept, OWNER_DEBUGGER + 1);
    for (uint32_t i = 1; i < count; i++)
        TRY(elf_content(&file->sections[i], &analysis.contents[i]));
    for (uint32_t i = 1; i < count; i++) TRY(check_links(&analysis, i));
    for (uint32_t i = 1; i < count; i++) TRY(find_owner(&analysis, i));
    for (uint32_t i = 1; i < count; i++) TRY(read_references(&analysis, i));
    if (analysis.owners[file->header.e_shstrndx] != OWNER_MODULE)
        return unlinked(&file->sections[file->header.e_shstrndx]);
    is_kept[OWNER_MODULE] = true;
    for (size_t i = 0; i < kernels.count; i++)
        TRY(keep_named(&analysis, kernels.items[i], is_kept));
    keep_reached(&analysis, is_kept);
    *contents = analysis.contents;
    for (uint32_t i = 1; i < count; i++)
        file->sections[i].is_dropped = !is_kept[analysis.owners[i]];
    return STATUS_OK;
}
