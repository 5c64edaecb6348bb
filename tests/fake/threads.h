// Counts the threads that the project's code starts, and can make them slow to end.
#ifndef TESTS_FAKE_THREADS_H
#define TESTS_FAKE_THREADS_H

// Each thread that is started while one exists stays for a moment after its function returns.
struct LingeringThreads {
    LingeringThreads();
    ~LingeringThreads();
};

int threads_live();

#endif
