#include "tests/fake/threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace {

std::atomic<int> live, lingering;

struct Start {
    void *(*run)(void *);
    void *argument;
    bool lingers;
};

void *run_counted(void *argument) {
    const Start start = *static_cast<Start *>(argument);
    delete static_cast<Start *>(argument);
    void *result = start.run(start.argument);
    if (start.lingers) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    live--;
    return result;
}

} // namespace

LingeringThreads::LingeringThreads() { lingering++; }

LingeringThreads::~LingeringThreads() { lingering--; }

int threads_live() { return live; }

// The linker's --wrap sends calls here, and gives these names their meaning.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    auto *start = new Start{run, argument, lingering > 0};
    live++;
    const int error = __real_pthread_create(thread, attributes, run_counted, start);
    if (error) {
        live--;
        delete start;
    }
    return error;
}
}
// NOLINTEND(bugprone-reserved-identifier)
