#include "base/thread.h"

#include <signal.h>
#include <time.h>

Status thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? SYSTEM_FAILURE(error, "cannot start a thread") : STATUS_OK;
}

pthread_mutex_t *mutex_hold(pthread_mutex_t *mutex) {
    pthread_mutex_lock(mutex);
    return mutex;
}

void mutex_release(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

void flag_init(Flag *flag) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&flag->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&flag->mutex, NULL);
    flag->raised = false;
}

void flag_destroy(Flag *flag) {
    pthread_cond_destroy(&flag->changed);
    pthread_mutex_destroy(&flag->mutex);
}

void flag_raise(Flag *flag) {
    HOLD_MUTEX(&flag->mutex);
    flag->raised = true;
    pthread_cond_broadcast(&flag->changed);
}

bool flag_wait(Flag *flag, double deadline) {
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    HOLD_MUTEX(&flag->mutex);
    while (!flag->raised && pthread_cond_timedwait(&flag->changed, &flag->mutex, &until) == 0)
        continue;
    return flag->raised;
}

bool thread_finish(pthread_t thread, Flag *done, double deadline) {
    const bool is_done = flag_wait(done, deadline);
    if (is_done)
        pthread_join(thread, NULL);
    else
        pthread_detach(thread);
    return is_done;
}
