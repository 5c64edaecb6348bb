/* megaaot: load a GPU training step that was compiled ahead of time, and launch it.
 *
 * CONCEPTS
 *
 * A *bundle* holds a program's machine code and its CUDA graphs, for one shape, one config and one
 * GPU architecture. `megaaot build` puts bundles in a *cache* and writes a *lock file*, which names
 * the program and the exact *revision* of its sources. A trainer makes a *request* from the lock
 * file, says which shape and config it wants, loads the bundle and launches its graphs:
 *
 *     megaaot_request *request;
 *     megaaot_bundle *bundle;
 *     megaaot_graph *step;
 *
 *     megaaot_request_from_lock("regression.lock", &request);
 *     megaaot_request_dim(request, "batch", 256);
 *     megaaot_request_bind(request, "w", weights, weight_bytes);
 *     if (megaaot_load(request, &bundle) || megaaot_find_graph(bundle, "step", &step))
 *         die(megaaot_last_error());
 *     megaaot_request_free(request);
 *
 *     for (int i = 0; i < steps; i++)
 *         if (megaaot_launch(step, stream)) die(megaaot_last_error());
 *     megaaot_unload(bundle);
 *
 * Link with -lmegaaot, or with libmegaaot.a and -ldl -lm -pthread. The NVIDIA driver is opened when
 * it is first needed, and so is NCCL, for several ranks. No other part of CUDA is used.
 *
 * CAVEATS
 *
 * - Nothing is ever compiled here, by megaaot or by the driver. A bundle that isn't in a cache is a
 *   MEGAAOT_MISS, and the message says how it differs from the nearest one that is. The one
 *   exception is a few lines of PTX, which a driver before CUDA 13 compiles for a communicator of
 *   several ranks.
 * - A graph's pointers and arguments are fixed at load. To change a value between steps, such as a
 *   learning rate, write to its tensor on the stream that you launch on.
 * - A request remembers its first failure, and megaaot_load returns it. So it is enough to check
 *   the load, and a mistake can never leave a default in effect.
 * - Different requests and bundles can be used from different threads at once. One request can be
 *   loaded by several threads, as long as none changes it. The graphs of one bundle share its
 *   tensors, so launch them from one thread at a time, in order on the GPU.
 * - The cache can be used before and after fork. A loaded bundle, like all CUDA state, can't be
 *   used in the child.
 * - The library never prints, exits, aborts, installs a signal handler or, unasked, changes the
 *   environment. It may start threads, with all signals blocked, to put a time limit on filesystems
 *   and ranks, and to prefetch.
 */
#ifndef MEGAAOT_H
#define MEGAAOT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MEGAAOT_VERSION "0.1.0"

/* The version of the library that is linked in. */
const char *megaaot_version(void);

/* ERRORS ----------------------------------------------------------------------------------------
 */

/* These are also the exit codes of the megaaot command. Treat any other value as a failure too. */
typedef enum megaaot_status {
    MEGAAOT_OK = 0,
    MEGAAOT_INVALID = 2,    /* the call or the lock file is wrong: fix the trainer */
    MEGAAOT_MISS = 3,       /* no cache holds that bundle, or it assumes another value */
    MEGAAOT_CORRUPT = 4,    /* the stored bundle is damaged or untrusted: build it again */
    MEGAAOT_ENVIRONMENT = 5 /* the machine: no driver, no memory, a cache that can't be read */
} megaaot_status;

/* Why this thread's last call failed, and what to do. It holds until the thread's next call. */
const char *megaaot_last_error(void);

/* THE ENVIRONMENT -------------------------------------------------------------------------------
 */

/* Sets the variables that suit training with graphs (`megaaot env` lists them), except those that
 * are set already, and none if MEGAAOT_NO_ENV_DEFAULTS is 1. Call it before CUDA or any other
 * thread starts. `report` may be NULL. It gets each variable, with the source "set_by_megaaot" or
 * "user_provided", or "off" and a NULL value. */
typedef void megaaot_env_callback(const char *name, const char *value, const char *source,
                                  void *user);
megaaot_status megaaot_apply_env_defaults(megaaot_env_callback *report, void *user);

/* REQUESTS --------------------------------------------------------------------------------------
 */

/* Says which bundle to load, and how. It copies every string that it is given, and can be freed, or
 * changed and loaded again, as soon as megaaot_load has returned. */
typedef struct megaaot_request megaaot_request;

/* Starts a request for the program and revision in a lock file. A dim or config value that had just
 * one value in that build starts out with it. Set enough of the others to tell the bundles apart.
 *
 * Even if this fails, pass *request on as usual: loading it reports the failure. */
megaaot_status megaaot_request_from_lock(const char *path, megaaot_request **request);

/* The same without a lock file. `revision` is the 32 hex digits that `megaaot build` prints. Every
 * dim and config value must be set, each with the type that it has in the manifest. */
megaaot_status megaaot_request_from_revision(const char *name, const char *revision,
                                             megaaot_request **request);

/* Takes NULL. */
void megaaot_request_free(megaaot_request *request);

/* Set a dim or a config value, or set it again. With a lock file, names and types are checked, and
 * an integer is accepted for a float. Floats must match exactly: pass 0.1, not 0.1f. */
megaaot_status megaaot_request_dim(megaaot_request *request, const char *name, int64_t value);
megaaot_status megaaot_request_int(megaaot_request *request, const char *name, int64_t value);
megaaot_status megaaot_request_float(megaaot_request *request, const char *name, double value);
megaaot_status megaaot_request_bool(megaaot_request *request, const char *name, int value);
megaaot_status megaaot_request_string(megaaot_request *request, const char *name,
                                      const char *value);

/* Makes a named tensor the trainer's own memory, or moves it. That memory must outlive the bundle.
 * Tensors that aren't bound are allocated by the loader and start as zeros.
 *
 * The load checks that `bytes` is exactly the tensor's size, that CUDA knows the memory and it is
 * on this GPU, that the pointer is aligned to 16 bytes (or less, for a smaller tensor), and that no
 * tensor which the program writes overlaps another. A CUdeviceptr is passed as (void *)pointer. */
megaaot_status megaaot_request_bind(megaaot_request *request, const char *name,
                                    void *device_pointer, size_t bytes);

/* Overrides a setting for this request. An empty value selects the default.
 *
 *     name          environment            default
 *     cache         MEGAAOT_CACHE          $XDG_CACHE_HOME/megaaot  the local cache's directory
 *     cache_size    MEGAAOT_CACHE_SIZE     2G     the size that it keeps itself under
 *     shared        MEGAAOT_SHARED         none   shared caches, in order, separated by colons
 *     trusted_keys  MEGAAOT_TRUSTED_KEYS   none   if set, only what these keys signed is loaded
 *     timeout       MEGAAOT_TIMEOUT        30s    the longest wait for all the caches together
 *     rank_timeout  MEGAAOT_RANK_TIMEOUT   10m    the longest wait for the other ranks to come
 *     graphs        MEGAAOT_GRAPHS         whole  or block, or off: see GRAPH MODES
 *     share_modules MEGAAOT_SHARE_MODULES  0      1 shares machine code with bundles that also do
 *     events        MEGAAOT_EVENTS         none   a file to append events to; %r rank, %p pid
 */
megaaot_status megaaot_request_option(megaaot_request *request, const char *name,
                                      const char *value);

/* Receives each event of a load, on the loading thread, before megaaot_load returns. `json` is the
 * whole event, as in the events file. Both strings hold only during the call. */
typedef void megaaot_event_callback(const char *name, const char *json, void *user);
megaaot_status megaaot_request_on_event(megaaot_request *request, megaaot_event_callback *callback,
                                        void *user);

/* Starts to read, verify and decompress the request's bundle on another thread, and returns. Call
 * it just before making the CUDA context, so that the two overlap. It makes no CUDA call.
 *
 * `arch` is the GPU's, such as "sm_90". NULL means each that the lock file has for these values.
 *
 * The next load of that bundle through this request waits for the thread, and uses its work if the
 * local cache still holds the same bytes. So the load's result is what it would have been anyway,
 * and the load reports any miss or fault, and sends the events. A failure here, unlike the others,
 * isn't remembered, and can be ignored.
 *
 * The request can be changed at any time, and prefetched again for other values. Freeing it waits
 * for its threads, and fork waits for all. For a request with a reader, this does nothing. */
megaaot_status megaaot_prefetch(megaaot_request *request, const char *arch);

/* READ LISTS ------------------------------------------------------------------------------------
 *
 * A recorded step may depend on values that the trainer learns of only by running it. The trainer
 * then stores a *read list* with the recording (megaaot_record_reads in megaaot_aot.h): any text
 * that tells its own *reader* where to look. The request holds only the rest, the *coarse key*.
 *
 * A load finds the lists that are stored under the coarse key, the last used first. It calls the
 * reader at most once for each, on the loading thread, until one gives the values that a bundle was
 * recorded with. A list reaches the reader only from a bundle that has passed every check, with its
 * signature if there are trusted keys. megaaot_bundle_note(bundle, "reads") gives it back.
 */

/* Adds to `candidate`, with megaaot_request_string and the like, the values that `list` points at
 * now. They are config values, and each name starts with "read:". Both pointers hold only during
 * the call. Returns 0, or anything else to abandon the load or recording (MEGAAOT_INVALID). */
typedef int megaaot_read_function(const char *list, megaaot_request *candidate, void *user);

/* Gives a request a reader, or with NULL takes it away. A request from a lock file takes none: the
 * lock file names whole keys, so it loads such bundles like any other. */
megaaot_status megaaot_request_reader(megaaot_request *request, megaaot_read_function *read,
                                      void *user);

/* RANKS -----------------------------------------------------------------------------------------
 *
 * A bundle's collectives name *communicators*, usually just "world", and are bound to live ones at
 * load. A collective may be on a *group* of a communicator's ranks, such as one axis of a mesh. The
 * first load that needs a group joins its ranks, and the communicator keeps it for later ones. A
 * trainer makes a communicator once, and gives it to each request. Then:
 *
 * - megaaot_load is collective. All ranks must make their loads together, and in one order. A rank
 *   that lacks its bundle is sent it by one that holds it. The ranks may differ in their dims, but
 *   not in their program, config, parameters, collectives or graph mode. The load succeeds on all
 *   or on none, and the message names the rank at fault. MEGAAOT_MISS, on all, means that no rank
 *   holds a sound copy of a bundle that one wants.
 * - Ranks may hold different shards, and so differ in their parameters and states, if their bundles
 *   have a group or the dim NAME_rank. They may differ in their sends and receives, if those pair.
 * - All ranks must launch graphs with the same collectives, in one order.
 * - No wait for other ranks lasts longer than the timeout. After that, or when NCCL reports a lost
 *   peer, the communicator is *broken* for good, and every later load, launch and meeting fails.
 * - No rank gets a result of a launch that a lost peer has spoilt. On the GPU, the ranks confirm
 *   each launch that has collectives before any work that follows it. If they can't, a device-side
 *   assert fails: cudaStreamSynchronize, cudaMemcpy and the rest return cudaErrorAssert from then
 *   on, and the process must end. megaaot_communicator_check gives the cause.
 * - One thread at a time may load or launch with a communicator. It can't be used after fork.
 */

typedef struct megaaot_communicator megaaot_communicator;

/* This process's place in its job, from the variables of torchrun (RANK, WORLD_SIZE, LOCAL_RANK),
 * Open MPI, MPICH or Slurm. With none of them it is rank 0 of 1. Any pointer may be NULL. */
megaaot_status megaaot_launcher(int *rank, int *size, int *local_rank);

/* For a rank or a size: what megaaot_launcher gives. */
#define MEGAAOT_FROM_LAUNCHER (-1)

/* An ncclUniqueId. One rank makes it, and the trainer takes it to the others. It serves once. */
typedef struct megaaot_id {
    char bytes[128];
} megaaot_id;
megaaot_status megaaot_make_id(megaaot_id *id);

/* Every rank calls the same one of these three, with its GPU's primary context current. `timeout`
 * is in seconds, and 0 means MEGAAOT_RANK_TIMEOUT. It must be longer than any one step.
 *
 * A communicator of size 1 needs no id and no NCCL. */
megaaot_status megaaot_communicator_from_id(const megaaot_id *id, int rank, int size,
                                            double timeout, megaaot_communicator **communicator);

/* Rank 0 writes an id to `path`, which must be new and which all must see, and removes it again. */
megaaot_status megaaot_communicator_from_file(const char *path, int rank, int size, double timeout,
                                              megaaot_communicator **communicator);

/* Takes the ranks of an ncclComm_t that has nothing in flight, and uses it for one broadcast.
 * Nothing is shared with it, not even its config: afterwards it is the trainer's to use, abort or
 * destroy. If this times out, though, that broadcast may still be waiting, so end the process. */
struct ncclComm;
megaaot_status megaaot_communicator_from_nccl(struct ncclComm *comm, double timeout,
                                              megaaot_communicator **communicator);

/* Plays rank `rank` of `size` with no other rank and no NCCL. Bundles load as they would there, and
 * each collective runs as its stand-in (see COLLECTIVES in megaaot_aot.h). So the results are NOT
 * the job's. It is for going through a trainer to record it, or to measure one rank. */
megaaot_status megaaot_communicator_stand_in(int rank, int size,
                                             megaaot_communicator **communicator);

/* It lasts until its requests and bundles have gone too, so any order will do. Takes NULL. */
void megaaot_communicator_free(megaaot_communicator *communicator);

/* Gives a request a communicator, or replaces one. A NULL name means "world". If the lock file has
 * the dim NAME_size, that is set to its size, and likewise NAME_rank to this rank. A load refuses
 * other values of either. Give it even to a request that has failed, so that the load can tell the
 * other ranks. */
megaaot_status megaaot_request_communicator(megaaot_request *request, const char *name,
                                            megaaot_communicator *communicator);

/* Waits for this rank's graphs that have collectives, and then for every rank to call it too.
 * Success means that all of those graphs, on all ranks, ran soundly.
 *
 * A rank with bad news passes it as `failure`, and the others NULL. Then all get that text and the
 * rank's number, as MEGAAOT_ENVIRONMENT, and the communicator stays usable. `timeout` is how long
 * to wait for the others this once, in seconds, or 0 for the communicator's own. */
megaaot_status megaaot_meet(megaaot_communicator *communicator, const char *failure,
                            double timeout);

/* Fails if this rank knows the communicator to be broken. It costs nothing, and waits for nothing,
 * so any thread may call it. Only megaaot_meet also knows of the other ranks. */
megaaot_status megaaot_communicator_check(megaaot_communicator *communicator);

/* After a load has missed: nonzero on just one of the ranks that want each missing bundle. That
 * one records it (see megaaot_aot.h), all meet with a long timeout, and all load again. */
int megaaot_should_record(const megaaot_communicator *communicator);

/* ROLL CALLS ------------------------------------------------------------------------------------
 *
 * Ranks that each choose among several bundles can't know when another needs a new one. They can
 * agree at each launch instead. A rank then loads or records by itself whenever it likes, and every
 * launch of a bundle that has collectives begins with a *roll call*. That waits on the host for the
 * last launch to end, and for all the ranks to come.
 *
 * - The ranks must have the same collectives, in one order. Those of a group need have one size
 *   only within it. Any other difference is MEGAAOT_INVALID on all, with nothing launched.
 * - The ranks build their graphs together, at the first launch of each combination of bundles and
 *   whenever they come back to a mixture of earlier ones. NCCL may have registered other addresses
 *   for those. With NCCL_GRAPH_REGISTER=0 a mixture needs no build.
 * - An assumption may follow a collective. If one fails, all ranks take their launch back. Its rank
 *   gets MEGAAOT_MISS, and must launch another bundle or decline; the others wait and start over.
 *   Ranks must agree in which collectives have assumptions or pauses between them.
 * - A launch that one rank refuses, as for an input that wasn't written, fails on all with its
 *   error, and they can try again. If CUDA fails after the roll call, the communicator is broken.
 * - megaaot_check_assumptions has a roll call too, so all ranks must call it together. No graph is
 *   launched by block.
 */

/* Asks for that. The request takes no communicator. A bundle with no collectives is not affected.
 */
megaaot_status megaaot_request_roll_call(megaaot_request *request);

/* Gives such a bundle its ranks, as "world", once and before its first launch. It waits for none.
 */
struct megaaot_bundle;
megaaot_status megaaot_enroll(struct megaaot_bundle *bundle, megaaot_communicator *communicator);

/* Answers a roll call in place of a launch. The others' launches change nothing, and are
 * MEGAAOT_MISS with no failed assumption, so that all can do this step in another way. If any rank
 * gives a `failure`, all get that text and its number instead, as MEGAAOT_ENVIRONMENT. */
megaaot_status megaaot_decline(megaaot_communicator *communicator, const char *failure);

/* BUNDLES ---------------------------------------------------------------------------------------
 */

/* A bundle that is loaded into a CUDA context. Unload it before the context is destroyed. */
typedef struct megaaot_bundle megaaot_bundle;

/* Finds the bundle, verifies all of it, and makes its graphs ready to launch in the context that is
 * current on this thread (cudaSetDevice or cuCtxSetCurrent makes one so).
 *
 * The architecture is the best one in the lock file that runs on that context's GPU: on an H100
 * sm_90a, then sm_90; on an L40 sm_89, then sm_86, then sm_80. If the lock file has none, or there
 * is no lock file, it is the best one in the first cache that has any.
 *
 * On failure *bundle is NULL, nothing is left allocated, and no bound memory has been touched. */
megaaot_status megaaot_load(const megaaot_request *request, megaaot_bundle **bundle);

/* Finds the bundle as a load does, and stops there: MEGAAOT_OK or MEGAAOT_MISS, unless a cache
 * fails. It asks no other rank. A miss is neither explained nor counted, so that it costs little.
 */
megaaot_status megaaot_look_up(const megaaot_request *request);

/* After megaaot_load has failed on this thread: nonzero if no cache could supply the bundle, since
 * it is absent, damaged or out of reach, so that recording it may help. Zero if the request is
 * wrong, or if the bundle was found and could not be put on the GPU. With several ranks, it is
 * nonzero only for MEGAAOT_MISS. */
int megaaot_last_error_is_from_cache(void);

/* Waits for the context's work to finish, then frees all that the load made. Takes NULL. */
void megaaot_unload(megaaot_bundle *bundle);

/* The 32 hex digits that name this bundle in the cache. They hold as long as the bundle. */
const char *megaaot_bundle_key(const megaaot_bundle *bundle);

/* A named tensor. It belongs to its bundle. Later versions may add members at the end. */
typedef struct megaaot_tensor {
    const char *name;
    const char *role; /* "input", "parameter", "state", "gradient", "output" or "scratch" */
    const char *type; /* as in a manifest: "f32", "bf16", "i64", ... */
    size_t rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements */
    void *data;             /* on the device */
    size_t bytes;
} megaaot_tensor;

megaaot_status megaaot_find_tensor(const megaaot_bundle *bundle, const char *name,
                                   const megaaot_tensor **tensor);

/* The tensors in order of name, and NULL past the last. */
const megaaot_tensor *megaaot_tensor_at(const megaaot_bundle *bundle, size_t index);

/* Copies a whole tensor from the host or the device, on `stream`, as cuMemcpyAsync does.
 *
 * A *recorded* bundle (see megaaot_aot.h) has tensors at fixed addresses, which can't be bound. It
 * refuses to launch until each parameter and state tensor has been written once through this call,
 * and each input since any other bundle of the same state last ran. Recorded bundles that have one
 * arena slot and one layout share their state. If you have filled tensor->data yourself, pass that
 * as `source`: nothing is copied, and the tensor counts as written. */
struct CUstream_st;
megaaot_status megaaot_write_tensor(megaaot_bundle *bundle, const char *name, const void *source,
                                    size_t bytes, struct CUstream_st *stream);

/* A recorded graph that draws random numbers, as dropout does, refuses to launch until it has a
 * Philox seed and offset. Each launch advances the offset, which belongs in a checkpoint. */
void megaaot_set_random(megaaot_bundle *bundle, uint64_t seed, uint64_t offset);
uint64_t megaaot_random_offset(const megaaot_bundle *bundle);

/* GRAPHS ----------------------------------------------------------------------------------------
 */

/* One of a bundle's graphs. It belongs to the bundle. */
typedef struct megaaot_graph megaaot_graph;

/* `name` may be NULL if the bundle has just one graph. */
megaaot_status megaaot_find_graph(megaaot_bundle *bundle, const char *name, megaaot_graph **graph);

/* Queues one run of the graph, and returns without waiting or allocating. `stream` is a
 * cudaStream_t or CUstream of the bundle's context; NULL is the legacy default stream. As with any
 * CUDA work, a fault inside a kernel is reported by a later call.
 *
 * With several ranks, a graph that has collectives waits while four earlier ones are unfinished,
 * and is followed by their confirmation (see RANKS). A recorded graph waits at each of its
 * assumptions, and is refused if it has a pause (see STOPS). */
megaaot_status megaaot_launch(megaaot_graph *graph, struct CUstream_st *stream);

/* STOPS -----------------------------------------------------------------------------------------
 *
 * A recorded graph may have *stops* (megaaot_aot.h), and is then several CUDA graphs in a row.
 *
 * At an *assumption*, the step read a value from the GPU to choose its path. A launch waits for the
 * stream there, and compares that value with the recorded one. If they differ it is MEGAAOT_MISS:
 * the rest has not run, the state, the inputs and the random offset are as they were, and this
 * bundle or another can be launched. The other ranks are involved only by a roll call. A saved
 * area's values are lost, so "forward" must then come next.
 *
 * At a *pause*, the trainer must do work of its own on the host. Such a graph runs in *parts*:
 *
 *     for (size_t i = 0;; i++) {
 *         if (megaaot_launch_part(step, i, stream)) die(megaaot_last_error());
 *         if (!(name = megaaot_pause_name(step, i))) break;
 *         do_work(name, stream);
 *     }
 */

/* What the trainer is to do after that part, or NULL past the last pause. It holds as long as the
 * bundle. */
const char *megaaot_pause_name(const megaaot_graph *graph, size_t index);

/* Queues one part, as megaaot_launch does a graph. Part 0 runs up to the first pause, and each
 * later one up to the next or the end. A graph with no pause has one part, and a part may be empty.
 * Work that the trainer then queues on the stream follows all of the part, with its collectives.
 *
 * Parts go in order, on one stream. Part 0 needs the inputs and the seed, even if it is empty, and
 * advances the random offset for the whole graph. An input may be written again in a pause. A later
 * part is refused if another bundle has used the scratch in the pause, or that was released.
 *
 * Part 0, of any graph, may come at any time. It drops a launch that has paused, and undoes nothing
 * of it. If that launch had collectives still to come, all ranks must drop theirs. */
megaaot_status megaaot_launch_part(megaaot_graph *graph, size_t index, struct CUstream_st *stream);

/* Runs the graph only as far as its last assumption, passing over pauses before the first node, and
 * then undoes that. It is MEGAAOT_OK or MEGAAOT_MISS as a launch would be, and either way the
 * state, the inputs and the random offset are as they were. */
megaaot_status megaaot_check_assumptions(megaaot_graph *graph, struct CUstream_st *stream);

/* Which of the graph's assumptions its last launch or check failed at, counting from 0 in the order
 * in which they were marked, or -1. That one's output holds the value that was found. */
int megaaot_failed_assumption(const megaaot_graph *graph);

/* GRAPH MODES -----------------------------------------------------------------------------------
 *
 * The option `graphs` says what a load makes of each graph. megaaot_launch runs all of it, with the
 * same results, in every mode.
 *
 *     whole  One CUDA graph.
 *     block  One CUDA graph for each *block*: a use of a manifest's layer, or the steps between two
 *            of those. A recorded bundle has no layers, and is refused.
 *     off    No CUDA graph, for debugging. A launch runs the steps one by one and waits for each,
 *            so an error names the step that caused it. It may allocate.
 *
 * With `block` or `off`, a trainer can run its own code between the blocks:
 *
 *     for (size_t i = 0; (name = megaaot_block_name(step, i)); i++) {
 *         before(name, stream);
 *         if (megaaot_launch_block(step, i, stream)) die(megaaot_last_error());
 *         after(name, stream);
 *     }
 */

/* A block's name, such as "blocks.3.forward", or "" for steps that are in no layer. NULL past the
 * last. Names can repeat. They hold as long as the bundle. */
const char *megaaot_block_name(const megaaot_graph *graph, size_t index);

/* Queues one block, as megaaot_launch does a graph. Once block 0 is launched, the bundle refuses
 * any launch but that of the next block on the same stream, until the last. If CUDA or NCCL fails
 * on the way, the graph has run in part: it can only be started again, and if it has collectives
 * its communicators are broken. */
megaaot_status megaaot_launch_block(megaaot_graph *graph, size_t index, struct CUstream_st *stream);

#ifdef __cplusplus
}
#endif

#endif
