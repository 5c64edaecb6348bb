#include "aot/prototype/ptx_reach.h"

#include <string.h>

#include "aot/prototype/ptx_tokens.h"
#include "base/digest_map.h"

// What is done with the address that a register holds.
enum {
    MARK_LOADED = 1,
    MARK_COPIED = 2, // read by TMA or another asynchronous copy, and not into a register
    MARK_WRITTEN = 4,
    MARK_LOST = 8,
    // The types of those loads and stores.
    MARK_F32 = 16,
    MARK_F64 = 32,
    MARK_16_BITS = 64,
    MARK_OTHER_TYPE = 128,
};

typedef struct {
    size_t from, to; // `to` is computed from `from`
    bool is_exact;   // by copying or adding, so that it points into the same memory
} Flow;

// Which pointer a register holds: a parameter and an offset in it, or one of these.
enum { ORIGIN_NONE, ORIGIN_SEVERAL, ORIGIN_FIRST };

static uint64_t origin_at(size_t parameter, uint64_t offset) {
    return ORIGIN_FIRST + ((uint64_t)parameter << 32) + offset;
}

// Some bytes of a parameter, loaded into a register.
typedef struct {
    size_t parameter, into;
    uint64_t offset, size;
} Fetch;

// Names are numbered as they are met. The parameters come first, and stand for their own addresses.
typedef struct {
    Pool *pool;
    PtxToken token;
    DigestMap numbers;
    uint32_t *marks;
    size_t name_count;
    Prototype listed; // as the PTX declares it
    Flow *flows;
    size_t flow_count;
    Fetch *fetches;
    size_t fetch_count;
    uint64_t *written; // the origins that a store's address certainly has
    size_t written_count;
} Reader;

static Status number_of(Reader *reader, size_t *number) {
    // `%v.x` is part of the vector `%v`.
    const char *text = reader->token.text, *dot = memchr(text, '.', reader->token.length);
    const Digest name = digest_of(
        (Bytes){(const uint8_t *)text, dot ? (size_t)(dot - text) : reader->token.length});
    const size_t *known = digest_map_find(&reader->numbers, name);
    *number = known ? *known : reader->name_count;
    if (known) return STATUS_OK;
    APPEND(reader->pool, reader->marks, reader->name_count, 0);
    return digest_map_put(&reader->numbers, name, *number);
}

static DeclaredKind kind_of(PtxToken word) {
    static const char *const integers[] = {"u8", "s8", "u16", "s16", "u32", "s32"};
    if (ptx_has(word, "ptr")) return DECLARED_POINTER;
    if (ptx_has(word, "f32") || ptx_has(word, "f64")) return DECLARED_FLOAT;
    for (size_t i = 0; i < LENGTH(integers); i++)
        if (ptx_has(word, integers[i])) return DECLARED_INTEGER;
    return DECLARED_UNKNOWN;
}

// Stops at the brace that starts the kernel's body or, if there is none, at the end of the text.
static Status read_head(Reader *reader, const char *symbol) {
    PtxToken *token = &reader->token;
    Prototype *listed = &reader->listed;
    for (bool is_defined = false; !is_defined && ptx_find(token, ".entry");) {
        if (!ptx_next(token) || !ptx_is(*token, symbol)) continue;
        PtxToken end = *token;
        while (ptx_next(&end) && !ptx_is(end, "{") && !ptx_is(end, ";")) continue;
        is_defined = ptx_is(end, "{");
    }
    for (DeclaredKind kind = DECLARED_UNKNOWN; ptx_next(token) && !ptx_is(*token, "{");) {
        size_t number;
        if (token->text[0] == '.' && kind_of(*token)) kind = kind_of(*token);
        if (!ptx_is_name(*token)) continue;
        TRY(number_of(reader, &number));
        PtxToken next = *token;
        ptx_next(&next);
        APPEND(reader->pool, listed->parameters, listed->count,
               (Declaration){.kind = ptx_is(next, "[") ? DECLARED_UNKNOWN : kind});
        kind = DECLARED_UNKNOWN;
    }
    return STATUS_OK;
}

// The bits of the type that ends an instruction's name.
static uint64_t bits_of(PtxToken operation) {
    const char *end = operation.text + operation.length, *start = end;
    while (start > operation.text && start[-1] >= '0' && start[-1] <= '9') start--;
    return start < end ? ptx_number((PtxToken){start, (size_t)(end - start)}) : 0;
}

static uint32_t type_mark(PtxToken operation) {
    if (ptx_has(operation, "f32")) return MARK_F32;
    if (ptx_has(operation, "f64")) return MARK_F64;
    return bits_of(operation) == 16 ? MARK_16_BITS : MARK_OTHER_TYPE;
}

static bool is_load(PtxToken operation) {
    return ptx_has(operation, "ld") || ptx_has(operation, "ldu");
}

// For the `index`th operand in brackets. An instruction that isn't known here may do anything.
static uint32_t address_marks(PtxToken operation, size_t index) {
    if (ptx_has(operation, "prefetch") || ptx_has(operation, "prefetchu")) return 0;
    if (is_load(operation)) return MARK_LOADED | type_mark(operation);
    if (ptx_has(operation, "load")) return MARK_LOADED | MARK_OTHER_TYPE;
    if (ptx_has(operation, "st") || ptx_has(operation, "atom") || ptx_has(operation, "red"))
        return MARK_WRITTEN | type_mark(operation);
    if (ptx_has(operation, "store")) return MARK_WRITTEN | MARK_OTHER_TYPE;
    if (ptx_has(operation, "cp")) return (index ? MARK_COPIED : MARK_WRITTEN) | MARK_OTHER_TYPE;
    return MARK_LOST;
}

// A name among an instruction's operands.
typedef struct {
    size_t number;
    bool is_first;  // in the first operand, which is the result if there is one
    size_t bracket; // 1 in the first pair of brackets, and so on; 0 outside them
} Operand;

enum { OPERANDS_MAX = 1024 };

typedef struct {
    PtxToken operation;
    Operand operands[OPERANDS_MAX];
    size_t count, bracket_count;
    uint64_t offset; // as in [name+8]
} Instruction;

// Up to the semicolon.
static Status read_operands(Reader *reader, Instruction *instruction) {
    PtxToken *token = &reader->token;
    Operand operand = {.is_first = true};
    instruction->count = instruction->bracket_count = instruction->offset = 0;
    for (int depth = 0; ptx_next(token) && !ptx_is(*token, ";");) {
        const char c = token->text[0];
        depth += (c == '{' || c == '(') - (c == '}' || c == ')');
        if (c == ',' && depth == 0) operand.is_first = false;
        if (c == '[') operand.bracket = ++instruction->bracket_count;
        if (c == ']') operand.bracket = 0;
        if (operand.bracket) instruction->offset += ptx_number(*token);
        // `_` takes the place of a part of a vector that isn't wanted, and counts as a register.
        if (!ptx_is_name(*token)) continue;
        TRY(number_of(reader, &operand.number));
        if (instruction->count < OPERANDS_MAX)
            instruction->operands[instruction->count++] = operand;
        else
            reader->marks[operand.number] |= MARK_LOST;
    }
    return STATUS_OK;
}

static Status note_fetches(Reader *reader, const Instruction *load) {
    const uint64_t size = bits_of(load->operation) / 8;
    for (size_t i = 0; i + 1 < load->count; i++)
        APPEND(reader->pool, reader->fetches, reader->fetch_count,
               (Fetch){load->operands[load->count - 1].number, load->operands[i].number,
                       load->offset + i * size, size});
    return STATUS_OK;
}

static Status note(Reader *reader, const Instruction *instruction) {
    const PtxToken operation = instruction->operation;
    const Operand *first = instruction->operands, *end = first + instruction->count;
    // A comparison's result holds no address.
    if (first == end || ptx_has(operation, "setp")) return STATUS_OK;
    if (is_load(operation) && end[-1].bracket && end[-1].number < reader->listed.count)
        return note_fetches(reader, instruction);
    const bool is_exact = ptx_has(operation, "mov") || ptx_has(operation, "cvta") ||
                          ptx_has(operation, "add") || ptx_has(operation, "selp");
    const bool is_opaque = instruction->bracket_count || ptx_has(operation, "call");
    for (const Operand *operand = first; operand < end; operand++) {
        if (operand->bracket)
            reader->marks[operand->number] |= address_marks(operation, operand->bracket - 1);
        else if (is_opaque && !is_load(operation))
            reader->marks[operand->number] |= MARK_LOST;
        if (is_opaque || operand->is_first) continue;
        for (const Operand *result = first; result->is_first; result++)
            APPEND(reader->pool, reader->flows, reader->flow_count,
                   (Flow){operand->number, result->number,
                          is_exact || (ptx_has(operation, "mad") && operand == end - 1)});
    }
    return STATUS_OK;
}

// `is_whole` is whether the body came to its closing brace.
static Status read_body(Reader *reader, bool *is_whole) {
    PtxToken *token = &reader->token;
    Instruction *instruction;
    NEW(reader->pool, instruction, 1);
    int depth = 1;
    while (depth && ptx_next(token)) {
        PtxToken next = *token;
        ptx_next(&next);
        if (ptx_is(*token, "{") || ptx_is(*token, "}")) {
            depth += ptx_is(*token, "{") ? 1 : -1;
        } else if (ptx_is(*token, ".loc")) {
            token->length = strcspn(token->text, "\n"); // it has no semicolon
        } else if (token->text[0] == '.') {
            ptx_find(token, ";");
        } else if (ptx_is(*token, "@") || ptx_is(next, ":")) {
            *token = next; // a guard, or a label
            if (ptx_is(*token, "!")) ptx_next(token);
        } else if (ptx_is_name(*token)) {
            instruction->operation = *token;
            TRY(read_operands(reader, instruction));
            TRY(note(reader, instruction));
        }
    }
    *is_whole = depth == 0;
    return STATUS_OK;
}

// Returns whether that is news.
static bool add_origin(uint64_t *origin, uint64_t more) {
    if (more == ORIGIN_NONE || more == *origin || *origin == ORIGIN_SEVERAL) return false;
    *origin = *origin == ORIGIN_NONE ? more : ORIGIN_SEVERAL;
    return true;
}

// Before the marks are spread, while they are still on the addresses themselves.
static Status find_written(Reader *reader) {
    uint64_t *origins;
    NEW(reader->pool, origins, reader->name_count);
    for (size_t i = 0; i < reader->listed.count; i++) origins[i] = origin_at(i, 0);
    for (size_t i = 0; i < reader->fetch_count; i++) {
        const Fetch fetch = reader->fetches[i];
        if (fetch.size == sizeof(uint64_t))
            add_origin(&origins[fetch.into], origin_at(fetch.parameter, fetch.offset));
    }
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = 0; i < reader->flow_count; i++) {
            const Flow flow = reader->flows[i];
            if (flow.is_exact) has_changed |= add_origin(&origins[flow.to], origins[flow.from]);
        }
    }
    for (size_t i = 0; i < reader->name_count; i++)
        if (reader->marks[i] & MARK_WRITTEN && origins[i] >= ORIGIN_FIRST)
            APPEND(reader->pool, reader->written, reader->written_count, origins[i]);
    return STATUS_OK;
}

// Most registers are made before they are used, so going backwards takes few rounds.
static void spread_marks(const Reader *reader) {
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = reader->flow_count; i-- > 0;) {
            const Flow flow = reader->flows[i];
            has_changed |= (reader->marks[flow.to] & ~reader->marks[flow.from]) != 0;
            reader->marks[flow.from] |= reader->marks[flow.to];
        }
    }
}

// The marks on what some bytes of a parameter hold.
static uint32_t marks_of(const Reader *reader, size_t parameter, uint64_t offset, uint64_t end) {
    // What is loaded through the parameter's own address isn't followed.
    uint32_t marks = reader->marks[parameter] & (MARK_LOADED | MARK_LOST) ? MARK_LOST : 0;
    for (size_t i = 0; i < reader->fetch_count; i++) {
        const Fetch fetch = reader->fetches[i];
        if (fetch.parameter == parameter && fetch.offset < end &&
            fetch.offset + fetch.size > offset)
            marks |= reader->marks[fetch.into];
    }
    return marks;
}

static Reach reach_of(const Reader *reader, uint64_t origin, uint32_t marks) {
    for (size_t i = 0; i < reader->written_count; i++)
        if (reader->written[i] == origin) return REACH_WRITES;
    if (marks & (MARK_WRITTEN | MARK_LOST)) return REACH_UNKNOWN;
    return marks & (MARK_LOADED | MARK_COPIED) ? REACH_READS : REACH_NOTHING;
}

static const char *pointee_of(uint32_t marks) {
    switch (marks & ~(uint32_t)(MARK_LOADED | MARK_WRITTEN)) {
    case MARK_F32: return "f32";
    case MARK_F64: return "f64";
    case MARK_16_BITS: return "b16";
    default: return "";
    }
}

static Reader reader_of(Pool *pool, const char *ptx) {
    return (Reader){.pool = pool, .token = {ptx, 0}, .numbers = {.pool = pool}};
}

Status prototype_add_ptx(Pool *pool, const char *ptx, const char *symbol, Prototype *prototype) {
    Reader reader = reader_of(pool, ptx);
    bool is_whole;
    TRY(read_head(&reader, symbol));
    if (reader.name_count != reader.listed.count) return STATUS_OK;
    TRY(read_body(&reader, &is_whole));
    const bool is_new = prototype->count == 0;
    if (!is_whole || (!is_new && prototype->count != reader.listed.count)) return STATUS_OK;
    if (is_new) *prototype = reader.listed;
    TRY(find_written(&reader));
    spread_marks(&reader);
    for (size_t i = 0; i < prototype->count; i++) {
        Declaration *parameter = &prototype->parameters[i];
        const uint32_t marks = marks_of(&reader, i, 0, UINT64_MAX);
        // TMA is given the address of a tensor map.
        parameter->reach = reach_of(&reader, origin_at(i, 0), marks | reader.marks[i]);
        // The pointers of one struct may have different types.
        if (is_new && !marks_of(&reader, i, 8, UINT64_MAX)) parameter->pointee = pointee_of(marks);
        for (size_t m = 0; m < parameter->member_count; m++) {
            Declaration *member = &parameter->members[m];
            if (member->kind == DECLARED_POINTER)
                member->reach =
                    reach_of(&reader, origin_at(i, member->offset),
                             marks_of(&reader, i, member->offset, member->offset + member->size));
        }
    }
    return STATUS_OK;
}

Status ptx_parameter_count(Pool *pool, const char *ptx, const char *symbol, size_t *count) {
    Reader reader = reader_of(pool, ptx);
    TRY(read_head(&reader, symbol));
    *count = reader.listed.count;
    return STATUS_OK;
}
