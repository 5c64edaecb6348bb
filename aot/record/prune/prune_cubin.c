// Closes the gaps that dropped sections leave among the sections, symbols and strings.
#include "aot/record/prune/prune_cubin.h"

#include <string.h>

#include "aot/record/prune/variables.h"

typedef struct {
    Pool *pool;
    const ElfFile *old;
    Content *contents;
    uint32_t *section_numbers;
    // For each table of symbols or strings, and each symbol or byte in it and the one past the
    // last: first whether it is kept, and then how many before it are, which is its new number.
    uint32_t **numbers;
} Pruner;

static void count_kept(uint32_t *numbers, size_t count) {
    for (uint32_t i = 0, kept = 0; i <= count; i++) {
        const uint32_t is_kept = numbers[i];
        numbers[i] = kept;
        kept += is_kept;
    }
}

static bool is_kept(const uint32_t *numbers, size_t index) {
    return numbers[index + 1] != numbers[index];
}

// Strings may share their ends.
static void keep_string(const Pruner *pruner, size_t table, uint32_t offset) {
    uint32_t *kept = pruner->numbers[table];
    for (; !kept[offset]; offset++) {
        kept[offset] = 1;
        if (!pruner->old->sections[table].body.data[offset]) break;
    }
}

static void number_symbols(const Pruner *pruner, size_t index) {
    const ElfSection *table = &pruner->old->sections[index];
    for (size_t i = 0; i < symbol_count(table); i++) {
        const Elf64_Sym symbol = symbol_at(table, i);
        if (pruner->old->sections[symbol.st_shndx].is_dropped ||
            (table->is_symbol_dropped && table->is_symbol_dropped[i]))
            continue;
        pruner->numbers[index][i] = 1;
        keep_string(pruner, table->header.sh_link, symbol.st_name);
    }
    count_kept(pruner->numbers[index], symbol_count(table));
}

static Status keep_strings_of(const Pruner *pruner, size_t index) {
    const ElfFile *old = pruner->old;
    const ElfSection *section = &old->sections[index];
    Record record = {0};
    keep_string(pruner, old->header.e_shstrndx, section->header.sh_name);
    for (Bytes rest = section->body; pruner->contents[index] >= CONTENT_RELOCATIONS && rest.size;) {
        TRY(elf_next_record(section, pruner->contents[index], &rest, &record));
        if (record.strings.count)
            keep_string(pruner, old->sections[section->header.sh_link].header.sh_link,
                        elf_word(record.bytes, record.strings.at));
    }
    return STATUS_OK;
}

// Mercury may use the other call graph, so a symbol with one number in both tables must keep one.
static Status check_tables_agree(const Pruner *pruner) {
    const ElfSection *sections = pruner->old->sections;
    for (size_t i = 1, first = 0; i < pruner->old->section_count; i++) {
        if (pruner->contents[i] != CONTENT_SYMBOLS) continue;
        if (!first) first = i;
        for (size_t s = 0; s < symbol_count(&sections[i]) && s < symbol_count(&sections[first]);
             s++)
            if (symbol_at(&sections[i], s).st_name == symbol_at(&sections[first], s).st_name &&
                pruner->numbers[i][s] != pruner->numbers[first][s])
                return FAILURE(STATUS_INVALID, "its tables of symbols would no longer agree");
    }
    return STATUS_OK;
}

static Status number_all(Pruner *pruner) {
    const ElfFile *old = pruner->old;
    const size_t count = old->section_count;
    NEW(pruner->pool, pruner->section_numbers, count + 1);
    NEW(pruner->pool, pruner->numbers, count);
    for (size_t i = 0; i < count; i++) {
        const ElfSection *section = &old->sections[i];
        pruner->section_numbers[i] = !section->is_dropped;
        if (pruner->contents[i] == CONTENT_SYMBOLS)
            NEW(pruner->pool, pruner->numbers[i], symbol_count(section) + 1);
        if (pruner->contents[i] != CONTENT_STRINGS) continue;
        NEW(pruner->pool, pruner->numbers[i], section->body.size + 1);
        if (elf_string(old, i, 0)) keep_string(pruner, i, 0);
    }
    count_kept(pruner->section_numbers, count);
    for (size_t i = 0; i < count; i++) {
        if (pruner->contents[i] == CONTENT_SYMBOLS) number_symbols(pruner, i);
        if (!old->sections[i].is_dropped) TRY(keep_strings_of(pruner, i));
    }
    for (size_t i = 0; i < count; i++)
        if (pruner->contents[i] == CONTENT_STRINGS)
            count_kept(pruner->numbers[i], old->sections[i].body.size);
    return check_tables_agree(pruner);
}

static void renumber(uint8_t *record, Words words, const uint32_t *numbers) {
    for (size_t i = 0; i < words.count; i++) {
        uint32_t word;
        uint8_t *at = record + words.at + i * sizeof word;
        memcpy(&word, at, sizeof word);
        memcpy(at, &numbers[word], sizeof word);
    }
}

// These three write a section's new body, and move `end` past it.
static void write_strings(const Pruner *pruner, size_t index, uint8_t **end) {
    const Bytes table = pruner->old->sections[index].body;
    for (size_t i = 0; i < table.size; i++)
        if (is_kept(pruner->numbers[index], i)) *(*end)++ = table.data[i];
}

static void write_symbols(const Pruner *pruner, size_t index, uint8_t **end) {
    const ElfSection *table = &pruner->old->sections[index];
    for (size_t i = 0; i < symbol_count(table); i++) {
        if (!is_kept(pruner->numbers[index], i)) continue;
        Elf64_Sym symbol = symbol_at(table, i);
        symbol.st_name = pruner->numbers[table->header.sh_link][symbol.st_name];
        symbol.st_shndx = (uint16_t)pruner->section_numbers[symbol.st_shndx];
        *end = mempcpy(*end, &symbol, sizeof symbol);
    }
}

static Status write_records(const Pruner *pruner, size_t index, uint8_t **end) {
    const ElfSection *section = &pruner->old->sections[index];
    const uint32_t table = section->header.sh_link, *symbols = pruner->numbers[table],
                   *strings = pruner->numbers[pruner->old->sections[table].header.sh_link];
    Record record = {0};
    for (Bytes rest = section->body; rest.size;) {
        TRY(elf_next_record(section, pruner->contents[index], &rest, &record));
        if (record.subject.count && !is_kept(symbols, elf_word(record.bytes, record.subject.at)))
            continue;
        memcpy(*end, record.bytes.data, record.bytes.size);
        renumber(*end, record.subject, symbols);
        renumber(*end, record.needs, symbols);
        renumber(*end, record.strings, strings);
        *end += record.bytes.size;
    }
    return STATUS_OK;
}

static Status rewrite_body(const Pruner *pruner, size_t index, Bytes *body) {
    const Content content = pruner->contents[index];
    if (content == CONTENT_DATA || content == CONTENT_CODE) return STATUS_OK;
    uint8_t *start, *end;
    NEW(pruner->pool, start, body->size);
    end = start;
    if (content == CONTENT_STRINGS) {
        write_strings(pruner, index, &end);
    } else if (content == CONTENT_SYMBOLS) {
        write_symbols(pruner, index, &end);
    } else if (content == CONTENT_MERCURY_CODE) {
        end = mempcpy(start, body->data, body->size);
        renumber(start, (Words){0, 1}, pruner->section_numbers);
    } else {
        TRY(write_records(pruner, index, &end));
    }
    *body = (Bytes){start, (size_t)(end - start)};
    return STATUS_OK;
}

static void rewrite_header(const Pruner *pruner, size_t index, Elf64_Shdr *header) {
    const Content content = pruner->contents[index];
    if (content == CONTENT_SYMBOLS)
        header->sh_info = pruner->numbers[index][header->sh_info];
    else if (content == CONTENT_CODE || content == CONTENT_MERCURY_CODE)
        header->sh_info = (header->sh_info & ~(uint32_t)CODE_SYMBOL_MASK) |
                          pruner->numbers[header->sh_link][header->sh_info & CODE_SYMBOL_MASK];
    else
        header->sh_info = pruner->section_numbers[header->sh_info];
    header->sh_link = pruner->section_numbers[header->sh_link];
    header->sh_name = pruner->numbers[pruner->old->header.e_shstrndx][header->sh_name];
}

Status prune_cubin(Pool *pool, Bytes image, Symbols kernels, Symbols variables, Bytes *pruned) {
    *pruned = image;
    // The numbers of strings are 32 bits, and count one past the last.
    if (image.size >= UINT32_MAX) return FAILURE(STATUS_INVALID, "it is over 4 GiB");
    LOCAL_POOL(scratch);
    Cubin cubin;
    ElfFile old;
    Pruner pruner = {.pool = &scratch, .old = &old};
    if (cubin_open(image, &cubin)) return STATUS_INVALID;
    TRY(elf_read(&scratch, &cubin, &old));
    TRY(unused_sections_mark(&scratch, &old, kernels, &pruner.contents));
    TRY(variables_join(&scratch, &cubin, &old, pruner.contents, variables));
    TRY(number_all(&pruner));
    ElfFile new = old;
    NEED(new.sections =
             pool_copy(&scratch, old.sections, old.section_count * sizeof *old.sections));
    new.header.e_shstrndx = (uint16_t)pruner.section_numbers[old.header.e_shstrndx];
    for (size_t i = 1; i < old.section_count; i++) {
        if (old.sections[i].is_dropped) continue;
        rewrite_header(&pruner, i, &new.sections[i].header);
        TRY(rewrite_body(&pruner, i, &new.sections[i].body));
    }
    TRY(elf_write(pool, &new, pruned));
    if (pruned->size >= image.size) *pruned = image;
    return STATUS_OK;
}
