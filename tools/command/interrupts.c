#include "tools/command/interrupts.h"

#include <errno.h>
#include <signal.h>

#include "base/pool.h"

static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
static struct sigaction former[LENGTH(SIGNALS)];
static volatile sig_atomic_t caught, recipient;

static void on_signal(int number, siginfo_t *about, void *context) {
    (void)context;
    const int error = errno;
    caught = number;
    // The terminal has sent its own to the child already.
    if (recipient && about->si_code != SI_KERNEL) kill(recipient, number);
    errno = error;
}

void interrupts_defer(void) {
    const struct sigaction action = {.sa_sigaction = on_signal,
                                     .sa_flags = SA_RESTART | SA_SIGINFO};
    for (size_t i = 0; i < LENGTH(SIGNALS); i++) {
        sigaction(SIGNALS[i], NULL, &former[i]);
        // One that is ignored, as under nohup, stays so for the trainer too.
        if (former[i].sa_handler != SIG_IGN) sigaction(SIGNALS[i], &action, NULL);
    }
}

void interrupts_forward(pid_t child) {
    recipient = child;
    if (child && caught) kill(child, caught);
}

bool interrupts_have_come(void) { return caught; }

void interrupts_resume(void) {
    for (size_t i = 0; i < LENGTH(SIGNALS); i++) sigaction(SIGNALS[i], &former[i], NULL);
    if (caught) raise(caught);
}
