#include "tools/command/doctor/paths.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/launcher.h"
#include "cache/local/database.h"
#include "cache/local/location.h"
#include "tools/command/cli/output.h"

enum { LITTLE_SPACE = 64 << 20 };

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

static void check_space(const char *directory, Finding *finding) {
    struct statvfs info;
    if (statvfs(directory, &info) != 0 || info.f_blocks == 0) return;
    const uint64_t bytes = (uint64_t)info.f_bavail * info.f_frsize;
    finding_say(finding, ", %s free", show_size(bytes).text);
    if (bytes < LITTLE_SPACE)
        finding_judge(finding, VERDICT_WARNING,
                      "free some space there, as with `megaaot cache gc --max-age 30d`");
}

Status check_local(const Check *check, Finding *finding) {
    const char *moved, *image, *existing;
    const double timeout = check_timeout(check->settings);
    Database database = {.deadline = clock_now() + timeout / 2};
    TRY(location_choose(check->pool, check->settings, clock_now() + timeout / 2, false,
                        &database.directory, &moved, &image));
    NEED(database.path = path_join(check->pool, database.directory, "data.mdb"));
    TRY(find_existing(check->pool, database.directory, &existing));
    const bool is_there = existing == database.directory;
    if (!is_there && !path_allows(existing, W_OK | X_OK))
        return SYSTEM_FAILURE(errno, "cannot create %s", database.directory);
    database.deadline = clock_now() + timeout / 4;
    const Status status = database_verify(&database);
    if (status == STATUS_CORRUPT) failure_append("; run `megaaot cache verify --repair`");
    TRY(status);
    if (moved) {
        finding_say(finding, "%.*s", (int)(strrchr(moved, ';') - moved), moved);
        finding_judge(finding, VERDICT_WARNING, "set MEGAAOT_CACHE to a directory on local disk");
    } else {
        finding_say(finding, "%s", database.directory);
    }
    finding_say(finding, ": %s",
                is_there ? show_size(database_size(&database)).text : "not made yet");
    check_space(existing, finding);
    if (image) finding_say(finding, "; %s is read-only, and serves hits too", image);
    if (!is_there ||
        (path_allows(existing, W_OK) && (path_allows(database.path, W_OK) || errno == ENOENT)))
        return STATUS_OK;
    finding_say(finding, ", read-only");
    return finding_judge(
        finding, VERDICT_WARNING,
        "to store bundles, check its owner and mode, or set MEGAAOT_CACHE to a directory "
        "of your own");
}

Status check_shared(const Check *check, Finding *finding) {
    const char *existing, **names;
    size_t count;
    TRY(find_existing(check->pool, check->path, &existing));
    if (existing != check->path)
        return FAILURE(STATUS_ENVIRONMENT,
                       "%s is not there; check the path and the mount, or build into it first",
                       check->path);
    const char *programs = path_join(check->pool, check->path, "v1");
    NEED(programs);
    TRY(directory_list(check->pool, programs, &names, &count));
    finding_say(finding, "%s: %s", check->path, count ? "in use" : "empty");
    if (count == 0)
        finding_judge(finding, VERDICT_WARNING,
                      "if it should hold bundles, check the path and the mount");
    if (!path_allows(count ? programs : check->path, W_OK)) {
        // That is usual for a job, which only reads.
        finding_say(finding, ", read-only%s",
                    check->is_first ? ", so builds here can't publish" : "");
    } else if (check->is_first) {
        check_space(check->path, finding);
    }
    return STATUS_OK;
}

Status check_events(const Check *check, Finding *finding) {
    const char *path;
    TRY(rank_expand(check->pool, settings_get(check->settings, SETTING_EVENTS), launcher_rank(),
                    &path));
    const char *directory = path_directory(check->pool, path);
    NEED(directory);
    if (file_is_directory(path)) return FAILURE(STATUS_ENVIRONMENT, "%s is a directory", path);
    if (!path_allows(path, W_OK) && (errno != ENOENT || !path_allows(directory, W_OK | X_OK)))
        return SYSTEM_FAILURE(errno, "cannot write events to %s", path);
    finding_say(finding, "%s", settings_get(check->settings, SETTING_EVENTS));
    return STATUS_OK;
}

Status check_event_files(const Check *check, Finding *finding) {
    const char *given = settings_get(check->settings, SETTING_EVENT_FILES), *path, *existing;
    TRY(rank_expand(check->pool, given, launcher_rank(), &path));
    TRY(find_existing(check->pool, path, &existing));
    if (!path_allows(existing, W_OK | X_OK))
        return SYSTEM_FAILURE(errno, "cannot write in %s", existing);
    finding_say(finding, "%s", given);
    return STATUS_OK;
}
