#include "tools/command/guard/calls.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

// Arguments are given by their places, counted from 1, so that 0 means that there is none.
typedef struct {
    int directory, path;
} PathArguments;

typedef struct {
    unsigned number;
    Effect effect; // an open has none here, since its flags decide
    PathArguments to, from;
    int flags;
} Signature;

static const Signature SIGNATURES[] = {
    {SYS_open, .to = {0, 1}, .flags = 2},
    {SYS_openat, .to = {1, 2}, .flags = 3},
    {SYS_creat, EFFECT_REWRITE, .to = {0, 1}},
    {SYS_truncate, EFFECT_EDIT, .to = {0, 1}},
    {SYS_unlink, EFFECT_REMOVE, .to = {0, 1}},
    {SYS_unlinkat, EFFECT_REMOVE, .to = {1, 2}},
    {SYS_rename, EFFECT_REPLACE, .to = {0, 2}, .from = {0, 1}},
    {SYS_renameat, EFFECT_REPLACE, .to = {3, 4}, .from = {1, 2}},
    {SYS_renameat2, EFFECT_REPLACE, .to = {3, 4}, .from = {1, 2}, .flags = 5},
    // These lose nothing, but what they make must be known.
    {SYS_mkdir, EFFECT_DIRECTORY, .to = {0, 1}},
    {SYS_mkdirat, EFFECT_DIRECTORY, .to = {1, 2}},
    {SYS_link, EFFECT_NAME, .to = {0, 2}},
    {SYS_linkat, EFFECT_NAME, .to = {3, 4}},
    {SYS_symlink, EFFECT_ADD, .to = {0, 2}},
    {SYS_symlinkat, EFFECT_ADD, .to = {2, 3}},
};
// A filter can't see these calls' flags. They seem not to exist, so their callers use the others.
static const unsigned OPAQUE[] = {SYS_openat2, SYS_io_uring_setup};

#define WRITING_FLAGS (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)
#define NO_SUCH_CALL (SECCOMP_RET_ERRNO | ENOSYS)

#define LOAD(offset) (struct sock_filter) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define RETURN(verdict) (struct sock_filter) BPF_STMT(BPF_RET | BPF_K, verdict)
#define UNLESS(test, value, skipped)                                                               \
    (struct sock_filter) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, skipped)

bool calls_install_filter(void) {
    struct sock_filter code[5 * LENGTH(SIGNATURES) + 2 * LENGTH(OPAQUE) + 6], *end = code;
    *end++ = LOAD(offsetof(struct seccomp_data, arch));
    // A 32-bit program's calls have other numbers.
    *end++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0);
    *end++ = RETURN(NO_SUCH_CALL);
    *end++ = LOAD(offsetof(struct seccomp_data, nr));
    for (size_t i = 0; i < LENGTH(OPAQUE); i++) {
        *end++ = UNLESS(BPF_JEQ, OPAQUE[i], 1);
        *end++ = RETURN(NO_SUCH_CALL);
    }
    for (const Signature *one = SIGNATURES; one < SIGNATURES + LENGTH(SIGNATURES); one++) {
        const bool is_open = !one->effect;
        *end++ = UNLESS(BPF_JEQ, one->number, is_open ? 4 : 1);
        if (is_open) {
            *end++ = LOAD((uint32_t)(offsetof(struct seccomp_data, args) +
                                     sizeof(uint64_t) * (size_t)(one->flags - 1)));
            *end++ = UNLESS(BPF_JSET, WRITING_FLAGS, 1);
        }
        *end++ = RETURN(SECCOMP_RET_TRACE);
        if (is_open) *end++ = RETURN(SECCOMP_RET_ALLOW);
    }
    *end++ = RETURN(SECCOMP_RET_ALLOW);
    const struct sock_fprog program = {(unsigned short)(end - code), code};
    return prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 &&
           prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &program) == 0;
}

// It reads aligned words, so that none crosses into a page that isn't there.
static bool read_path(pid_t thread, uint64_t address, Path *path) {
    for (size_t length = 0; length < PATH_MAX;) {
        const size_t skipped = (address + length) % sizeof(long);
        errno = 0;
        const long word = ptrace(PTRACE_PEEKDATA, thread, address + length - skipped, 0L);
        if (errno) return false;
        for (size_t i = skipped; i < sizeof word && length < PATH_MAX; i++)
            if (!(path->text[length++] = ((const char *)&word)[i])) return true;
    }
    return false;
}

static Effect effect_of(const Signature *signature, uint64_t flags) {
    if (signature->effect) return flags & RENAME_NOREPLACE ? EFFECT_NAME : signature->effect;
    if (flags & O_TRUNC && !(flags & O_EXCL)) return EFFECT_REWRITE;
    return flags & O_ACCMODE && !(flags & (O_APPEND | O_EXCL)) ? EFFECT_EDIT : EFFECT_ADD;
}

static bool add_target(pid_t thread, const uint64_t *arguments, PathArguments places, Effect effect,
                       FileCall *call) {
    if (!places.path) return true;
    CalledPath *target = &call->targets[call->count++];
    target->effect = effect;
    target->directory = places.directory ? (int)arguments[places.directory] : AT_FDCWD;
    return read_path(thread, arguments[places.path], &target->path);
}

bool call_read(pid_t thread, const struct user_regs_struct *registers, FileCall *call) {
    const uint64_t arguments[] = {
        0, registers->rdi, registers->rsi, registers->rdx, registers->r10, registers->r8};
    call->count = 0;
    for (const Signature *one = SIGNATURES; one < SIGNATURES + LENGTH(SIGNATURES); one++)
        if (one->number == registers->orig_rax)
            return add_target(thread, arguments, one->from, EFFECT_REMOVE, call) &&
                   add_target(thread, arguments, one->to, effect_of(one, arguments[one->flags]),
                              call);
    return true;
}
