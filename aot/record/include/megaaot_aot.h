/* megaaot: record a live CUDA graph, with the machine code of every kernel in it, into a bundle.
 *
 * This header adds to megaaot.h, and libmegaaot_aot holds all of libmegaaot: link one, not both.
 * examples/recording/train.cu uses it from start to end. PyTorch users want megaaot.torch instead.
 *
 * CONCEPTS
 *
 * Nothing can tell a pointer from other bytes in a foreign kernel's arguments, so a recording is
 * never relocated. All memory that its graphs use lies in an *arena*, at addresses that processes
 * don't otherwise use, and a later process maps the same addresses. An arena has
 *
 * - the *state*: every tensor that outlives a launch. The trainer gives its values; they are never
 *   stored. All bundles over one state share it.
 * - *scratch*: inputs, outputs and temporaries. Those bundles share it too, so nothing in it lasts
 *   from one launch to the next.
 * - *constants*: small tables that are stored with the bundle.
 *
 * A trainer watches modules, makes its arena and a request, and tries megaaot_load. On a miss:
 *
 *     megaaot_record_begin(request, arena, &recording);
 *     megaaot_record_tensor(recording, &input, sizeof input);      ...and the others
 *     temporary = megaaot_scratch_alloc(bytes, 0, NULL);
 *     ...warm up, and capture the step into a graph...
 *     megaaot_record_graph(recording, "step", graph);
 *     megaaot_record_finish(recording, make_inputs, run_plain, user);
 *     megaaot_record_free(recording);
 *     megaaot_load(request, &bundle);
 *
 * CAVEATS
 *
 * - The key holds only what you put in it. Whatever else can change the graph (a flag, a library's
 *   version) must be in the request's source, values or read list, or a later run loads a stale
 *   step.
 * - A recording remembers its first failure, and megaaot_record_finish returns it.
 * - A process makes one recording at a time.
 * - Verifying starts the `megaaot` command, which is looked for in MEGAAOT_COMMAND, in ../bin from
 *   this library, and on PATH. If the GPU has no room for a second arena, this one has no memory
 *   while that runs, so no other thread may touch it during a recording.
 */
#ifndef MEGAAOT_AOT_H
#define MEGAAOT_AOT_H

#include "megaaot.h"

#ifdef __cplusplus
extern "C" {
#endif

/* MODULES ---------------------------------------------------------------------------------------
 */

/* Starts keeping a copy of each module that the driver loads, through CUPTI. Call it before any GPU
 * work: a kernel whose module was loaded earlier can't be recorded. CUPTI takes one subscriber, so
 * this fails if a profiler has run, and a profiler can't run until watching stops. */
megaaot_status megaaot_watch_modules(void);

/* Frees the copies. Kernels that have already run can then never be recorded in this process. */
void megaaot_stop_watching(void);

/* ARENAS ----------------------------------------------------------------------------------------
 */

typedef struct megaaot_arena megaaot_arena;

#define MEGAAOT_ANY_SLOT (-1)

/* The device addresses that recordings use, which are the same in every process. A framework can
 * tell by them what kind of memory a pointer is in. Later versions may add members at the end. */
typedef struct megaaot_address_map {
    uint64_t arenas;     /* the start of slot 0. Each slot is two areas: a state, then scratch */
    uint64_t area_bytes; /* of one area */
    uint64_t constants, constants_end;
    size_t constant_bytes_max; /* of one constant */
    int slot_count, saved_area_count;
} megaaot_address_map;
const megaaot_address_map *megaaot_addresses(void);

/* Lays a state out in the current context, and sets each tensor's `data` and `bytes`.
 *
 * Each tensor has a name, the role "parameter" or "state", a type and a shape; NULL strides mean
 * contiguous. If its `data` is NULL it starts as zeros. Otherwise its values are copied from that
 * device address, and tensors that overlap there overlap in the same way here. The layout depends
 * only on names, types, shapes, strides and overlaps. `tensor_size` is sizeof(megaaot_tensor).
 *
 * The role "gradient" is for state that only some steps need, such as accumulated gradients. Its
 * `data` must be NULL. It has no memory until a recording asks for it (megaaot_record_gradients) or
 * such a bundle is loaded, and then starts as zeros.
 *
 * `slot`, from 0 to 7, sets the address and is part of the key. MEGAAOT_ANY_SLOT takes the first
 * that this process doesn't use. */
megaaot_status megaaot_arena_create(int slot, megaaot_tensor *tensors, size_t count,
                                    size_t tensor_size, megaaot_arena **arena);

/* The same in stages, for a state that doesn't fit on the GPU twice. Reserving sets the addresses,
 * and takes no memory. Each move then brings in the next tensors, copying up to `bytes` (and at
 * least one tensor). Those whose `data` is below *end are in, and their old memory can be freed.
 * Move until *end is NULL. */
megaaot_status megaaot_arena_reserve(int slot, megaaot_tensor *tensors, size_t count,
                                     size_t tensor_size, megaaot_arena **arena);
megaaot_status megaaot_arena_move(megaaot_arena *arena, size_t bytes, const void **end);

/* Waits for the context's work, and gives the scratch's memory back. It returns with the next
 * megaaot_write_tensor of an input, or launch; until then inputs and outputs can't be touched.
 * It does nothing while a bundle with collectives is loaded on several ranks, since NCCL may have
 * registered that memory.
 *
 * Just before megaaot_record_finish, this makes room for a plain step that has memory of its own:
 * only the scratch up to the last input or output returns for verification. */
megaaot_status megaaot_arena_release_scratch(megaaot_arena *arena);

/* The GPU memory that this process's recordings hold now, in all arenas: states, scratch, saved
 * areas and constants. The counters of a framework's own allocator leave it out. */
uint64_t megaaot_arena_bytes(void);

/* The memory goes when the bundles over it have been unloaded too. Takes NULL. */
void megaaot_arena_free(megaaot_arena *arena);

/* Starts a request for a recording over this arena, on this kind of GPU. The revision is the hash
 * of `source`: any bytes that change whenever the step's code does. Set dims and config as usual.
 */
megaaot_status megaaot_request_from_arena(const char *name, const void *source, size_t source_bytes,
                                          const megaaot_arena *arena, megaaot_request **request);

/* RECORDING -------------------------------------------------------------------------------------
 */

typedef struct megaaot_recording megaaot_recording;

/* Starts recording what `request` asks for, and saves the state to the host. If another process is
 * recording the same key, this waits for it. If the bundle is there by then, *recording is NULL:
 * just load it. The request and the arena must outlive the recording. With a reader, processes
 * take turns by the coarse key, and this looks for the bundle as megaaot_load does. With the
 * request's option `take_turns` at 0, as for ranks that may each need their own, it never waits. */
megaaot_status megaaot_record_begin(const megaaot_request *request, megaaot_arena *arena,
                                    megaaot_recording **recording);

/* Puts the state back as it was at the beginning, whether or not all went well. Takes NULL. */
megaaot_status megaaot_record_free(megaaot_recording *recording);

/* Memory for the recording in progress, from any thread, also during capture; NULL on failure.
 * They have the form of PyTorch's pluggable allocator, and ignore `device` and `stream`.
 *
 * Scratch needs no freeing, and lasts as long as the recording. Memory for constants lasts until it
 * is freed; a request for more than 20 MiB gets ordinary memory, which can't be a constant. */
void *megaaot_scratch_alloc(size_t bytes, int device, struct CUstream_st *stream);
void *megaaot_constant_alloc(size_t bytes, int device, struct CUstream_st *stream);
void megaaot_alloc_free(void *pointer, size_t bytes, int device, struct CUstream_st *stream);

/* Names an "input" or an "output" that lies in scratch, and sets its `bytes`. If its `data` is
 * NULL, it is allocated. */
megaaot_status megaaot_record_tensor(megaaot_recording *recording, megaaot_tensor *tensor,
                                     size_t tensor_size);

/* Says that the graphs use the arena's gradients, and gives those their memory. Their values at the
 * last such call are where verification starts, and what megaaot_record_free puts back. */
megaaot_status megaaot_record_gradients(megaaot_recording *recording);

/* Stores these bytes of megaaot_constant_alloc's memory as they are now, if the graphs refer to
 * them. The modules' own __device__ and __constant__ variables are stored without being asked for.
 */
megaaot_status megaaot_record_constant(megaaot_recording *recording, const void *data,
                                       size_t bytes);

/* Gives the read list of a request that has a reader (see READ LISTS in megaaot.h). Such a
 * recording needs this call once, before its first graph. It calls the reader, whose values now
 * complete the key, and keeps the list as the note "reads". */
megaaot_status megaaot_record_reads(megaaot_recording *recording, const char *list);

/* Copies a cudaGraph_t or CUgraph of kernels, memsets and device-to-device copies. Any other node
 * is refused. Verification calls the graphs in turn, in the order in which they are given. */
struct CUgraph_st;
megaaot_status megaaot_record_graph(megaaot_recording *recording, const char *name,
                                    struct CUgraph_st *graph);

/* Says that the graph last given reads a Philox seed and offset from these two 8-byte places in
 * scratch, and uses up `increment` of the offset. See megaaot_set_random. */
megaaot_status megaaot_record_random(megaaot_recording *recording, void *seed, void *offset,
                                     uint64_t increment);

/* Has the graph last given read the 8 bytes at `to`, in scratch, wherever a kernel's argument or a
 * copy's source is exactly `from`. It is for a word that a library keeps outside the arena and that
 * is written before each launch, such as a seed. Make `to` an input, or a seed or an offset. */
megaaot_status megaaot_record_redirect(megaaot_recording *recording, const void *from, void *to);

/* Keeps some text with the bundle. megaaot_bundle_note returns it, or NULL. */
megaaot_status megaaot_record_note(megaaot_recording *recording, const char *name,
                                   const char *text);
const char *megaaot_bundle_note(const megaaot_bundle *bundle, const char *name);

/* Marks a *cut*: the work queued so far has finished these tensors, and an optimizer is about to
 * read them. Make the same cuts in the capture, on its stream, and in `run_plain`, from any thread.
 *
 * At a cut, verification compares the tensors and then replaces them with the same noise in every
 * trial. So the update can't amplify their rounding, and is itself compared bit for bit. A cut is
 * optional, adds nothing to the graph or the bundle, and does nothing at any other time.
 *
 * Each tensor has a name, a floating-point type, a shape and `data`; its role is ignored. They must
 * have no gaps and must not overlap. One that the graph has outside the state and scratch is left
 * alone. `tensor_size` is sizeof(megaaot_tensor). */
megaaot_status megaaot_mark_cut(megaaot_recording *recording, const megaaot_tensor *tensors,
                                size_t count, size_t tensor_size, struct CUstream_st *stream);

/* One call of a trial. Later versions may add members at the end. */
typedef struct megaaot_call {
    const char *graph;
    int round;     /* 0, 1 or 2: each has other inputs */
    int is_first;  /* the state has just been put back; do the same for anything on the host */
    uint64_t seed; /* for the random numbers of this trial, which start at offset 0 */
} megaaot_call;

/* Returns 0, or anything else to abandon the recording. It needn't wait for its work. */
typedef int megaaot_call_function(const megaaot_call *call, void *user);

/* Verifies the recording, and only then stores it in the caches.
 *
 * A trial is three rounds of each graph. For each call, `make_inputs` fills the inputs (the same
 * way in every trial) and `run_plain` does the step without the graph, leaving its outputs. After
 * two trials a fresh process replays the recording on those inputs, with scratch poisoned. All the
 * state, every output and the tensors of every cut must agree: bit for bit if the trials did, and
 * otherwise within three times the gap between them. A doubt is settled with more trials and more
 * replays. Disagreement is MEGAAOT_INVALID.
 *
 * Kernels that no graph uses are left out of the modules, unless the request's option `prune`, or
 * MEGAAOT_PRUNE, is 0. If that recording fails, the whole modules are verified and stored. */
megaaot_status megaaot_record_finish(megaaot_recording *recording,
                                     megaaot_call_function *make_inputs,
                                     megaaot_call_function *run_plain, void *user);

/* Adds a loaded bundle to a lock file. One of another program or revision is started afresh. */
megaaot_status megaaot_write_lock(const megaaot_bundle *bundle, const char *path);

/* STOPS -----------------------------------------------------------------------------------------
 *
 * A step may read a value from the GPU to choose its path, or do work on the host in its midst. The
 * capture marks those places, and a launch is split there (see STOPS in megaaot.h). All that was
 * captured before a mark, on any stream, is done before anything that was captured after it.
 *
 * Both marks add no node, do nothing unless `stream` is being captured, and can be made from any
 * thread. They may come before the first node, after the last, or several at one place. `what` is
 * text for messages, such as a source line. A graph that has a mark must be given.
 *
 * Verification passes every stop without checking or pausing, so `run_plain` must take the recorded
 * path whatever it reads, and leave out the work of a pause.
 */

/* Marks that the work queued so far has written the output named `output`, and that the rest of the
 * graph is right only if it holds these bytes of the host's. The output has no gaps and at most
 * 64 KiB, and is never written again.
 *
 * A miss must leave no trace. So an assumption can't follow a pause that has nodes before it, or a
 * collective unless the request has a roll call. Verification refuses a graph that has changed an
 * input by then, or any of the state that it can't undo. */
megaaot_status megaaot_mark_assumption(megaaot_recording *recording, const char *output,
                                       const void *expected, size_t bytes, const char *what,
                                       struct CUstream_st *stream);

/* Marks that the trainer must do work of its own here. It joins the collectives marked so far. */
megaaot_status megaaot_mark_pause(megaaot_recording *recording, const char *what,
                                  struct CUstream_st *stream);

/* Says that the graph last given copies these bytes of the state to `copy`, in scratch, before it
 * changes them and before its first assumption, and keeps the copy until its last. A launch whose
 * assumption fails copies them back. If a collective changes them, the copy must be one memcpy that
 * it waits for. For a graph with no assumption, this does nothing. */
megaaot_status megaaot_record_undo(megaaot_recording *recording, void *state, const void *copy,
                                   size_t bytes);

/* FORWARD AND BACKWARD --------------------------------------------------------------------------
 *
 * A layer can be recorded as two graphs, given in the order "forward", "backward", with other work
 * between their launches. What the first leaves for the second can't lie in scratch, so it has a
 * *saved area* of up to 16 GiB. A process has 256. Layers whose saved values are alive at the same
 * time each need their own, and so a recording of their own.
 *
 * "backward" refuses to launch unless the same bundle's "forward" was the last to use the area.
 * Verification poisons the area before each "forward".
 */

/* Gives a request from megaaot_request_from_arena a saved area, which is part of the key. */
megaaot_status megaaot_request_saved_area(megaaot_request *request, int area);

/* As megaaot_scratch_alloc, in the recording's saved area. An output may lie there too, and so may
 * an input, which then lasts from "forward" to "backward". Give megaaot_write_tensor the input's
 * own address before "backward", to say that it is still there; new values need a new "forward". */
void *megaaot_saved_alloc(size_t bytes, int device, struct CUstream_st *stream);

/* COLLECTIVES -----------------------------------------------------------------------------------
 *
 * A step for many ranks is recorded on one GPU, and never calls NCCL. While it is captured it only
 * marks where its collectives belong, and megaaot_record_graph puts them there. The bundle is then
 * loaded with a communicator (see RANKS in megaaot.h).
 *
 * In the warm-up and in verification, each collective runs as its *stand-in*: a few copies that
 * write all that it writes, and are the same on every rank.
 *
 *     all_reduce, broadcast, all_to_all  the source, unchanged and with no factor
 *     reduce_scatter                     the source's first piece
 *     all_gather                         the source, in every piece
 *     send_receive, and an all_to_all    the nth receive gets the nth send, going round the sends,
 *     with counts                        cut short or repeated to fit. With no send it gets zeros
 *
 * So verification sees only what a stand-in passes on. It can't check one that is in place, or the
 * other pieces of a reduce_scatter's source, unless the step makes a cut there.
 *
 * All ranks must mark the same collectives in the same order, and start them in that order. Those
 * of one group run one after another, and so do all that have no group. Different groups overlap
 * wherever the streams let them.
 */

/* Some of a communicator's ranks, named by their place in a mesh, so that one bundle can serve all.
 * Rank r has the coordinate r / strides[i] % sizes[i] on axis i. Its group is the ranks that differ
 * from it only in those coordinates, in order, with the last axis changing fastest. In a mesh of
 * 4 x 2, the rows are {"tensor", 8, 1, {2}, {1}} and the columns {"data", 8, 1, {4}, {2}}.
 *
 * Each name gets an NCCL communicator of its own, even if another name has the same ranks. */
typedef struct megaaot_group {
    const char *name; /* letters, digits and '_'. A bundle has at most 32 */
    int mesh_ranks;   /* the communicator's size */
    int axis_count;   /* from 1 to 8 */
    const int *sizes, *strides;
} megaaot_group;

/* The nth send from one rank to another meets that one's nth receive from it, and the load checks
 * that they have one size. One of no bytes is left out. */
typedef struct megaaot_message {
    int is_send;
    int peer;     /* a rank of the group */
    int is_shift; /* `peer` is then added to this rank's number, round the group, as -1 or 1 */
    void *data;
    size_t bytes;
} megaaot_message;

/* Zero what doesn't apply. All its memory lies in the state, in scratch or in the saved area. Later
 * versions may add members at the end. */
typedef struct megaaot_collective {
    /* "all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all" or "send_receive".
     * "sum" and "average" are short for an all_reduce with that reduction. */
    const char *operation;
    const char *type;
    void *data; /* what it writes */
    size_t bytes;
    const char *communicator; /* NULL means "world" */
    /* What it holds, such as its gradients' names in order, or NULL. Ranks that run different
     * recordings together must agree on this text, which keeps unlike things from being added. */
    const char *contents;

    /* What it reads, or NULL and 0 for `data` itself. The two are apart, except that an
     * all_gather's source may be any one piece of its data, and a reduce_scatter's data any one
     * piece of its source, whose other pieces are then lost. On another rank than that piece's, it
     * costs a copy.
     */
    const void *source;
    size_t source_bytes;
    const megaaot_group *group; /* NULL means all the communicator's ranks */
    int ranks; /* with no group, how many. An all_reduce or a broadcast can have 0, for any */
    int root;  /* of a broadcast: a rank of the group */
    /* "sum" (or NULL), "average", "min", "max", "product" or "premultiplied_sum". The last first
     * multiplies by `factor`, or if that isn't NULL by the one element at `factor_data`. */
    const char *reduction;
    double factor;
    const void *factor_data;
    /* For an all_to_all whose pieces may be unequal: the elements for each rank, and from each. If
     * one rank gives them, all must. It is then stored as a send_receive. */
    const uint64_t *send_counts, *receive_counts;
    /* Of a send_receive, which has no `data`. They start together. Every rank of the communicator
     * must mark it, if only with no message. */
    const megaaot_message *messages;
    size_t message_count;
} megaaot_collective;

/* Puts a collective on `stream`, as a call of NCCL's would: it follows the stream's work so far,
 * and the stream's later work follows it. If the stream is being captured this marks its place, and
 * otherwise it queues the stand-in. So the capture and `run_plain` can be the same code.
 *
 * Marks can be made from any thread. `collective_size` is sizeof(megaaot_collective). */
megaaot_status megaaot_mark_collective(megaaot_recording *recording,
                                       const megaaot_collective *collective, size_t collective_size,
                                       struct CUstream_st *stream);

/* The same, but it runs beside the stream's later work, with no need for a second stream. So
 * nothing may write or reuse its memory, or read what it writes, until a join. */
megaaot_status megaaot_mark_ready(megaaot_recording *recording,
                                  const megaaot_collective *collective, size_t collective_size,
                                  struct CUstream_st *stream);

/* Makes later work on `stream` wait for every collective marked so far. So does the graph's end. It
 * does nothing unless the stream is being captured. */
megaaot_status megaaot_mark_join(megaaot_recording *recording, struct CUstream_st *stream);

/* Says that the key holds all that differs between ranks, such as the size of a shard, so that
 * ranks with one key can share this recording. Nothing can see a rank's offset in a kernel's
 * arguments. So megaaot_record_finish refuses a sharded step unless this was called, or the request
 * has the dim `world_rank` (NAME_rank for another communicator). A step is sharded if it has a
 * group, or any collective but an all_reduce or a broadcast. */
megaaot_status megaaot_record_for_any_rank(megaaot_recording *recording);

/* Queues a collective's stand-in with no recording, in the current context and on any memory. */
megaaot_status megaaot_stand_in(const megaaot_collective *collective, size_t collective_size,
                                struct CUstream_st *stream);

typedef struct megaaot_gradient {
    const char *type;
    size_t bytes;
    size_t bucket, offset; /* these are filled in; the offset is in bytes */
} megaaot_gradient;

/* Packs gradients, given in the order in which they become ready, as the compiler does. A bucket
 * holds one type, and buckets are numbered from 0 in the order in which they fill.
 *
 * A bucket closes before it would pass `cap` bytes (0 means 25 MiB), so a larger gradient goes
 * alone. With `close_after` it closes on reaching the cap, as PyTorch's do. Offsets are multiples
 * of `alignment`, unless that is 0. `gradient_size` is sizeof(megaaot_gradient). */
megaaot_status megaaot_pack_buckets(megaaot_gradient *gradients, size_t count, size_t gradient_size,
                                    size_t cap, size_t alignment, int close_after);

/* RECEIPTS --------------------------------------------------------------------------------------
 *
 * A receipt is the JSON that `megaaot bench` and megaaot.torch.bench make of a timed run, and that
 * `megaaot compare` reads. The manual's guide to benchmarks says what each field means.
 */

#define MEGAAOT_RECEIPT_LAPS 5

typedef struct megaaot_count {
    const char *name;
    int64_t count;
} megaaot_count;

typedef struct megaaot_phase {
    const char *name;
    double ms;
} megaaot_phase;

/* Later versions may add members at the end. */
typedef struct megaaot_receipt {
    const char *label;
    const char *error; /* if it is set, the run failed, and nothing below is read */
    const char *key, *gpu_name;
    int64_t ranks, warmup, steps, tokens; /* the last is 0 if it isn't known */
    int64_t peak_memory_bytes, gpu_memory_bytes, multiprocessors, cuda;
    double elapsed_ms, lap_step_ms[MEGAAOT_RECEIPT_LAPS], first_step_at;
    const char *requested_graphs, *observed_graphs; /* either may be NULL */
    int requested_compiled;                         /* 0, 1, or -1 for no request */
    int compiled_while_timed;
    megaaot_count *shapes, *kernels; /* a kernel is a requested pattern, and how many ran */
    megaaot_phase *startup, *load;
    const char **compilers;
    size_t shape_count, kernel_count, startup_count, load_count, compiler_count;
} megaaot_receipt;

/* Gives the receipt as `json`, and what was requested and not observed as `unmet`, which is "" if
 * there is nothing. Free both with free(). `receipt_size` is sizeof(megaaot_receipt). */
megaaot_status megaaot_format_receipt(const megaaot_receipt *receipt, size_t receipt_size,
                                      char **json, char **unmet);

#ifdef __cplusplus
}
#endif

#endif
