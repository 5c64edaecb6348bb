#include "tools/command/doctor/checks.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "aot/compile/tool.h"
#include "aot/compile/toolkit.h"
#include "base/launcher.h"
#include "cache/entry/signature.h"
#include "runtime/blocks.h"
#include "runtime/cublaslt.h"
#include "runtime/driver.h"
#include "runtime/nccl.h"
#include "tools/command/cli/output.h"
#include "tools/command/doctor/paths.h"
#include "tools/command/doctor/pytorch.h"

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
    if (value && value[0]) TRY_PREFIXED(parse_choice(value, choices, &index), "%s: ", name);
    return STATUS_OK;
}

static Status check_choices(const Settings *settings) {
    static const Setting switches[] = {SETTING_SHARE_MODULES, SETTING_PRUNE, SETTING_TAKE_TURNS,
                                       SETTING_NO_ENV_DEFAULTS};
    bool is_on;
    int mode;
    for (size_t i = 0; i < LENGTH(switches); i++)
        TRY(settings_switch(settings, switches[i], &is_on));
    TRY(settings_choice(settings, SETTING_GRAPHS, graph_mode_names, &mode));
    TRY(check_variable("MEGAAOT_DISABLE", (const char *[]){"0", "1", NULL}));
    return check_variable("MEGAAOT_ON_MISS", (const char *[]){"record", "error", "eager", NULL});
}

static Status check_settings(const Check *check, Finding *finding) {
    double seconds;
    uint64_t bytes;
    Trust trust;
    JobPlace place;
    TRY(settings_seconds(check->settings, SETTING_TIMEOUT, &seconds));
    TRY(settings_seconds(check->settings, SETTING_RANK_TIMEOUT, &seconds));
    TRY(settings_bytes(check->settings, SETTING_CACHE_SIZE, &bytes));
    TRY(check_choices(check->settings));
    TRY(trust_load(check->pool, check->settings, &trust));
    const char *signing_key = settings_get(check->settings, SETTING_SIGNING_KEY);
    if (signing_key && signer_load(check->pool, signing_key, &(Signer){0})) {
        failure_prefix("MEGAAOT_SIGNING_KEY: ");
        return STATUS_INVALID;
    }
    TRY(launcher_place(&place));
    finding_say(finding, "rank %d of %d, with %zu trusted key%s", place.rank, place.size,
                trust.count, plural(trust.count));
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
    finding_say(finding, ", with %d GPU%s", count, plural((size_t)count));
    for (int i = 0; i < count; i++) {
        CUdevice device;
        int major = 0, minor = 0;
        TRY(CUDA(driver, cuDeviceGet, &device, i));
        TRY(CUDA(driver, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 device));
        TRY(CUDA(driver, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                 device));
        const int sm = 10 * major + minor;
        if (sm != before) finding_say(finding, "%s sm_%d", i ? "," : ":", sm);
        before = sm;
        if (target_choices((uint32_t)sm, (Target[TARGET_CHOICES_MAX]){0}) == 0)
            finding_judge(
                finding, VERDICT_WARNING,
                "no bundle runs on one of these GPUs; use those from sm_80 to sm_121, and hide "
                "others with CUDA_VISIBLE_DEVICES");
    }
    return STATUS_OK;
}

static Status check_driver(const Check *check, Finding *finding) {
    (void)check;
    Driver driver;
    int version = 0;
    void *handle;
    TRY(find_library((const char *[]){DRIVER_LIBRARY, NULL}, &handle));
    if (!handle) {
        finding_say(finding,
                    "no libcuda.so.1, so bundles can be built here, but not loaded or recorded");
        return finding_judge(
            finding, VERDICT_ABSENT,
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
        finding_say(finding, "the driver sees no GPU");
        return finding_judge(finding, VERDICT_ABSENT,
                             "ask the scheduler for a GPU, and check CUDA_VISIBLE_DEVICES");
    }
    TRY(driver_status(&driver, result, "cuInit"));
    TRY(CUDA(&driver, cuDriverGetVersion, &version));
    finding_say(finding, "for CUDA %d.%d", version / 1000, version % 1000 / 10);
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

static Status check_compiler(const Check *check, Finding *finding) {
    Toolkit toolkit;
    const Status status = toolkit_open(check->pool, check->settings, &toolkit);
    // Only a toolkit that was asked for has to be there.
    if (status && !settings_get(check->settings, SETTING_TOOLKIT))
        finding->verdict = VERDICT_ABSENT;
    TRY(status);
    TRY(try_compiling(&toolkit.nvrtc));
    finding_say(finding, "NVRTC %d.%d in %s", toolkit.major, toolkit.minor,
                library_of((const void *)&toolkit.nvrtc.nvrtcVersion));
    const int version = driver_version();
    if (version && version < 1000 * toolkit.major) {
        finding_say(finding, ", whose bundles this machine's driver is too old to load");
        finding_judge(finding, VERDICT_WARNING,
                      "upgrade the driver, or set MEGAAOT_TOOLKIT to an older toolkit");
    }
    if (toolkit.files.has_headers) return STATUS_OK;
    finding_say(finding, ", without all of CUDA's headers");
    return finding_judge(finding, VERDICT_WARNING,
                         "for kernels that include them, install those of the runtime, the "
                         "compiler and CCCL beside NVRTC");
}

static Status absent_library(const Check *check, Finding *finding, const char *needed_for) {
    finding_say(finding, "not on the library path; only %s need it", needed_for);
    return finding_judge(finding, VERDICT_ABSENT, check->mend);
}

static Status check_cublaslt(const Check *check, Finding *finding) {
    CublasLt lt;
    void *handle;
    TRY(find_library((const char *[]){"libcublasLt.so.13", "libcublasLt.so.12", NULL}, &handle));
    if (!handle) return absent_library(check, finding, "a manifest's matmuls");
    const int version = driver_version();
    TRY(cublaslt_open(&lt, version ? (uint32_t)version : UINT32_MAX));
    finding_say(finding, "%s", library_of((const void *)&lt.cublasLtCreate));
    return STATUS_OK;
}

static Status check_nccl(const Check *check, Finding *finding) {
    Nccl nccl;
    void *handle;
    TRY(find_library((const char *[]){"libnccl.so.2", NULL}, &handle));
    if (!handle) return absent_library(check, finding, "jobs of several ranks");
    TRY(nccl_open(&nccl, false));
    finding_say(finding, "%s", library_of((const void *)&nccl.ncclAllReduce));
    return STATUS_OK;
}

static Status check_cupti(const Check *check, Finding *finding) {
    void *handle;
    // The library path comes first, since toolkit_open_cupti takes a broken library for absent.
    TRY(find_library((const char *[]){"libcupti.so.13", "libcupti.so.12", NULL}, &handle));
    if (toolkit_open_cupti(&handle)) return absent_library(check, finding, "recordings");
    const void *function = dlsym(handle, "cuptiSubscribe");
    if (!function) return FAILURE(STATUS_ENVIRONMENT, "%s", dlerror());
    finding_say(finding, "%s", library_of((const void *)&function));
    return STATUS_OK;
}

static Status check_graphviz(const Check *check, Finding *finding) {
    ToolRun run;
    if (tool_run(check->pool, (const char *[]){"dot", "-V", NULL}, bytes_of_string(""), &run) ||
        !run.succeeded) {
        finding_say(finding, "no working dot on PATH; only `megaaot inspect --svg` needs it");
        return finding_judge(finding, VERDICT_ABSENT, check->mend);
    }
    finding_say(finding, "%.*s", (int)strcspn(run.log, "\n"), run.log);
    return STATUS_OK;
}

#define ADD_TO_PATH " and add its directory to LD_LIBRARY_PATH; PyTorch brings its own"

Status checks_list(Pool *pool, const Settings *settings, Check **checks, size_t *count) {
    static const Check usual[] = {
        {"settings", check_settings,
         .mend = "correct it or unset it; `megaaot env` lists them all"},
        {"driver", check_driver,
         .mend = "see whether nvidia-smi works; if not, reinstall the driver or reboot"},
        {"compiler", check_compiler,
         .mend = "set MEGAAOT_TOOLKIT to a whole CUDA toolkit, 12 or 13"},
        {"cublaslt", check_cublaslt,
         .mend = "install cuBLAS and add its directory to LD_LIBRARY_PATH"},
        {"nccl", check_nccl, .mend = "install NCCL" ADD_TO_PATH},
        {"cupti", check_cupti, .mend = "install CUPTI" ADD_TO_PATH},
        {"pytorch", check_pytorch,
         .mend = "set MEGAAOT_PYTHON to a Python that has PyTorch and this release of megaaot"},
        {"graphviz", check_graphviz, .mend = "install the package graphviz"},
        {"local_cache", check_local,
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
               (Check){"shared_cache", check_shared,
                       .mend = "check the mount, or take it out of MEGAAOT_SHARED",
                       .path = roots[i], .is_first = i == 0});
    if (settings_get(settings, SETTING_EVENTS))
        APPEND(
            pool, *checks, *count,
            (Check){"events", check_events,
                    .mend = "set MEGAAOT_EVENTS to a file in a directory that you can write in"});
    if (settings_get(settings, SETTING_EVENT_FILES))
        APPEND(pool, *checks, *count,
               (Check){"event_files", check_event_files,
                       .mend = "set MEGAAOT_EVENT_FILES to a directory that you can write in"});
    for (size_t i = 0; i < *count; i++) {
        (*checks)[i].pool = pool;
        (*checks)[i].settings = settings;
    }
    return STATUS_OK;
}

void check_run(const Check *check, Finding *finding) {
    if (check->run(check, finding) == STATUS_OK) return;
    const char *message = failure_message(), *advice = NULL;
    for (const char *at = message; (at = strstr(at, "; ")); at++) advice = at;
    snprintf(finding->detail, sizeof finding->detail, "%.*s",
             advice ? (int)(advice - message) : FAILURE_MESSAGE_MAX - 1, message);
    snprintf(finding->mend, sizeof finding->mend, "%s", advice ? advice + 2 : check->mend);
    if (finding->verdict != VERDICT_ABSENT) finding->verdict = VERDICT_FAILED;
}
