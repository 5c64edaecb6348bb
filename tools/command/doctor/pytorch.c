#include "tools/command/doctor/pytorch.h"

#include <string.h>

#include "aot/compile/tool.h"

// Writes a verdict, a detail and the advice, with zero bytes between them. It keeps the current
// directory out of the path, and has the adapter start as it does in a job that may record.
static const char script[] =
    "import importlib.util, os, sys\n"
    "sys.path[:] = filter(None, sys.path)\n"
    "os.environ.update(MEGAAOT_DISABLE='0', MEGAAOT_ON_MISS='record')\n"
    "for name in 'torch', 'megaaot':\n"
    "    if not importlib.util.find_spec(name):\n"
    "        found = 'absent', f'{sys.executable} has no package {name}', ''\n"
    "        break\n"
    "else:\n"
    "    from megaaot.torch._doctor import examine\n"
    "    found = examine()\n"
    "os.write(3, os.fsencode('\\0'.join(found)))\n";

static const char *last_line(const char *text) {
    const char *start = text + strlen(text);
    while (start > text && start[-1] == '\n') start--;
    while (start > text && start[-1] != '\n') start--;
    return start;
}

// The part after this one, or "" if there is none.
static const char *next_part(Bytes output, const char *part) {
    const char *end = part + strlen(part);
    return end < (const char *)output.data + output.size ? end + 1 : end;
}

// Nothing here fails the doctor, since a job in C needs no PyTorch and one that loads needn't
// record.
Status check_pytorch(const Check *check, Finding *finding) {
    const char *python = settings_get(check->settings, SETTING_PYTHON);
    const char *words[] = {python, "-B", "-c", script, NULL};
    const char *path;
    ToolRun run;
    if (tool_find(check->pool, python, &path)) {
        finding_say(finding, "there is no %s; only megaaot.torch needs it", python);
        return finding_judge(finding, VERDICT_ABSENT, check->mend);
    }
    const Status status = tool_run(check->pool, words, (Bytes){0}, &run);
    if (status || !run.output.size) {
        const char *cause = status ? failure_message() : last_line(run.log);
        finding_say(finding, "%s can't import megaaot.torch: %.*s", python,
                    (int)strcspn(cause, "\n"), cause);
        return finding_judge(finding, VERDICT_WARNING, check->mend);
    }
    const char *verdict = (const char *)run.output.data, *detail = next_part(run.output, verdict),
               *mend = next_part(run.output, detail);
    finding_say(finding, "%s", detail);
    if (strcmp(verdict, "ok") == 0) return STATUS_OK;
    return finding_judge(finding, strcmp(verdict, "absent") == 0 ? VERDICT_ABSENT : VERDICT_WARNING,
                         mend[0] ? mend : check->mend);
}
