// What becomes of each attribute that a node can have, up to CUDA 13.5:
//
//   kept      Those of `launch_attribute_ids`, and the two modes that allow more than is portable.
//             Programmatic launches and their events are edges.
//   dropped   Hints, which change no result: the access policy window, the launch's carveout and
//             NVLink-centric scheduling.
//   refused   A node that the GPU can update, and oversized shared memory.
//
// A later driver may have others. One of those is refused if it isn't at its default.
#include "aot/record/capture/launch_attributes.h"

#include <string.h>

#include "runtime/nodes.h"

// CUDA 13.2 added these two modes, so the header that this is built with lacks them.
enum { MODES_SINCE = 13020, ID_CLUSTER_MODE = 17, ID_SHARED_MODE = 18, MODE_NON_PORTABLE = 2 };
// The last driver whose attributes are all listed above, and the numbers to try on a later one.
enum { NEWEST_KNOWN = 13050, FIRST_UNKNOWN_ID = 19, ID_LIMIT = 64 };

static CUresult query(const Driver *driver, CUgraphNode node, int id,
                      CUlaunchAttributeValue *value) {
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): a later driver has more
    return driver->cuGraphKernelNodeGetAttribute(node, (CUlaunchAttributeID)id, value);
}

// A driver that doesn't have the attribute gives an invalid value, and then `value` is zeros.
static Status read_if_known(const Driver *driver, CUgraphNode node, int id,
                            CUlaunchAttributeValue *value) {
    memset(value, 0, sizeof *value);
    const CUresult result = query(driver, node, id, value);
    if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_SUPPORTED)
        return driver_status(driver, result, "cuGraphKernelNodeGetAttribute");
    memset(value, 0, sizeof *value);
    return STATUS_OK;
}

static bool is_default(const LaunchAttribute *attribute) {
    // The default map sends the default domain to 0 and the remote one to 1.
    if (attribute->kind == LAUNCH_SYNC_DOMAIN_MAP && attribute->values[0] == 0x100) return true;
    return attribute->values[0] == 0;
}

static Status read_kept(const Driver *driver, CUgraphNode node, LaunchAttribute *attribute) {
    const uint32_t kind = attribute->kind;
    CUlaunchAttributeValue value = {{0}};
    // That one is a hint that older drivers don't have.
    TRY(kind == LAUNCH_PREFERRED_CLUSTER
            ? read_if_known(driver, node, launch_attribute_ids[kind], &value)
            : CUDA(driver, cuGraphKernelNodeGetAttribute, node, launch_attribute_ids[kind],
                   &value));
    const bool is_triple = kind == LAUNCH_CLUSTER || kind == LAUNCH_PREFERRED_CLUSTER;
    memcpy(attribute->values, &value,
           is_triple                        ? sizeof attribute->values
           : kind == LAUNCH_SYNC_DOMAIN_MAP ? sizeof value.memSyncDomainMap
                                            : sizeof(int));
    return STATUS_OK;
}

// A cluster size that cuFuncSetAttribute gave the kernel isn't in its cubin, so the launch takes
// it. `size` is left alone if there is none.
static Status read_function_cluster(const Device *device, CUfunction function, uint32_t size[3]) {
    static const CUfunction_attribute axes[] = {CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
                                                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
                                                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH};
    int found[3] = {0};
    for (int i = 0; i < 3 && device->sm >= 90; i++)
        TRY(CUDA(&device->driver, cuFuncGetAttribute, &found[i], axes[i], function));
    if (found[0] > 1 || found[1] > 1 || found[2] > 1) memcpy(size, found, sizeof found);
    return STATUS_OK;
}

static Status keep_attributes(Capture *capture, CUgraphNode node, CUfunction function,
                              Launch *launch) {
    bool has_cluster = capture->details[launch->kernel].cluster[0];
    for (uint32_t kind = 0; kind < LAUNCH_ATTRIBUTE_COUNT; kind++) {
        LaunchAttribute attribute = {.kind = kind};
        TRY(read_kept(&capture->device->driver, node, &attribute));
        if (kind == LAUNCH_CLUSTER && is_default(&attribute) && !has_cluster)
            TRY(read_function_cluster(capture->device, function, attribute.values));
        // The driver reports a policy for kernels that have no clusters too.
        if (is_default(&attribute) || (kind == LAUNCH_CLUSTER_POLICY && !has_cluster)) continue;
        has_cluster |= kind == LAUNCH_CLUSTER;
        APPEND(capture->pool, launch->attributes, launch->attribute_count, attribute);
    }
    return STATUS_OK;
}

static Status read_mode(const Driver *driver, CUgraphNode node, int id, uint32_t *mode) {
    CUlaunchAttributeValue value;
    TRY(read_if_known(driver, node, id, &value));
    memcpy(mode, &value, sizeof *mode);
    return STATUS_OK;
}

// What a mode allows one launch, the loader allows its kernel. It always allows the shared memory
// that the launches ask for, up to the GPU's usual limit.
static Status keep_modes(const Driver *driver, CUgraphNode node, Kernel *kernel) {
    uint32_t cluster, shared;
    TRY(read_mode(driver, node, ID_CLUSTER_MODE, &cluster));
    TRY(read_mode(driver, node, ID_SHARED_MODE, &shared));
    if (cluster == MODE_NON_PORTABLE) kernel->flags |= KERNEL_LARGE_CLUSTERS;
    if (cluster <= MODE_NON_PORTABLE && shared <= MODE_NON_PORTABLE) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "it has the %s mode %u, which a recording can't keep; launch it with a mode up "
                   "to ALLOW_NON_PORTABLE",
                   cluster > MODE_NON_PORTABLE ? "cluster size" : "shared memory",
                   cluster > MODE_NON_PORTABLE ? cluster : shared);
}

static Status refuse_updatable(const Driver *driver, CUgraphNode node) {
    CUlaunchAttributeValue value;
    TRY(read_if_known(driver, node, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, &value));
    if (!value.deviceUpdatableKernelNode.deviceUpdatable) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "it is device-updatable, and its handle won't hold in a later process; have the "
                   "kernel read what changes from a tensor");
}

// Defaults needn't be zeros, so the node is compared with a new one of the same kernel, in `spare`.
static Status refuse_unknown_in(const Driver *driver, CUgraphNode node,
                                const CUDA_KERNEL_NODE_PARAMS *live, CUgraph spare) {
    CUgraphNode fresh = NULL;
    for (int id = FIRST_UNKNOWN_ID; id < ID_LIMIT; id++) {
        CUlaunchAttributeValue value, usual;
        if (query(driver, node, id, &value) == CUDA_ERROR_INVALID_VALUE) continue;
        if (!fresh) TRY(CUDA(driver, cuGraphAddKernelNode, &fresh, spare, NULL, 0, live));
        TRY(read_if_known(driver, node, id, &value));
        TRY(read_if_known(driver, fresh, id, &usual));
        if (memcmp(value.pad, usual.pad, sizeof value.pad) != 0)
            return FAILURE(STATUS_INVALID,
                           "it has launch attribute %d, which this megaaot doesn't know; upgrade "
                           "megaaot, or launch it without that",
                           id);
    }
    return STATUS_OK;
}

static Status refuse_unknown(const Driver *driver, CUgraphNode node,
                             const CUDA_KERNEL_NODE_PARAMS *live) {
    CUgraph spare;
    TRY(CUDA(driver, cuGraphCreate, &spare, 0));
    const Status status = refuse_unknown_in(driver, node, live, spare);
    driver->cuGraphDestroy(spare);
    return status;
}

// A bundle's key has the GPU's multiprocessors, and libraries size their grids by the context's.
// A driver that can't tell a context's share can't have divided the GPU either.
Status capture_check_own_context(const Device *device) {
    CUdevResource own = {0};
    const CUresult result =
        device->driver.cuCtxGetDevResource(device->context, &own, CU_DEV_RESOURCE_TYPE_SM);
    if (result != CUDA_SUCCESS || own.sm.smCount >= device->sm_count) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "the state is in a context with %u of the GPU's %u multiprocessors, such as a "
                   "green one; a recording can't keep that, so make the step outside it",
                   own.sm.smCount, device->sm_count);
}

// A plan's nodes all run in the context that loads it. Another context is as good only if it has
// the same GPU and as many multiprocessors. A green context has fewer.
Status capture_check_context(const Device *device, CUcontext context) {
    const Driver *driver = &device->driver;
    if (!context || context == device->context) return STATUS_OK;
    CUdevice ordinal;
    CUdevResource its = {0}, own = {0};
    TRY(CUDA(driver, cuCtxPushCurrent, context));
    const Status status = CUDA(driver, cuCtxGetDevice, &ordinal);
    device_leave(device, true);
    TRY(status);
    if (ordinal != device->ordinal)
        return FAILURE(STATUS_INVALID,
                       "it runs on GPU %d, and the state is on GPU %d; keep a step to one GPU",
                       ordinal, device->ordinal);
    TRY(CUDA(driver, cuCtxGetDevResource, context, &its, CU_DEV_RESOURCE_TYPE_SM));
    TRY(CUDA(driver, cuCtxGetDevResource, device->context, &own, CU_DEV_RESOURCE_TYPE_SM));
    if (its.sm.smCount == own.sm.smCount) return STATUS_OK;
    return FAILURE(STATUS_INVALID,
                   "it runs in a context with %u multiprocessors, such as a green one, and the "
                   "step's has %u; a recording can't keep that, so use the step's own streams",
                   its.sm.smCount, own.sm.smCount);
}

Status capture_attributes(Capture *capture, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *live,
                          Launch *launch) {
    const Device *device = capture->device;
    TRY(refuse_updatable(&device->driver, node));
    if (device->driver_version > NEWEST_KNOWN) TRY(refuse_unknown(&device->driver, node, live));
    if (device->driver_version >= MODES_SINCE)
        TRY(keep_modes(&device->driver, node, &capture->plan->kernels[launch->kernel]));
    return keep_attributes(capture, node, live->func, launch);
}
