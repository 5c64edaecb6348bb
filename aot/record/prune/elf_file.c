#include "aot/record/prune/elf_file.h"

#include <string.h>

#include "base/round.h"

enum { ALIGNMENT_MAX = 1 << 16, SEGMENTS_MAX = 16, TABLE_ALIGNMENT = 8 };

static Status unusual(const char *what) {
    return FAILURE(STATUS_INVALID, "the layout of its %s is unknown", what);
}

const char *elf_string(const ElfFile *file, size_t section, uint32_t offset) {
    if (section >= file->section_count || file->sections[section].header.sh_type != SHT_STRTAB)
        return NULL;
    const Bytes table = file->sections[section].body;
    return offset < table.size && table.data[table.size - 1] == 0
               ? (const char *)table.data + offset
               : NULL;
}

static uint32_t find_twin(const ElfFile *file, uint32_t index) {
    const Bytes body = file->sections[index].body;
    for (uint32_t i = 1; i < index; i++)
        if (file->sections[i].body.data == body.data && file->sections[i].body.size == body.size)
            return i;
    return 0;
}

// Sections must lie in the order of their numbers. Only Mercury's may share an earlier one's bytes.
static Status read_sections(Bytes image, ElfFile *file) {
    uint64_t end = sizeof file->header;
    for (uint32_t i = 0; i < file->section_count; i++) {
        ElfSection *section = &file->sections[i];
        Elf64_Shdr *header = &section->header;
        memcpy(header, image.data + file->header.e_shoff + i * sizeof *header, sizeof *header);
        if (header->sh_addr || header->sh_addralign > ALIGNMENT_MAX ||
            header->sh_addralign & (header->sh_addralign - 1) || header->sh_offset > image.size)
            return unusual("sections");
        if (header->sh_type == SHT_NOBITS || header->sh_size == 0) continue;
        if (header->sh_size > image.size - header->sh_offset) return unusual("sections");
        section->body = (Bytes){image.data + header->sh_offset, header->sh_size};
        if (header->sh_offset >= end) {
            end = header->sh_offset + header->sh_size;
            continue;
        }
        section->twin = find_twin(file, i);
        if (!section->twin || !(header->sh_flags & SECTION_IS_MERCURY)) return unusual("sections");
    }
    if (memcmp(&file->sections[0].header, &(Elf64_Shdr){0}, sizeof(Elf64_Shdr)) != 0)
        return unusual("sections");
    for (size_t i = 0; i < file->section_count; i++) {
        ElfSection *section = &file->sections[i];
        section->name = elf_string(file, file->header.e_shstrndx, section->header.sh_name);
        if (!section->name) return unusual("section names");
    }
    return STATUS_OK;
}

static bool is_segment_table(const ElfFile *file, const Elf64_Phdr *segment) {
    return segment->p_offset == file->header.e_phoff &&
           segment->p_filesz == file->segment_count * sizeof *segment &&
           segment->p_memsz == segment->p_filesz;
}

static bool holds(const Elf64_Phdr *segment, const Elf64_Shdr *section) {
    if (!(section->sh_flags & SHF_ALLOC) || section->sh_flags & SECTION_IS_MERCURY) return false;
    if (section->sh_type == SHT_NOBITS) return segment->p_flags & PF_W;
    return section->sh_offset - segment->p_offset < segment->p_filesz;
}

// A segment is its sections that have bytes, and then those that start as zeros. Returns false if
// none is left.
static bool fit_segment(const ElfFile *file, size_t index, Elf64_Phdr *segment) {
    bool has_any = false;
    uint64_t zeros = 0;
    for (size_t i = 1; i < file->section_count; i++) {
        const Elf64_Shdr *header = &file->sections[i].header;
        if (file->sections[i].is_dropped || file->sections[i].segment != index + 1) continue;
        if (!has_any) segment->p_offset = header->sh_offset;
        has_any = true;
        if (header->sh_type == SHT_NOBITS)
            zeros = round_up(zeros, header->sh_addralign) + header->sh_size;
        segment->p_filesz = header->sh_offset + file->sections[i].body.size - segment->p_offset;
        segment->p_memsz = segment->p_filesz + zeros;
    }
    return has_any;
}

// Checks that fit_segment, which will make the new segments, reproduces the old ones.
static Status read_segments(Bytes image, ElfFile *file) {
    for (uint32_t i = 0; i < file->segment_count; i++) {
        Elf64_Phdr *segment = &file->segments[i];
        memcpy(segment, image.data + file->header.e_phoff + i * sizeof *segment, sizeof *segment);
        if (segment->p_vaddr || segment->p_paddr) return unusual("segments");
        if (is_segment_table(file, segment)) continue;
        for (size_t s = 1; s < file->section_count; s++) {
            if (!holds(segment, &file->sections[s].header)) continue;
            if (file->sections[s].segment) return unusual("segments");
            file->sections[s].segment = i + 1;
        }
        Elf64_Phdr fitted = *segment;
        if (segment->p_type != PT_LOAD || !fit_segment(file, i, &fitted) ||
            memcmp(&fitted, segment, sizeof fitted) != 0)
            return unusual("segments");
    }
    return STATUS_OK;
}

Status elf_read(Pool *pool, const Cubin *cubin, ElfFile *file) {
    // Opening it has checked that both tables lie in the file.
    const Bytes image = cubin->image;
    *file = (ElfFile){0};
    Elf64_Ehdr *header = &file->header;
    memcpy(header, image.data, sizeof *header);
    if (header->e_ident[EI_ABIVERSION] != 7 && header->e_ident[EI_ABIVERSION] != 8)
        return FAILURE(STATUS_INVALID, "its ELF ABI, %d, is unknown",
                       header->e_ident[EI_ABIVERSION]);
    if (header->e_shnum == 0 || header->e_shnum >= SHN_LORESERVE || header->e_entry ||
        header->e_ehsize != sizeof *header || header->e_phnum > SEGMENTS_MAX ||
        (header->e_phnum && header->e_phentsize != sizeof(Elf64_Phdr)))
        return unusual("header");
    file->section_count = header->e_shnum;
    file->segment_count = header->e_phnum;
    NEW(pool, file->sections, file->section_count);
    NEW(pool, file->segments, file->segment_count);
    TRY(read_sections(image, file));
    return read_segments(image, file);
}

// Returns where they end.
static uint64_t place_sections(ElfFile *file) {
    uint64_t end = sizeof file->header;
    for (size_t i = 1; i < file->section_count; i++) {
        ElfSection *section = &file->sections[i];
        if (section->is_dropped) continue;
        if (section->header.sh_type != SHT_NOBITS) section->header.sh_size = section->body.size;
        if (section->twin && !file->sections[section->twin].is_dropped) {
            section->header.sh_offset = file->sections[section->twin].header.sh_offset;
            continue;
        }
        section->header.sh_offset = round_up(end, section->header.sh_addralign);
        end = section->header.sh_offset + section->body.size;
    }
    return end;
}

Status elf_write(Pool *pool, ElfFile *file, Bytes *image) {
    Elf64_Ehdr header = file->header;
    Elf64_Phdr segments[SEGMENTS_MAX];
    bool is_table[SEGMENTS_MAX];
    header.e_shoff = round_up(place_sections(file), TABLE_ALIGNMENT);
    header.e_shnum = header.e_phnum = 0;
    for (size_t i = 0; i < file->section_count; i++)
        header.e_shnum += !file->sections[i].is_dropped;
    for (size_t i = 0; i < file->segment_count; i++) {
        Elf64_Phdr *segment = &segments[header.e_phnum];
        *segment = file->segments[i];
        is_table[header.e_phnum] = is_segment_table(file, segment);
        if (is_table[header.e_phnum] || fit_segment(file, i, segment)) header.e_phnum++;
    }
    const uint64_t end = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr),
                   segment_bytes = header.e_phnum * sizeof *segments;
    header.e_phoff = header.e_phnum ? end : 0;
    for (size_t i = 0; i < header.e_phnum; i++) {
        if (!is_table[i]) continue;
        segments[i].p_offset = end;
        segments[i].p_filesz = segments[i].p_memsz = segment_bytes;
    }
    uint8_t *data;
    NEW(pool, data, end + segment_bytes);
    memcpy(data, &header, sizeof header);
    for (size_t i = 0, at = header.e_shoff; i < file->section_count; i++) {
        const ElfSection *section = &file->sections[i];
        if (section->is_dropped) continue;
        if (section->body.size)
            memcpy(data + section->header.sh_offset, section->body.data, section->body.size);
        memcpy(data + at, &section->header, sizeof section->header);
        at += sizeof section->header;
    }
    memcpy(data + end, segments, segment_bytes);
    *image = (Bytes){data, end + segment_bytes};
    return STATUS_OK;
}
