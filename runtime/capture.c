#include "runtime/capture.h"

Status capture_stream_begin(CaptureStream *capture) {
    if (capture->has_begun) return STATUS_OK;
    TRY(CUDA(capture->driver, cuStreamCreate, &capture->stream, CU_STREAM_NON_BLOCKING));
    TRY(CUDA(capture->driver, cuStreamBeginCaptureToGraph, capture->stream, capture->built, NULL,
             NULL, 0, CU_STREAM_CAPTURE_MODE_RELAXED));
    capture->has_begun = true;
    return STATUS_OK;
}

Status capture_stream_end(CaptureStream *capture, Status status) {
    const Driver *driver = capture->driver;
    CUgraph same;
    const CUresult ended =
        capture->has_begun ? driver->cuStreamEndCapture(capture->stream, &same) : CUDA_SUCCESS;
    if (capture->stream) driver->cuStreamDestroy(capture->stream);
    return status ? status : driver_status(driver, ended, "cuStreamEndCapture");
}
