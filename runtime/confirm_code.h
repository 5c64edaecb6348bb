// The kernels of confirm.ptx, which embed_confirm.sh puts into the library.
#ifndef RUNTIME_CONFIRM_CODE_H
#define RUNTIME_CONFIRM_CODE_H

// Each serves a whole generation of GPUs.
typedef struct {
    unsigned major;
    const unsigned char *image;
} ConfirmCubin;

// It ends with one that has no image.
extern const ConfirmCubin confirm_cubins[];
extern const unsigned char confirm_ptx[];

#endif
