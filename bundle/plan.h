// A plan: all that is needed to make a program's graphs, with no live handle in it. Both front ends
// make one, and the loader reads nothing else. docs/reference/format.md gives the meaning of every
// member.
//
// The numbers of these enumerations are stored, so they never change. Members that hold one are
// uint32_t because a decoded plan may hold any number until it has been validated.
#pragma once

#include "base/suggest.h"
#include "bundle/key.h"

enum {
    PLAN_RANK_MAX = 16,
    PLAN_NODES_MAX = 1 << 20,
    ASSUMPTION_BYTES_MAX = 1 << 16,
    TENSOR_MAP_RANK_MAX = 5,
    TENSOR_MAP_BYTES = 128
};

// Recorded plans live between these addresses, which processes don't otherwise use. The first half
// is slots, each a state and then its scratch. Then come constants, and then saved areas.
#define ARENA_FIRST UINT64_C(0x400000000000)
#define ARENA_CONSTANTS UINT64_C(0x480000000000)
#define ARENA_CONSTANTS_END UINT64_C(0x4c0000000000)
#define ARENA_END UINT64_C(0x500000000000)
#define ARENA_AREA_BYTES (UINT64_C(1) << 39)
#define ARENA_PAGE_BYTES (UINT64_C(2) << 20)
#define ARENA_STATE(slot) (ARENA_FIRST + 2 * ARENA_AREA_BYTES * (slot))
#define ARENA_SCRATCH(slot) (ARENA_STATE(slot) + ARENA_AREA_BYTES)
#define ARENA_SAVED_BYTES (UINT64_C(1) << 34)
#define ARENA_SAVED(area) (ARENA_CONSTANTS_END + ARENA_SAVED_BYTES * (area))
enum { ARENA_SLOTS = 8, ARENA_SAVED_AREAS = 256 };
// The two graphs of a plan that has a saved area.
#define FORWARD_GRAPH "forward"
#define BACKWARD_GRAPH "backward"
#define PLAN_BYTES_MAX (UINT64_C(1) << 44)

typedef enum {
    TYPE_BOOL,
    TYPE_I8,
    TYPE_I16,
    TYPE_I32,
    TYPE_I64,
    TYPE_U8,
    TYPE_U16,
    TYPE_U32,
    TYPE_U64,
    TYPE_F16,
    TYPE_BF16,
    TYPE_F32,
    TYPE_F64,
    TYPE_F8E4M3,
    TYPE_F8E5M2,
    TYPE_C64,
    TYPE_C128,
    TYPE_COUNT,
} Type;

typedef enum { ROLE_INPUT, ROLE_PARAMETER, ROLE_STATE, ROLE_OUTPUT, ROLE_SCRATCH, ROLE_COUNT } Role;

typedef struct {
    uint32_t driver;   // the oldest CUDA version, as cuDriverGetVersion gives it
    uint32_t sm_count; // exactly this many multiprocessors, or 0 for any
} Needs;

typedef struct {
    Digest digest;
    uint64_t size;
    Bytes image; // stored beside the plan, not in it
} Module;

enum { KERNEL_LARGE_CLUSTERS = 1 };
// A recording names a kernel with this much of its symbol.
enum { RECORDED_NAME_MAX = 60 };

typedef struct {
    const char *name;   // for people
    const char *symbol; // in the module
    uint32_t module;
    uint32_t shared_limit; // the most dynamic shared memory that a node gives it
    uint32_t carveout;     // the preferred percentage plus one, or 0 for the driver's choice
    uint32_t flags;
} Kernel;

typedef enum {
    REGION_MOVABLE,  // wherever the loader puts it
    REGION_STATE,    // in the arena, shared by every bundle over one state
    REGION_SCRATCH,  // in the arena, shared likewise, and dead between launches
    REGION_CONSTANT, // in the arena, this bundle's own
    REGION_GLOBAL,   // a variable of a module
    REGION_SAVED,    // in the arena, and alive from the forward graph to the backward one
    REGION_KIND_COUNT,
} RegionKind;

typedef struct {
    uint32_t kind;
    uint32_t module;    // a global's
    const char *symbol; // a global's name, or the digest of a state's layout
    uint64_t address;   // in the arena
    uint64_t size;
} Region;

// A gradient lies at the end of a state, where only the plans that list it need memory, and starts
// as zeros.
enum { TENSOR_WRITTEN = 1, TENSOR_GRADIENT = 2 };

typedef struct {
    uint64_t size, stride; // in elements
} Axis;

typedef struct {
    const char *name;
    uint32_t role, type, flags;
    uint32_t alignment; // that a bound pointer needs
    uint32_t region;
    uint64_t offset;
    Axis *axes;
    size_t rank;
} Tensor;

typedef enum { ADDRESS_NULL, ADDRESS_TENSOR, ADDRESS_REGION } AddressKind;

// A place in device memory that is known only at load.
typedef struct {
    uint32_t kind, index;
    uint64_t offset;
} Address;

// Outside a stored plan, an Address with no kind can hold the pointer itself.
#define LIVE_ADDRESS(pointer) ((Address){ADDRESS_NULL, 0, (uint64_t)(pointer)})

// Written once, at load: constants, and the values of module globals.
typedef struct {
    Address address;
    Bytes bytes;
} Constant;

typedef struct {
    uint64_t size, stride; // the stride is in bytes
    uint32_t box, step;
} TensorMapAxis;

// The arguments of cuTensorMapEncodeTiled, with its enumerations' numbers.
typedef struct {
    Address address;
    uint32_t type, interleave, swizzle, promotion, fill;
    TensorMapAxis *axes;
    size_t rank;
} TensorMap;

typedef enum { RELOCATE_POINTER, RELOCATE_TENSOR_MAP, RELOCATE_KIND_COUNT } RelocationKind;

typedef struct {
    uint32_t kind;
    uint32_t at; // in the argument block
    uint32_t tensor_map;
    Address address;
} Relocation;

typedef enum {
    LAUNCH_CLUSTER,
    LAUNCH_CLUSTER_POLICY,
    LAUNCH_COOPERATIVE,
    LAUNCH_PRIORITY,
    LAUNCH_SYNC_DOMAIN,
    LAUNCH_SYNC_DOMAIN_MAP,
    LAUNCH_PREFERRED_CLUSTER,
    LAUNCH_ATTRIBUTE_COUNT,
} LaunchAttributeKind;

typedef struct {
    uint32_t kind, values[3];
} LaunchAttribute;

typedef struct {
    uint32_t kernel, grid[3], block[3], shared;
    Bytes arguments;
    Relocation *relocations; // in order of `at`
    size_t relocation_count;
    LaunchAttribute *attributes;
    size_t attribute_count;
} Launch;

typedef struct {
    Address to;
    uint32_t value, element_size;
    uint64_t width, height, pitch; // the width is in elements
} Memset;

typedef struct {
    Address address;
    uint64_t pitch, height;
} CopySide;

typedef struct {
    CopySide to, from;
    uint64_t width, height, depth; // the width is in bytes
} Copy;

// Exactly one of `value`, which is spelt as in a key, and `address` is in use.
typedef struct {
    const char *name, *value;
    Address address;
} CallArgument;

// A library call that is captured into the graph at load.
typedef struct {
    const char *function;
    CallArgument *arguments;
    size_t argument_count;
} Call;

typedef enum {
    NODE_KERNEL,
    NODE_MEMSET,
    NODE_COPY,
    NODE_CALL,
    NODE_EMPTY,
    NODE_KIND_COUNT
} NodeKind;

typedef struct {
    uint32_t kind;
    union {
        Launch launch;
        Memset memset;
        Copy copy;
        Call call;
    };
} Node;

typedef enum {
    EDGE_PLAIN,
    EDGE_PROGRAMMATIC,       // `to` may start when `from` has signalled
    EDGE_PROGRAMMATIC_START, // the same, when every block of `from` has started
    EDGE_LAUNCH_ORDER,       // a plain dependency on every block of `from` having started
    EDGE_KIND_COUNT,
} EdgeKind;

typedef struct {
    uint32_t from, to, kind;
} Edge;

// A run of nodes that can be a graph by itself.
typedef struct {
    const char *name;
    uint32_t first, count;
} Block;

// A Philox generator. Before each launch the loader writes its seed and offset, 8 bytes each, and
// then advances the offset.
typedef struct {
    Address seed, offset;
    uint64_t increment;
} Counter;

typedef enum {
    STOP_ASSUMPTION, // the rest of the graph is right only if an output holds these bytes
    STOP_PAUSE,      // the trainer does work of its own on the host
    STOP_KIND_COUNT,
} StopKind;

// A place at which a recorded graph is split, and its launch waits.
typedef struct {
    uint32_t kind;
    uint32_t position;  // this many nodes come first
    const char *what;   // for people
    const char *output; // an assumption's tensor, or ""
    Bytes expected;
} Stop;

// Bytes of the state that a graph copies to scratch before its first assumption. If an assumption
// fails, the loader copies them back.
typedef struct {
    Address state, copy;
    uint64_t bytes;
} Undo;

typedef struct {
    const char *name;
    Node *nodes; // every edge leads to a later node
    size_t node_count;
    Edge *edges; // in order of `to`, then `from`
    size_t edge_count;
    Block *blocks;
    size_t block_count;
    Counter *counters;
    size_t counter_count;
    Stop *stops; // in the order in which a launch comes to them
    size_t stop_count;
    Undo *undos;
    size_t undo_count;
} Graph;

// For the front end that made the plan. The loader reads only COLLECTIVES_NOTE.
typedef struct {
    const char *name, *text;
} Note;

typedef struct {
    const char *key_text;
    Needs needs;
    Module *modules;
    size_t module_count;
    Kernel *kernels;
    size_t kernel_count;
    Region *regions;
    size_t region_count;
    Tensor *tensors; // in order of name
    size_t tensor_count;
    Constant *constants;
    size_t constant_count;
    TensorMap *tensor_maps;
    size_t tensor_map_count;
    Graph *graphs; // in order of name
    size_t graph_count;
    Note *notes;
    size_t note_count;
} Plan;

// Each list ends with NULL.
extern const char *const type_names[TYPE_COUNT + 1];
extern const char *const role_names[ROLE_COUNT + 1];

uint32_t type_size(uint32_t type);
// The bytes from a tensor's first element to the end of its last, or UINT64_MAX on overflow.
uint64_t tensor_bytes(const Tensor *tensor);
#define GRADIENT_ROLE "gradient"
const char *tensor_role_name(const Tensor *tensor);
// "f32[1797, 64]". Never NULL.
const char *tensor_show(Pool *pool, const Tensor *tensor);
// The device memory that the plan takes when nothing is bound.
uint64_t plan_memory(const Plan *plan);

// The first region of that kind, or NULL.
const Region *plan_region(const Plan *plan, RegionKind kind);
// The text of the last note of that name, or NULL.
const char *plan_note(const Plan *plan, const char *name);
uint32_t arena_slot_of(uint64_t address);

// These fail with the nearest name.
Status plan_find_tensor(const Plan *plan, const char *name, size_t *index);
Status plan_find_graph(const Plan *plan, const char *name, size_t *index);
