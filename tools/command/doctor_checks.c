#include "tools/command/doctor_checks.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "aot/compile/tool.h"
#include "aot/compile/toolkit.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/launcher.h"
#include "cache/database.h"
#include "cache/location.h"
#include "cache/signature.h"
#include "runtime/blocks.h"
#include "runtime/cublaslt.h"
#include "runtime/driver.h"
#include "runtime/nccl.h"
#include "tools/command/output.h"

enum { LITTLE_SPACE = 64 << 20 };

PRINTF_LIKE(2) static void say(Finding *finding, const char *format, ...) {
    const size_t used = strlen(finding->detail);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->detail + used, sizeof finding->detail - used, format, arguments);
    va_end(arguments);
}

// Only the worst verdict's advice is kept. Returns STATUS_OK.
static Status judge(Finding *finding, Verdict verdict, const char *mend) {
    if (verdict > finding->verdict) {
        finding->verdict = verdict;
        snprintf(finding->mend, sizeof finding->mend, "%s", mend);
    }
    return STATUS_OK;
}

static const char *library_of(const void *function_pointer) {
    const void *address;
    Dl_info info;
    memcpy((void *)&address, function_pointer, sizeof address);
    return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "?";
}

// A library that is there but can't be opened is a failure. `names` ends with NULL.
static Status find_library(const char *const *names, void **handle) {
    SavedFailure broken = {0};
    for (; *names; names++) {
        if (library_open(*names, handle) == STATUS_OK) return STATUS_OK;
        const bool is_absent = strncmp(failure_message(), *names, strlen(*names)) == 0 &&
                               strstr(failure_message(), "No such file");
        if (!is_absent && !broken.status) failure_save(&broken, STATUS_ENVIRONMENT);
    }
    return broken.status ? failure_restore(&broken) : STATUS_OK;
}

// For a variable that only the Python package reads.
static Status check_variable(const char *name, const char *const *choices) {
    const char *value = getenv(name);
    int index;
    const Status status = value && value[0] ? parse_choice(value, choices, &index) : STATUS_OK;
    if (status) failure_prefix("%s: ", name);
    return status;
}

static Status check_choices(const Settings *settings) {
    static const Setting switches[] = {SETTING_SHARE_MODULES, SETTING_PRUNE,
                                       SETTING_NO_ENV_DEFAULTS};
    bool is_on;
    int mode;
    for (size_t i = 0; i < LENGTH(switches); i++)
        TRY(settings_switch(settings, switches[i], &is_on));
    TRY(settings_choice(settings, SETTING_GRAPHS, graph_mode_names, &mode));
    TRY(check_variable("MEGAAOT_DISABLE", (const char *[]){"0", "1", NULL}));
    return check_variable("MEGAAOT_ON_MISS", (const char *[]){"record", "error", "eager", NULL});
}

static Status check_settings(const Check *check, Pool *pool, Finding *finding) {
    double seconds;
    uint64_t bytes;
    Trust trust;
    JobPlace place;
    TRY(settings_seconds(check->settings, SETTING_TIMEOUT, &seconds));
    TRY(settings_seconds(check->settings, SETTING_RANK_TIMEOUT, &seconds));
    TRY(settings_bytes(check->settings, SETTING_CACHE_SIZE, &bytes));
    TRY(check_choices(check->settings));
    TRY(trust_load(pool, check->settings, &trust));
    TRY(launcher_place(&place));
    say(finding, "rank %d of %d, with %zu trusted key%s", place.rank, place.size, trust.count,
        plural(trust.count));
    return STATUS_OK;
}

// 0 if there is no driver. Asking doesn't start it.
static int driver_version(void) {
    Driver driver;
    int version = 0;
    return driver_open(&driver) || driver.cuDriverGetVersion(&version) ? 0 : version;
}

static Status describe_gpus(const Driver *driver, Finding *finding) {
    int count = 0, before = 0;
    TRY(CUDA(driver, cuDeviceGetCount, &count));
    say(finding, ", with %d GPU%s", count, plural((size_t)count));
    for (int i = 0; i < count; i++) {
        CUdevice device;
        int major = 0, minor = 0;
        TRY(CUDA(driver, cuDeviceGet, &device, i));
        TRY(CUDA(driver, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 device));
        TRY(CUDA(driver, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                 device));
        const int sm = 10 * major + minor;
        if (sm != before) say(finding, "%s sm_%d", i ? "," : ":", sm);
        before = sm;
        if (target_choices((uint32_t)sm, (Target[TARGET_CHOICES_MAX]){0}) == 0)
            judge(finding, VERDICT_WARNING,
                  "no bundle runs on one of these GPUs; use those from sm_80 to sm_121, and hide "
                  "others with CUDA_VISIBLE_DEVICES");
    }
    return STATUS_OK;
}

static Status check_driver(const Check *check, Pool *pool, Finding *finding) {
    (void)check;
    (void)pool;
    Driver driver;
    int version = 0;
    void *handle;
    TRY(find_library((const char *[]){"libcuda.so.1", NULL}, &handle));
    if (!handle) {
        say(finding, "no libcuda.so.1, so bundles can be built here, but not loaded or recorded");
        return judge(finding, VERDICT_ABSENT,
                     "install NVIDIA's driver, release 550 or later, and give a container access "
                     "to the GPU");
    }
    TRY(driver_open(&driver));
    const CUresult result = driver.cuInit(0);
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s is the toolkit's stub, and not a driver; take its directory out of "
                       "LD_LIBRARY_PATH",
                       library_of((const void *)&driver.cuInit));
    if (result == CUDA_ERROR_NO_DEVICE) {
        say(finding, "the driver sees no GPU");
        return judge(finding, VERDICT_ABSENT,
                     "ask the scheduler for a GPU, and check CUDA_VISIBLE_DEVICES");
    }
    TRY(driver_status(&driver, result, "cuInit"));
    TRY(CUDA(&driver, cuDriverGetVersion, &version));
    say(finding, "for CUDA %d.%d", version / 1000, version % 1000 / 10);
    return describe_gpus(&driver, finding);
}

static Status try_compiling(const Nvrtc *nvrtc) {
    nvrtcProgram program;
    nvrtcResult result =
        nvrtc->nvrtcCreateProgram(&program, "__global__ void k() {}", "k.cu", 0, NULL, NULL);
    if (result == NVRTC_SUCCESS) {
        // Older releases lack the second. Without it newer ones start the driver, to use its cache.
        const char *options[] = {"-arch=sm_80", "--no-cache"};
        result = nvrtc->nvrtcCompileProgram(program, 2, options);
        if (result == NVRTC_ERROR_INVALID_OPTION)
            result = nvrtc->nvrtcCompileProgram(program, 1, options);
        nvrtc->nvrtcDestroyProgram(&program);
    }
    if (result == NVRTC_SUCCESS) return STATUS_OK;
    return FAILURE(STATUS_ENVIRONMENT, "%s can't compile an empty kernel (%s)",
                   library_of((const void *)&nvrtc->nvrtcVersion),
                   nvrtc->nvrtcGetErrorString(result));
}

static Status check_compiler(const Check *check, Pool *pool, Finding *finding) {
    Toolkit toolkit;
    const Status status = toolkit_open(pool, check->settings, &toolkit);
    // Only a toolkit that was asked for has to be there.
    if (status && !settings_get(check->settings, SETTING_TOOLKIT))
        finding->verdict = VERDICT_ABSENT;
    TRY(status);
    TRY(try_compiling(&toolkit.nvrtc));
    say(finding, "NVRTC %d.%d in %s", toolkit.major, toolkit.minor,
        library_of((const void *)&toolkit.nvrtc.nvrtcVersion));
    const int version = driver_version();
    if (version && version < 1000 * toolkit.major) {
        say(finding, ", whose bundles this machine's driver is too old to load");
        judge(finding, VERDICT_WARNING,
              "upgrade the driver, or set MEGAAOT_TOOLKIT to an older toolkit");
    }
    for (size_t i = 0; i < toolkit.include_count; i++) {
        const char *header = path_join(pool, toolkit.include[i], "cuda_fp16.h");
        NEED(header);
        if (file_is_regular(header)) return STATUS_OK;
    }
    say(finding, ", without CUDA's headers");
    return judge(finding, VERDICT_WARNING,
                 "for kernels that include them, install the CUDA runtime's headers beside NVRTC");
}

static Status absent_library(const Check *check, Finding *finding, const char *needed_for) {
    say(finding, "not on the library path; only %s need it", needed_for);
    return judge(finding, VERDICT_ABSENT, check->mend);
}

static Status check_cublaslt(const Check *check, Pool *pool, Finding *finding) {
    (void)pool;
    CublasLt lt;
    void *handle;
    TRY(find_library((const char *[]){"libcublasLt.so.13", "libcublasLt.so.12", NULL}, &handle));
    if (!handle) return absent_library(check, finding, "a manifest's matmuls");
    const int version = driver_version();
    TRY(cublaslt_open(&lt, version ? (uint32_t)version : UINT32_MAX));
    say(finding, "%s", library_of((const void *)&lt.cublasLtCreate));
    return STATUS_OK;
}

static Status check_nccl(const Check *check, Pool *pool, Finding *finding) {
    (void)pool;
    Nccl nccl;
    void *handle;
    TRY(find_library((const char *[]){"libnccl.so.2", NULL}, &handle));
    if (!handle) return absent_library(check, finding, "jobs of several ranks");
    TRY(nccl_open(&nccl, false));
    say(finding, "%s", library_of((const void *)&nccl.ncclAllReduce));
    return STATUS_OK;
}

static Status check_cupti(const Check *check, Pool *pool, Finding *finding) {
    (void)pool;
    void *handle;
    TRY(find_library((const char *[]){"libcupti.so.13", "libcupti.so.12", NULL}, &handle));
    if (!handle) return absent_library(check, finding, "recordings");
    const void *function = dlsym(handle, "cuptiSubscribe");
    if (!function) return FAILURE(STATUS_ENVIRONMENT, "%s", dlerror());
    say(finding, "%s", library_of((const void *)&function));
    return STATUS_OK;
}

static Status check_graphviz(const Check *check, Pool *pool, Finding *finding) {
    ToolRun run;
    if (tool_run(pool, (const char *[]){"dot", "-V", NULL}, bytes_of_string(""), &run) ||
        !run.succeeded) {
        say(finding, "no working dot on PATH; only `megaaot inspect --svg` needs it");
        return judge(finding, VERDICT_ABSENT, check->mend);
    }
    say(finding, "%.*s", (int)strcspn(run.log, "\n"), run.log);
    return STATUS_OK;
}

// Finds the directory itself, or else the one above in which it would be made.
static Status find_existing(Pool *pool, const char *path, const char **existing) {
    struct stat info;
    for (*existing = path; stat(*existing, &info) != 0;) {
        if (errno != ENOENT || strcmp(*existing, ".") == 0)
            return SYSTEM_FAILURE(errno, "cannot open %s", *existing);
        NEED(*existing = path_directory(pool, *existing));
    }
    if (!S_ISDIR(info.st_mode))
        return FAILURE(STATUS_ENVIRONMENT, "%s is not a directory; choose another path", *existing);
    return STATUS_OK;
}

static bool may(const char *path, int mode) {
    return faccessat(AT_FDCWD, path, mode, AT_EACCESS) == 0;
}

static void check_space(const char *directory, Finding *finding) {
    struct statvfs info;
    if (statvfs(directory, &info) != 0 || info.f_blocks == 0) return;
    const uint64_t bytes = (uint64_t)info.f_bavail * info.f_frsize;
    say(finding, ", %s free", show_size(bytes).text);
    if (bytes < LITTLE_SPACE)
        judge(finding, VERDICT_WARNING,
              "free some space there, as with `megaaot cache gc --max-age 30d`");
}

static Status check_local(const Check *check, Pool *pool, Finding *finding) {
    const char *moved, *existing;
    double timeout = 30;
    settings_seconds(check->settings, SETTING_TIMEOUT, &timeout);
    Database database = {.deadline = clock_now() + timeout / 2};
    TRY(location_choose(pool, check->settings, clock_now() + timeout / 2, &database.directory,
                        &moved));
    NEED(database.path = path_join(pool, database.directory, "data.mdb"));
    TRY(find_existing(pool, database.directory, &existing));
    const bool is_there = existing == database.directory;
    if (!is_there && !may(existing, W_OK | X_OK))
        return SYSTEM_FAILURE(errno, "cannot create %s", database.directory);
    database.deadline = clock_now() + timeout / 4;
    const Status status = database_verify(&database);
    if (status == STATUS_CORRUPT) failure_append("; run `megaaot cache verify --repair`");
    TRY(status);
    if (moved) {
        say(finding, "%.*s", (int)(strrchr(moved, ';') - moved), moved);
        judge(finding, VERDICT_WARNING, "set MEGAAOT_CACHE to a directory on local disk");
    } else {
        say(finding, "%s", database.directory);
    }
    say(finding, ": %s", is_there ? show_size(database_size(&database)).text : "not made yet");
    check_space(existing, finding);
    if (!is_there || (may(existing, W_OK) && (may(database.path, W_OK) || errno == ENOENT)))
        return STATUS_OK;
    say(finding, ", read-only");
    return judge(finding, VERDICT_WARNING,
                 "to store bundles, check its owner and mode, or set MEGAAOT_CACHE to a directory "
                 "of your own");
}

static Status check_shared(const Check *check, Pool *pool, Finding *finding) {
    const char *existing, **names;
    size_t count;
    TRY(find_existing(pool, check->path, &existing));
    if (existing != check->path)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s is not there; check the path and the mount, or build into it first",
                       check->path);
    const char *programs = path_join(pool, check->path, "v1");
    NEED(programs);
    TRY(directory_list(pool, programs, &names, &count));
    say(finding, "%s: %s", check->path, count ? "in use" : "empty");
    if (count == 0)
        judge(finding, VERDICT_WARNING, "if it should hold bundles, check the path and the mount");
    if (!may(count ? programs : check->path, W_OK)) {
        // That is usual for a job, which only reads.
        say(finding, ", read-only%s", check->is_first ? ", so builds here can't publish" : "");
    } else if (check->is_first) {
        check_space(check->path, finding);
    }
    return STATUS_OK;
}

static Status check_events(const Check *check, Pool *pool, Finding *finding) {
    const char *path;
    TRY(rank_expand(pool, settings_get(check->settings, SETTING_EVENTS), launcher_rank(), &path));
    const char *directory = path_directory(pool, path);
    NEED(directory);
    if (file_is_directory(path)) return FAILURE(STATUS_ENVIRONMENT, "%s is a directory", path);
    if (!may(path, W_OK) && (errno != ENOENT || !may(directory, W_OK | X_OK)))
        return SYSTEM_FAILURE(errno, "cannot write events to %s", path);
    say(finding, "%s", settings_get(check->settings, SETTING_EVENTS));
    return STATUS_OK;
}

static Status check_event_files(const Check *check, Pool *pool, Finding *finding) {
    const char *given = settings_get(check->settings, SETTING_EVENT_FILES), *path, *existing;
    TRY(rank_expand(pool, given, launcher_rank(), &path));
    TRY(find_existing(pool, path, &existing));
    if (!may(existing, W_OK | X_OK)) return SYSTEM_FAILURE(errno, "cannot write in %s", existing);
    say(finding, "%s", given);
    return STATUS_OK;
}

#define ADD_TO_PATH " and add its directory to LD_LIBRARY_PATH; PyTorch brings its own"

Status checks_list(Pool *pool, const Settings *settings, Check **checks, size_t *count) {
    static const Check usual[] = {
        {.name = "settings",
         .run = check_settings,
         .mend = "correct it or unset it; `megaaot env` lists them all"},
        {.name = "driver",
         .run = check_driver,
         .mend = "see whether nvidia-smi works; if not, reinstall the driver or reboot"},
        {.name = "compiler",
         .run = check_compiler,
         .mend = "set MEGAAOT_TOOLKIT to a whole CUDA toolkit, 12 or 13"},
        {.name = "cublaslt",
         .run = check_cublaslt,
         .mend = "install cuBLAS and add its directory to LD_LIBRARY_PATH"},
        {.name = "nccl", .run = check_nccl, .mend = "install NCCL" ADD_TO_PATH},
        {.name = "cupti", .run = check_cupti, .mend = "install CUPTI" ADD_TO_PATH},
        {.name = "graphviz", .run = check_graphviz, .mend = "install the package graphviz"},
        {.name = "local_cache",
         .run = check_local,
         .mend = "set MEGAAOT_CACHE to a directory of your own on local disk"},
    };
    const char **roots;
    size_t root_count;
    TRY(settings_list(pool, settings, SETTING_SHARED, &roots, &root_count));
    *checks = NULL;
    *count = 0;
    for (size_t i = 0; i < LENGTH(usual); i++) APPEND(pool, *checks, *count, usual[i]);
    for (size_t i = 0; i < root_count; i++)
        APPEND(pool, *checks, *count,
               (Check){.name = "shared_cache",
                       .run = check_shared,
                       .mend = "check the mount, or take it out of MEGAAOT_SHARED",
                       .path = roots[i],
                       .is_first = i == 0});
    if (settings_get(settings, SETTING_EVENTS))
        APPEND(
            pool, *checks, *count,
            (Check){.name = "events",
                    .run = check_events,
                    .mend = "set MEGAAOT_EVENTS to a file in a directory that you can write in"});
    if (settings_get(settings, SETTING_EVENT_FILES))
        APPEND(pool, *checks, *count,
               (Check){.name = "event_files",
                       .run = check_event_files,
                       .mend = "set MEGAAOT_EVENT_FILES to a directory that you can write in"});
    for (size_t i = 0; i < *count; i++) (*checks)[i].settings = settings;
    return STATUS_OK;
}

void check_run(const Check *check, Finding *finding) {
    Pool pool = {0};
    if (check->run(check, &pool, finding) != STATUS_OK) {
        const char *message = failure_message(), *advice = NULL;
        for (const char *at = message; (at = strstr(at, "; ")); at++) advice = at;
        snprintf(finding->detail, sizeof finding->detail, "%.*s",
                 advice ? (int)(advice - message) : FAILURE_MESSAGE_MAX - 1, message);
        snprintf(finding->mend, sizeof finding->mend, "%s", advice ? advice + 2 : check->mend);
        if (finding->verdict != VERDICT_ABSENT) finding->verdict = VERDICT_FAILED;
    }
    pool_free(&pool);
}
