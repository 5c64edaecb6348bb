#include "base/clock.h"

#include <errno.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double clock_now(void) { return read_clock(CLOCK_MONOTONIC); }

double clock_wall(void) { return read_clock(CLOCK_REALTIME); }

void clock_sleep(double seconds) {
    if (seconds <= 0) return;
    struct timespec left = {.tv_sec = (time_t)seconds};
    left.tv_nsec = (long)((seconds - (double)left.tv_sec) * 1e9);
    while (nanosleep(&left, &left) != 0 && errno == EINTR) continue;
}

double clock_back_off(int attempt, double first, double longest) {
    double delay = first;
    for (int i = 1; i < attempt && delay < longest; i++) delay *= 2;
    if (delay > longest) delay = longest;
    return delay * (1 - (double)(random_bits() % 1024) / 2048);
}

uint64_t random_bits(void) {
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, GRND_NONBLOCK) == sizeof bits) return bits;
    return ((uint64_t)(clock_wall() * 1e9) + (uint64_t)getpid()) * 0x9e3779b97f4a7c15U;
}
