#include "aot/record/collectives/stand_in.h"

#include "aot/record/collectives/described.h"
#include "loader/load.h"
#include "runtime/stand_in.h"

Status stand_in_queue(const Device *device, const Collective *collective, CUstream stream) {
    LOCAL_POOL(pool);
    LocalCopies copies;
    Device current;
    bool pushed;
    TRY(stand_in_copies(&pool, collective, &copies));
    if (copies.count == 0) return STATUS_OK;
    if (!device) {
        TRY(device_open(&current));
        device = &current;
    }
    Status status = device_enter(device, &pushed);
    if (!status) status = local_copies_queue(&device->driver, &copies, stream);
    device_leave(device, pushed);
    return status;
}

megaaot_status megaaot_stand_in(const megaaot_collective *collective, size_t collective_size,
                                struct CUstream_st *stream) {
    if (!collective) return NULL_ARGUMENT();
    LOCAL_POOL(pool);
    Collective read;
    const Status status = collective_from_public(&pool, collective, collective_size, &read);
    return (megaaot_status)(status ? status : stand_in_queue(NULL, &read, stream));
}
