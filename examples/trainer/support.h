// What the trainer's parts share: one way to fail, and copies to and from the bundle's tensors.
#ifndef EXAMPLES_TRAINER_SUPPORT_H
#define EXAMPLES_TRAINER_SUPPORT_H

#include <cuda.h>
#include <megaaot.h>

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void check_cuda(CUresult result, const char *call);
void *allocate(size_t bytes);

#define CUDA(call) check_cuda((call), #call)
#define MEGAAOT(call) ((call) == MEGAAOT_OK ? (void)0 : fail("%s", megaaot_last_error()))

const megaaot_tensor *tensor_named(const megaaot_bundle *bundle, const char *name);
// Each is of a whole tensor, and in order with the launches. `download` waits for them.
void upload(megaaot_bundle *bundle, const char *name, const void *from, size_t bytes);
void download(const megaaot_bundle *bundle, const char *name, void *to, size_t bytes);

#endif
