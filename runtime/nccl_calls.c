#include "runtime/nccl_calls.h"

#include <math.h>

#include "runtime/watchdog.h"

enum { FIRST_WITH_F8 = 22400 };

// A bool is a byte of 0 or 1.
static const int types[TYPE_COUNT] = {
    [TYPE_BOOL] = NCCL_U8,       [TYPE_I8] = NCCL_I8,     [TYPE_U8] = NCCL_U8,
    [TYPE_I32] = NCCL_I32,       [TYPE_U32] = NCCL_U32,   [TYPE_I64] = NCCL_I64,
    [TYPE_U64] = NCCL_U64,       [TYPE_F16] = NCCL_F16,   [TYPE_F32] = NCCL_F32,
    [TYPE_F64] = NCCL_F64,       [TYPE_BF16] = NCCL_BF16, [TYPE_F8E4M3] = NCCL_F8E4M3,
    [TYPE_F8E5M2] = NCCL_F8E5M2,
};

Status nccl_check_support(const Communicator *communicator, const Collective *collective) {
    int version = 0;
    if (!collective_reduces(collective->kind) ||
        (collective->type != TYPE_F8E4M3 && collective->type != TYPE_F8E5M2))
        return STATUS_OK;
    TRY(NCCL(&communicator->nccl, ncclGetVersion, &version));
    if (version >= FIRST_WITH_F8 && communicator->device.sm >= 90) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT,
                   "reducing %s needs NCCL 2.24 and sm_90, and these are %d.%d and sm_%u; upgrade, "
                   "or reduce a wider type",
                   type_names[collective->type], version / 10000, version / 100 % 100,
                   communicator->device.sm);
}

static int built_in_reduction(const Collective *collective) {
    static const int reductions[REDUCTION_COUNT] = {[REDUCE_SUM] = NCCL_SUM,
                                                    [REDUCE_AVERAGE] = NCCL_AVERAGE,
                                                    [REDUCE_MIN] = NCCL_MIN,
                                                    [REDUCE_MAX] = NCCL_MAX,
                                                    [REDUCE_PRODUCT] = NCCL_PRODUCT};
    // A sum of bools is their "or", as in PyTorch. Adding would leave other bytes than 0 and 1.
    if (collective->type == TYPE_BOOL && collective->reduction == REDUCE_SUM) return NCCL_MAX;
    return reductions[collective->reduction];
}

// The nearest float of 16 bits that has this many in its fraction. Ties go to the even one.
static uint16_t narrow(float value, int fraction_bits) {
    const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
    const int sign = signbit(value) ? 0x8000 : 0;
    if (isinf(value)) return (uint16_t)(sign | infinity);
    const int exponent = fabsf(value) < ldexpf(1, 1 - bias) ? 1 - bias : ilogbf(value);
    // The leading 1 adds one to the exponent's field, and so does a fraction that rounds up to 2.
    const int bits = ((exponent + bias - 1) << fraction_bits) +
                     (int)nearbyint(ldexp(fabs((double)value), fraction_bits - exponent));
    return (uint16_t)(sign | (bits < infinity ? bits : infinity));
}

// A factor on the host is rounded as PyTorch rounds it: to f32, and then to the collective's type.
static int create_reduction(const Nccl *nccl, NcclComm comm, const Collective *collective,
                            int *reduction) {
    const Factor *factor = &collective->factor;
    const int type = types[collective->type];
    if (factor->is_on_device)
        return nccl->ncclRedOpCreatePreMulSum(reduction, (void *)factor->address.offset, type,
                                              NCCL_SCALAR_ON_DEVICE, comm);
    double f64 = factor->value;
    float f32 = (float)f64;
    uint16_t f16 = narrow(f32, type == NCCL_F16 ? 10 : 7);
    void *scalar = type == NCCL_F64 ? (void *)&f64 : type == NCCL_F32 ? (void *)&f32 : &f16;
    return nccl->ncclRedOpCreatePreMulSum(reduction, scalar, type, NCCL_SCALAR_ON_HOST, comm);
}

// An all-to-all is a send and then a receive for each rank.
static Message message_at(const Collective *collective, size_t index) {
    if (collective->kind == COLLECTIVE_SEND_RECEIVE) return collective->messages[index];
    const bool is_send = index % 2 == 0;
    const uint64_t bytes = collective->count * type_size(collective->type);
    const uint64_t start = is_send ? collective->from.offset : collective->to.offset;
    return (Message){is_send, false, (uint32_t)(index / 2), LIVE_ADDRESS(start + index / 2 * bytes),
                     bytes};
}

// NCCL starts them all together when its group of calls ends, so none waits behind another.
static int pass_messages(const Communicator *self, NcclComm comm, const Collective *collective,
                         CUstream stream) {
    const Nccl *nccl = &self->nccl;
    const uint32_t place = group_rank(&collective->group, (uint32_t)self->rank);
    const size_t count = collective->kind == COLLECTIVE_SEND_RECEIVE
                             ? collective->message_count
                             : 2 * (size_t)collective->ranks;
    int result = nccl->ncclGroupStart();
    if (result != NCCL_SUCCESS) return result;
    for (size_t i = 0; i < count && result == NCCL_SUCCESS; i++) {
        const Message message = message_at(collective, i);
        void *data = (void *)message.address.offset;
        const int peer = (int)message_peer(collective, &message, place);
        result = message.is_send ? nccl->ncclSend(data, message.bytes, NCCL_U8, peer, comm, stream)
                                 : nccl->ncclRecv(data, message.bytes, NCCL_U8, peer, comm, stream);
        if (result == NCCL_IN_PROGRESS) result = NCCL_SUCCESS;
    }
    // Even after a failure, or this thread's later calls would all join the group.
    const int ended = nccl->ncclGroupEnd();
    return result == NCCL_SUCCESS ? ended : result;
}

static int start(const Communicator *self, NcclComm comm, const Collective *collective,
                 int reduction, CUstream stream) {
    const Nccl *nccl = &self->nccl;
    const void *from = (void *)collective->from.offset;
    void *to = (void *)collective->to.offset;
    const int type = types[collective->type];
    // What is only moved goes as bytes, so that it can be of any type.
    const size_t count = collective->count, bytes = count * type_size(collective->type);
    switch (collective->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return nccl->ncclAllReduce(from, to, count, type, reduction, comm, stream);
    case COLLECTIVE_REDUCE_SCATTER:
        return nccl->ncclReduceScatter(from, to, count, type, reduction, comm, stream);
    case COLLECTIVE_ALL_GATHER: return nccl->ncclAllGather(from, to, bytes, NCCL_U8, comm, stream);
    case COLLECTIVE_BROADCAST:
        return nccl->ncclBroadcast(from, to, bytes, NCCL_U8, (int)collective->root, comm, stream);
    default: return pass_messages(self, comm, collective, stream);
    }
}

// NCCL copies a reduction that was created when it takes the call, so a graph doesn't need it.
Status nccl_call(Communicator *communicator, Channel *channel, const Collective *collective,
                 const char *what, CUstream stream) {
    const Nccl *nccl = &communicator->nccl;
    const bool has_factor = collective_has_factor(collective);
    int reduction = built_in_reduction(collective), result = NCCL_SUCCESS;
    TRY(communicator_begin_call(communicator));
    if (has_factor) result = create_reduction(nccl, channel->comm, collective, &reduction);
    if (result == NCCL_SUCCESS)
        result = start(communicator, channel->comm, collective, reduction, stream);
    TRY(communicator_end_call(communicator, channel, result, what));
    if (!has_factor) return STATUS_OK;
    TRY(communicator_begin_call(communicator));
    result = nccl->ncclRedOpDestroy(reduction, channel->comm);
    return communicator_end_call(communicator, channel, result, "ncclRedOpDestroy");
}
