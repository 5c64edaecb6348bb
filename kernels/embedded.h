// The text of each CUDA file in this folder, so that the compiler needs no files of its own.
#ifndef KERNELS_EMBEDDED_H
#define KERNELS_EMBEDDED_H

// NAME.cu is embedded_NAME.
extern const char embedded_compress[];

#endif
