#include "aot/prototype/ptx_usage.h"

#include "aot/prototype/ptx_reader.h"

// Merges `more` into the origin, and returns whether that changed it.
static bool add_origin(uint64_t *origin, uint64_t more) {
    if (more == ORIGIN_NONE || more == *origin || *origin == ORIGIN_SEVERAL) return false;
    *origin = *origin == ORIGIN_NONE ? more : ORIGIN_SEVERAL;
    return true;
}

static void find_origins(const Reader *reader) {
    Name *names = reader->names;
    for (size_t i = 0; i < reader->listed.count; i++) names[i].origin = origin_at(i, 0);
    for (size_t i = 0; i < reader->fetch_count; i++) {
        const Fetch fetch = reader->fetches[i];
        if (fetch.size == sizeof(uint64_t))
            add_origin(&names[fetch.into].origin, origin_at(fetch.parameter, fetch.offset));
    }
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = 0; i < reader->flow_count; i++) {
            const Flow flow = reader->flows[i];
            if (flow.is_exact)
                has_changed |= add_origin(&names[flow.to].origin, names[flow.from].origin);
        }
    }
}

// Marks the registers that are computed from the distance between two pointers. `x + (y - x)`
// points into y, though x is its only origin.
static void find_distances(const Reader *reader) {
    Name *names = reader->names;
    for (size_t i = 0; i < reader->assignment_count; i++) {
        const Assignment one = reader->assignments[i];
        if (!one.is_difference || one.term_count < 2) continue;
        const uint64_t to = names[one.terms[0]].origin, from = names[one.terms[1]].origin;
        names[one.result].has_distance |= to != ORIGIN_NONE && from != ORIGIN_NONE && to != from;
    }
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = 0; i < reader->flow_count; i++) {
            const Flow flow = reader->flows[i];
            if (names[flow.from].has_distance && !names[flow.to].has_distance)
                has_changed = names[flow.to].has_distance = true;
        }
    }
}

// The pointer that an address certainly leads into, or ORIGIN_NONE.
static uint64_t pointer_of(const Name *address) {
    return address->origin >= ORIGIN_FIRST && !address->has_distance ? address->origin
                                                                     : ORIGIN_NONE;
}

// Finds the registers that have a load through the pointer as a term, however they were last set.
// Each is taken to have one until an assignment shows otherwise, because a loop adds to its own
// sum.
static void find_terms(const Reader *reader, uint64_t pointer) {
    Name *names = reader->names;
    for (size_t i = 0; i < reader->name_count; i++) names[i].has_term = names[i].is_assigned;
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = 0; i < reader->assignment_count; i++) {
            const Assignment one = reader->assignments[i];
            bool has_term = false;
            for (size_t t = 0; t < one.term_count; t++)
                has_term |= one.is_loaded ? t == 0 && pointer_of(&names[one.terms[t]]) == pointer
                                          : names[one.terms[t]].has_term;
            has_changed |= names[one.result].has_term && !has_term;
            names[one.result].has_term &= has_term;
        }
    }
}

// Lists the pointers that are certainly written. It runs before spread_marks, while the marks are
// still on the addresses themselves.
static Status find_written(Reader *reader) {
    uint64_t followed = ORIGIN_NONE;
    Name *names = reader->names;
    for (size_t i = 0; i < reader->store_count; i++) {
        const Store store = reader->stores[i];
        const uint64_t pointer = pointer_of(&names[store.address]);
        if (pointer != ORIGIN_NONE && pointer != followed) find_terms(reader, followed = pointer);
        if (pointer == ORIGIN_NONE || !names[store.value].has_term)
            names[store.address].marks |= MARK_REPLACED;
    }
    for (size_t i = 0; i < reader->name_count; i++)
        if (names[i].marks & MARK_WRITTEN && pointer_of(&names[i]) != ORIGIN_NONE)
            APPEND(reader->pool, reader->written, reader->written_count, names[i].origin);
    return STATUS_OK;
}

// Most registers are made before they are used, so going backwards takes few rounds.
static void spread_marks(const Reader *reader) {
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (size_t i = reader->flow_count; i-- > 0;) {
            const Flow flow = reader->flows[i];
            has_changed |= (reader->names[flow.to].marks & ~reader->names[flow.from].marks) != 0;
            reader->names[flow.from].marks |= reader->names[flow.to].marks;
        }
    }
}

// The marks on what some bytes of a parameter hold.
static uint32_t marks_of(const Reader *reader, size_t parameter, uint64_t offset, uint64_t end) {
    // What is loaded through the parameter's own address isn't followed.
    uint32_t marks = reader->names[parameter].marks & (MARK_LOADED | MARK_LOST) ? MARK_LOST : 0;
    for (size_t i = 0; i < reader->fetch_count; i++) {
        const Fetch fetch = reader->fetches[i];
        if (fetch.parameter == parameter && fetch.offset < end &&
            fetch.offset + fetch.size > offset)
            marks |= reader->names[fetch.into].marks;
    }
    return marks;
}

static PointerUsage usage_of(const Reader *reader, uint64_t origin, uint32_t marks) {
    for (size_t i = 0; i < reader->written_count; i++)
        if (reader->written[i] == origin) return USAGE_WRITES;
    if (marks & (MARK_WRITTEN | MARK_LOST)) return USAGE_UNKNOWN;
    return marks & (MARK_LOADED | MARK_COPIED) ? USAGE_READS : USAGE_NOTHING;
}

static void set_usage(const Reader *reader, uint64_t origin, uint32_t marks, Declaration *pointer) {
    pointer->usage = usage_of(reader, origin, marks);
    if (pointer->usage != USAGE_WRITES || marks & MARK_LOST) return;
    if (!(marks & MARK_REPLACED)) pointer->flags |= DECLARED_ACCUMULATES;
    if (!(marks & (MARK_LOADED | MARK_COPIED))) pointer->flags |= DECLARED_NEVER_READ;
}

static const char *pointee_of(uint32_t marks) {
    switch (marks & ~(uint32_t)(MARK_LOADED | MARK_WRITTEN | MARK_REPLACED)) {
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
    TRY(ptx_read_head(&reader, symbol));
    if (reader.name_count != reader.listed.count) return STATUS_OK;
    TRY(ptx_read_body(&reader, &is_whole));
    const bool is_new = prototype->count == 0;
    if (!is_whole || (!is_new && prototype->count != reader.listed.count)) return STATUS_OK;
    if (is_new) *prototype = reader.listed;
    find_origins(&reader);
    find_distances(&reader);
    TRY(find_written(&reader));
    spread_marks(&reader);
    for (size_t i = 0; i < prototype->count; i++) {
        Declaration *parameter = &prototype->parameters[i];
        const uint32_t marks = marks_of(&reader, i, 0, UINT64_MAX);
        // TMA is given the address of a tensor map.
        set_usage(&reader, origin_at(i, 0), marks | reader.names[i].marks, parameter);
        // The pointers of one struct may have different types.
        if (is_new && !marks_of(&reader, i, 8, UINT64_MAX)) parameter->pointee = pointee_of(marks);
        for (size_t m = 0; m < parameter->member_count; m++) {
            Declaration *member = &parameter->members[m];
            if (member->kind == DECLARED_POINTER)
                set_usage(&reader, origin_at(i, member->offset),
                          marks_of(&reader, i, member->offset, member->offset + member->size),
                          member);
        }
    }
    return STATUS_OK;
}

Status ptx_parameter_count(Pool *pool, const char *ptx, const char *symbol, size_t *count) {
    Reader reader = reader_of(pool, ptx);
    TRY(ptx_read_head(&reader, symbol));
    *count = reader.listed.count;
    return STATUS_OK;
}
