// NVRTC has no host headers, and kernels that were written for nvcc include them all the same.
#ifndef AOT_COMPILE_HOST_HEADERS_H
#define AOT_COMPILE_HOST_HEADERS_H

// Text that gives what device code gets from the header of that name under nvcc, or NULL.
const char *host_header_text(const char *name);

#endif
