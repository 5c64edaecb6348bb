#include "tests/support/support.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

testing::AssertionResult fails_with(int actual, int expected, const std::string &text) {
    const std::string message = actual ? failure_message() : "";
    if (actual == expected && message.find(text) != std::string::npos)
        return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << actual << " and \"" << message << "\", not "
                                       << expected << " and \"" << text << '"';
}

PoolTest::PoolTest() : directory(testing::TempDir() + "megaaot.XXXXXX") {
    if (!mkdtemp(directory.data())) std::abort();
}

PoolTest::~PoolTest() {
    pool_free(&pool);
    std::error_code ignored;
    std::filesystem::remove_all(directory, ignored);
}

std::string PoolTest::path(const std::string &name) const { return directory + "/" + name; }

std::string PoolTest::write(const std::string &name, const std::string &contents) const {
    std::filesystem::create_directories(std::filesystem::path(path(name)).parent_path());
    std::ofstream(path(name), std::ios::binary) << contents;
    return path(name);
}

std::string read_file(const std::string &path) {
    std::ostringstream contents;
    contents << std::ifstream(path, std::ios::binary).rdbuf();
    return contents.str();
}

std::string string_of(Bytes bytes) { return {bytes.data, bytes.data + bytes.size}; }

Bytes bytes_of(const std::string &text) {
    return {reinterpret_cast<const uint8_t *>(text.data()), text.size()};
}

pid_t spawn(const std::function<int()> &work) {
    const pid_t child = fork();
    if (child < 0) throw std::runtime_error("cannot fork");
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int code = work();
    if (code) fprintf(stderr, "a child ends with %d: %s\n", code, failure_message());
    _exit(code);
}

int finish(pid_t child) {
    int status = 0;
    if (waitpid(child, &status, 0) != child) throw std::runtime_error("cannot wait");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int in_child(const std::function<int()> &work) {
    return finish(spawn([&work] {
        alarm(60);
        return work();
    }));
}
