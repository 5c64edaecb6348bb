// Puts off SIGINT, SIGTERM and SIGHUP, so that the command can tidy up after its trainer first.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

void interrupts_defer(void);
// Passes the signals on to `child` from now on, and also one that has come already. 0 stops that.
void interrupts_forward(pid_t child);
bool interrupts_have_come(void);
// Ends the process by the signal, if one has come.
void interrupts_resume(void);
