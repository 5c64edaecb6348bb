// Prints the library's version, and exits with its answer to a lock file.
#include <megaaot.h>
#include <stdio.h>

int main(int argc, char **argv) {
    megaaot_request *request;
    if (argc != 2) return 100;
    const megaaot_status status = megaaot_request_from_lock(argv[1], &request);
    printf("%s\n", status ? megaaot_last_error() : megaaot_version());
    megaaot_request_free(request);
    return (int)status;
}
