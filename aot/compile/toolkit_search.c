#include "aot/compile/toolkit_search.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

typedef struct {
    const char **paths;
    size_t count;
} Paths;

// Adds the real path of a file or directory, if there is one.
static Status add_existing(Pool *pool, const char *path, Paths *list) {
    char real[PATH_MAX];
    NEED(path);
    if (!realpath(path, real)) return STATUS_OK;
    NEED(path = pool_string(pool, real));
    APPEND(pool, list->paths, list->count, path);
    return STATUS_OK;
}

static bool any_has(const Paths *folders, const char *name) {
    char path[PATH_MAX];
    for (size_t i = 0; i < folders->count; i++)
        if (snprintf(path, sizeof path, "%s/%s", folders->paths[i], name) < PATH_MAX &&
            file_is_regular(path))
            return true;
    return false;
}

Status toolkit_files(Pool *pool, const char *library_path, ToolkitFiles *files) {
    // pip gives each part of CUDA 12 a directory of its own.
    static const char *const headers[] = {"../include", "../include/cccl",
                                          "../../cuda_runtime/include", "../../cuda_nvcc/include",
                                          "../../cuda_cccl/include"};
    static const char *const assemblers[] = {"../bin/ptxas", "../../cuda_nvcc/bin/ptxas",
                                             "../../../bin/ptxas"};
    const char *folder = path_directory(pool, library_path);
    Paths include = {0};
    NEED(folder);
    for (size_t i = 0; i < LENGTH(headers); i++)
        TRY(add_existing(pool, path_join(pool, folder, headers[i]), &include));
    *files = (ToolkitFiles){
        .include = include.paths,
        .include_count = include.count,
        .has_headers = any_has(&include, "cuda_bf16.h") && any_has(&include, "crt/mma.h") &&
                       any_has(&include, "cuda/std/type_traits"),
    };
    for (size_t i = 0; i < LENGTH(assemblers) && !files->ptxas; i++) {
        const char *path = path_join(pool, folder, assemblers[i]);
        NEED(path);
        if (file_is_regular(path)) files->ptxas = path;
    }
    if (!files->ptxas) files->ptxas = "ptxas";
    return STATUS_OK;
}

typedef struct {
    Pool *pool;
    const char *library;
    Paths found; // the best first
} Search;

// `nvidia` is the directory of that name in site-packages.
static Status look_in_packages(Search *search, const char *nvidia) {
    Pool *pool = search->pool;
    const char *name = search->library;
    NEED(nvidia);
    TRY(add_existing(pool, pool_format(pool, "%s/cu13/lib/lib%s.so.13", nvidia, name),
                     &search->found));
    return add_existing(pool, pool_format(pool, "%s/cuda_%s/lib/lib%s.so.12", nvidia, name, name),
                        &search->found);
}

static Status look_in_pythons(Search *search, const char *root) {
    Pool *pool = search->pool;
    const char *lib = path_join(pool, root, "lib"), **names;
    size_t count;
    NEED(lib);
    if (directory_list(pool, lib, &names, &count)) return STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        if (strncmp(names[i], "python3", strlen("python3")) != 0) continue;
        TRY(look_in_packages(search,
                             pool_format(pool, "%s/%s/site-packages/nvidia", lib, names[i])));
        TRY(look_in_packages(search,
                             pool_format(pool, "%s/%s/dist-packages/nvidia", lib, names[i])));
    }
    return STATUS_OK;
}

static Status look_below(Search *search, const char *root) {
    static const char *const folders[] = {"targets/x86_64-linux/lib", "lib64", "lib",
                                          "extras/CUPTI/lib64"};
    Pool *pool = search->pool;
    if (!root || !root[0]) return STATUS_OK;
    for (int release = 13; release >= 12; release--)
        for (size_t i = 0; i < LENGTH(folders); i++)
            TRY(add_existing(
                pool,
                pool_format(pool, "%s/%s/lib%s.so.%d", root, folders[i], search->library, release),
                &search->found));
    TRY(look_in_packages(search, root));
    TRY(look_in_packages(search, path_join(pool, root, "nvidia")));
    return look_in_pythons(search, root);
}

// This code is in PREFIX/bin or PREFIX/lib, where PREFIX may be site-packages/megaaot.
static Status look_beside_megaaot(Search *search) {
    static const char anchor = 0;
    char real[PATH_MAX];
    Dl_info symbol;
    struct link_map *object;
    if (!dladdr1(&anchor, &symbol, (void **)&object, RTLD_DL_LINKMAP) ||
        !realpath(object->l_name[0] ? object->l_name : "/proc/self/exe", real))
        return STATUS_OK;
    const char *folder = path_directory(search->pool, real), *prefix;
    NEED(folder);
    NEED(prefix = path_join(search->pool, folder, ".."));
    TRY(look_in_packages(search, path_join(search->pool, prefix, "../nvidia")));
    return look_below(search, prefix);
}

// Picks the first library that has all its headers. PyTorch installs NVRTC without some, and that
// copy mustn't hide a whole toolkit.
static Status first_whole(const Search *search, const char **path) {
    for (size_t i = 0; !*path && i < search->found.count; i++) {
        ToolkitFiles files;
        TRY(toolkit_files(search->pool, search->found.paths[i], &files));
        if (files.has_headers) *path = search->found.paths[i];
    }
    return STATUS_OK;
}

Status toolkit_search(Pool *pool, const Settings *settings, const char *library,
                      const char **path) {
    Search search = {.pool = pool, .library = library}, own = search;
    const char *named = settings_get(settings, SETTING_TOOLKIT);
    *path = NULL;
    // Look beside megaaot first: the release that was installed with it must win over a CUDA_HOME
    // that the machine sets for every user.
    if (!named) TRY(look_beside_megaaot(&own));
    TRY(first_whole(&own, path));
    if (*path) return STATUS_OK;
    TRY(look_below(&search, named ? named : getenv("CUDA_HOME")));
    if (!named && !search.found.count) TRY(look_below(&search, getenv("CUDA_PATH")));
    if (!named && !search.found.count) {
        search = own;
        TRY(look_below(&search, getenv("VIRTUAL_ENV")));
        TRY(look_below(&search, getenv("CONDA_PREFIX")));
        TRY(look_below(&search, "/usr/local/cuda"));
    }
    TRY(first_whole(&search, path));
    if (!*path && search.found.count) *path = search.found.paths[0];
    return STATUS_OK;
}
