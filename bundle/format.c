#include "bundle/format.h"

#include <ctype.h>
#include <string.h>

#include "base/codec.h"

#define MAGIC "MEGAAOTP"

enum { SECTION_REQUIRED = 1 };

static void code_triple(Codec *codec, uint32_t values[3]) {
    for (int i = 0; i < 3; i++) codec_u32(codec, &values[i]);
}

static void code_address(Codec *codec, Address *address) {
    codec_u32(codec, &address->kind);
    codec_u32(codec, &address->index);
    codec_u64(codec, &address->offset);
}

static void code_module(Codec *codec, Module *module) {
    codec_raw(codec, &module->digest, sizeof module->digest);
    codec_u64(codec, &module->size);
}

static void code_kernel(Codec *codec, Kernel *kernel) {
    codec_string(codec, &kernel->name);
    codec_string(codec, &kernel->symbol);
    codec_u32(codec, &kernel->module);
    codec_u32(codec, &kernel->shared_limit);
    codec_u32(codec, &kernel->carveout);
    codec_u32(codec, &kernel->flags);
}

static void code_region(Codec *codec, Region *region) {
    codec_u32(codec, &region->kind);
    codec_u32(codec, &region->module);
    codec_string(codec, &region->symbol);
    codec_u64(codec, &region->address);
    codec_u64(codec, &region->size);
}

static void code_axis(Codec *codec, Axis *axis) {
    codec_u64(codec, &axis->size);
    codec_u64(codec, &axis->stride);
}

static void code_tensor(Codec *codec, Tensor *tensor) {
    codec_string(codec, &tensor->name);
    codec_u32(codec, &tensor->role);
    codec_u32(codec, &tensor->type);
    codec_u32(codec, &tensor->flags);
    codec_u32(codec, &tensor->alignment);
    codec_u32(codec, &tensor->region);
    codec_u64(codec, &tensor->offset);
    CODEC_LIST(codec, tensor->axes, tensor->rank, code_axis);
}

static void code_constant(Codec *codec, Constant *constant) {
    code_address(codec, &constant->address);
    codec_bytes(codec, &constant->bytes);
}

static void code_tensor_map_axis(Codec *codec, TensorMapAxis *axis) {
    codec_u64(codec, &axis->size);
    codec_u64(codec, &axis->stride);
    codec_u32(codec, &axis->box);
    codec_u32(codec, &axis->step);
}

static void code_tensor_map(Codec *codec, TensorMap *map) {
    code_address(codec, &map->address);
    codec_u32(codec, &map->type);
    codec_u32(codec, &map->interleave);
    codec_u32(codec, &map->swizzle);
    codec_u32(codec, &map->promotion);
    codec_u32(codec, &map->fill);
    CODEC_LIST(codec, map->axes, map->rank, code_tensor_map_axis);
}

static void code_relocation(Codec *codec, Relocation *relocation) {
    codec_u32(codec, &relocation->kind);
    codec_u32(codec, &relocation->at);
    if (relocation->kind == RELOCATE_TENSOR_MAP)
        codec_u32(codec, &relocation->tensor_map);
    else
        code_address(codec, &relocation->address);
}

static void code_launch_attribute(Codec *codec, LaunchAttribute *attribute) {
    codec_u32(codec, &attribute->kind);
    code_triple(codec, attribute->values);
}

static void code_launch(Codec *codec, Launch *launch) {
    codec_u32(codec, &launch->kernel);
    code_triple(codec, launch->grid);
    code_triple(codec, launch->block);
    codec_u32(codec, &launch->shared);
    codec_bytes(codec, &launch->arguments);
    CODEC_LIST(codec, launch->relocations, launch->relocation_count, code_relocation);
    CODEC_LIST(codec, launch->attributes, launch->attribute_count, code_launch_attribute);
}

static void code_memset(Codec *codec, Memset *fill) {
    code_address(codec, &fill->to);
    codec_u32(codec, &fill->value);
    codec_u32(codec, &fill->element_size);
    codec_u64(codec, &fill->width);
    codec_u64(codec, &fill->height);
    codec_u64(codec, &fill->pitch);
}

static void code_copy_side(Codec *codec, CopySide *side) {
    code_address(codec, &side->address);
    codec_u64(codec, &side->pitch);
    codec_u64(codec, &side->height);
}

static void code_copy(Codec *codec, Copy *copy) {
    code_copy_side(codec, &copy->to);
    code_copy_side(codec, &copy->from);
    codec_u64(codec, &copy->width);
    codec_u64(codec, &copy->height);
    codec_u64(codec, &copy->depth);
}

static void code_call_argument(Codec *codec, CallArgument *argument) {
    codec_string(codec, &argument->name);
    codec_string(codec, &argument->value);
    code_address(codec, &argument->address);
}

static void code_node(Codec *codec, Node *node) {
    codec_u32(codec, &node->kind);
    switch (node->kind) {
    case NODE_KERNEL: code_launch(codec, &node->launch); break;
    case NODE_MEMSET: code_memset(codec, &node->memset); break;
    case NODE_COPY: code_copy(codec, &node->copy); break;
    case NODE_CALL:
        codec_string(codec, &node->call.function);
        CODEC_LIST(codec, node->call.arguments, node->call.argument_count, code_call_argument);
        break;
    case NODE_EMPTY: break;
    default: codec->status = FAILURE(STATUS_CORRUPT, "a node has the unknown kind %u", node->kind);
    }
}

static void code_edge(Codec *codec, Edge *edge) {
    codec_u32(codec, &edge->from);
    codec_u32(codec, &edge->to);
    codec_u32(codec, &edge->kind);
}

static void code_block(Codec *codec, Block *block) {
    codec_string(codec, &block->name);
    codec_u32(codec, &block->first);
    codec_u32(codec, &block->count);
}

static void code_counter(Codec *codec, Counter *counter) {
    code_address(codec, &counter->seed);
    code_address(codec, &counter->offset);
    codec_u64(codec, &counter->increment);
}

static void code_graph(Codec *codec, Graph *graph) {
    codec_string(codec, &graph->name);
    CODEC_LIST(codec, graph->nodes, graph->node_count, code_node);
    CODEC_LIST(codec, graph->edges, graph->edge_count, code_edge);
    CODEC_LIST(codec, graph->blocks, graph->block_count, code_block);
    CODEC_LIST(codec, graph->counters, graph->counter_count, code_counter);
}

static void code_stop(Codec *codec, Stop *stop) {
    codec_u32(codec, &stop->kind);
    codec_u32(codec, &stop->position);
    codec_string(codec, &stop->what);
    codec_string(codec, &stop->output);
    codec_bytes(codec, &stop->expected);
}

static void code_undo(Codec *codec, Undo *undo) {
    code_address(codec, &undo->state);
    code_address(codec, &undo->copy);
    codec_u64(codec, &undo->bytes);
}

static void code_stops(Codec *codec, Graph *graph) {
    CODEC_LIST(codec, graph->stops, graph->stop_count, code_stop);
    CODEC_LIST(codec, graph->undos, graph->undo_count, code_undo);
}

static void code_note(Codec *codec, Note *note) {
    codec_string(codec, &note->name);
    codec_string(codec, &note->text);
}

// The sections, named by their tags. Those from NOTE on are left out when they are empty, and NOTE
// is the only one that a reader may skip.
enum { KEYT, NEED, MODS, KERN, REGN, TENS, CNST, TMAP, GRPH, NOTE, STOP, SECTION_COUNT };
static const char *const tags[SECTION_COUNT] = {"KEYT", "NEED", "MODS", "KERN", "REGN", "TENS",
                                                "CNST", "TMAP", "GRPH", "NOTE", "STOP"};

static bool has_section(const Plan *plan, size_t section) {
    if (section != STOP) return section != NOTE || plan->note_count;
    for (size_t i = 0; i < plan->graph_count; i++)
        if (plan->graphs[i].stop_count || plan->graphs[i].undo_count) return true;
    return false;
}

static void code_body(Codec *codec, size_t section, Plan *plan) {
    switch (section) {
    case KEYT: codec_string(codec, &plan->key_text); break;
    case NEED:
        codec_u32(codec, &plan->needs.driver);
        codec_u32(codec, &plan->needs.sm_count);
        break;
    case MODS: CODEC_LIST(codec, plan->modules, plan->module_count, code_module); break;
    case KERN: CODEC_LIST(codec, plan->kernels, plan->kernel_count, code_kernel); break;
    case REGN: CODEC_LIST(codec, plan->regions, plan->region_count, code_region); break;
    case TENS: CODEC_LIST(codec, plan->tensors, plan->tensor_count, code_tensor); break;
    case CNST: CODEC_LIST(codec, plan->constants, plan->constant_count, code_constant); break;
    case TMAP: CODEC_LIST(codec, plan->tensor_maps, plan->tensor_map_count, code_tensor_map); break;
    case GRPH: CODEC_LIST(codec, plan->graphs, plan->graph_count, code_graph); break;
    case NOTE: CODEC_LIST(codec, plan->notes, plan->note_count, code_note); break;
    default:
        for (size_t i = 0; i < plan->graph_count; i++) code_stops(codec, &plan->graphs[i]);
    }
}

typedef struct {
    char tag[4];
    uint32_t flags;
    Bytes body;
} Section;

static void code_section(Codec *codec, Section *section) {
    codec_raw(codec, section->tag, sizeof section->tag);
    codec_u32(codec, &section->flags);
    codec_bytes(codec, &section->body);
}

Status plan_encode(Pool *pool, const Plan *plan, Bytes *bytes) {
    Plan copy = *plan;
    Codec codec = codec_writer(pool);
    codec_raw(&codec, (char[]){MAGIC}, strlen(MAGIC));
    codec_u32(&codec, &(uint32_t){FORMAT_VERSION});
    uint32_t count = 0;
    for (size_t i = 0; i < SECTION_COUNT; i++) count += has_section(plan, i);
    codec_u32(&codec, &count);
    for (size_t i = 0; i < SECTION_COUNT; i++) {
        if (!has_section(plan, i)) continue;
        Section section = {.flags = i == NOTE ? 0 : SECTION_REQUIRED};
        memcpy(section.tag, tags[i], sizeof section.tag);
        Codec body = codec_writer(pool);
        code_body(&body, i, &copy);
        TRY(codec_written(&body, &section.body));
        code_section(&codec, &section);
    }
    return codec_written(&codec, bytes);
}

// Files a section under its tag in `known`, or skips it, or refuses it.
static Status sort_section(Section *section, const Section **known) {
    for (size_t i = 0; i < SECTION_COUNT; i++) {
        if (memcmp(tags[i], section->tag, sizeof section->tag) != 0) continue;
        if (known[i]) return FAILURE(STATUS_CORRUPT, "the plan has two %s sections", tags[i]);
        known[i] = section;
        return STATUS_OK;
    }
    if (!(section->flags & SECTION_REQUIRED)) return STATUS_OK;
    for (size_t i = 0; i < sizeof section->tag; i++)
        if (!isprint((unsigned char)section->tag[i])) section->tag[i] = '?';
    return FAILURE(STATUS_ENVIRONMENT,
                   "the plan needs section %.4s, which this megaaot doesn't know; upgrade megaaot",
                   section->tag);
}

static Status decode_section(Pool *pool, size_t section, Bytes bytes, Plan *plan) {
    Codec body = codec_reader(pool, bytes);
    code_body(&body, section, plan);
    const Status status = codec_read_all(&body);
    if (status == STATUS_CORRUPT) failure_prefix("in the plan's %s section, ", tags[section]);
    return status;
}

Status plan_decode(Pool *pool, Bytes bytes, Plan *plan) {
    *plan = (Plan){.key_text = ""};
    Codec codec = codec_reader(pool, bytes);
    char magic[8] = "";
    uint32_t version;
    codec_raw(&codec, magic, sizeof magic);
    codec_u32(&codec, &version);
    if (codec.status || memcmp(magic, MAGIC, sizeof magic) != 0)
        return FAILURE(STATUS_CORRUPT, "this is not a plan");
    if (version != FORMAT_VERSION)
        return FAILURE(STATUS_ENVIRONMENT,
                       "the plan has format %u, and this megaaot reads format %d; upgrade megaaot",
                       version, FORMAT_VERSION);
    Section *found = NULL;
    size_t count = 0;
    CODEC_LIST(&codec, found, count, code_section);
    TRY(codec_read_all(&codec));
    const Section *known[SECTION_COUNT] = {NULL};
    for (size_t i = 0; i < count; i++) TRY(sort_section(&found[i], known));
    // In the order of the tags, whatever the file's, because STOP adds to the graphs.
    for (size_t i = 0; i < SECTION_COUNT; i++) {
        if (known[i])
            TRY(decode_section(pool, i, known[i]->body, plan));
        else if (i < NOTE)
            return FAILURE(STATUS_CORRUPT, "the plan has no %s section", tags[i]);
    }
    return STATUS_OK;
}
