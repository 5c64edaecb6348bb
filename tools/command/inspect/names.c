#include "tools/command/inspect/names.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "aot/prototype/mangled.h"
#include "bundle/collective.h"
#include "bundle/describe.h"
#include "bundle/matmul.h"
#include "tools/command/cli/printable.h"

enum { KERNEL_TITLE_MAX = 64, NODE_TITLE_MAX = 120 };

// Leaves out the return type, namespaces and parameters. Template arguments stay, since they are
// often all that tells two of a library's kernels apart.
static void shorten(char *name) {
    static const char anonymous[] = "(anonymous namespace)::";
    const char *from = name + (strncmp(name, "void ", 5) == 0 ? 5 : 0);
    char *to = name, *word = name;
    for (int depth = 0; *from;) {
        if (strncmp(from, anonymous, strlen(anonymous)) == 0) {
            from += strlen(anonymous);
        } else if (strncmp(from, "::", 2) == 0 && word < to) {
            from += 2;
            to = word;
        } else if (*from == '(' && depth == 0) {
            break;
        } else {
            const char character = *to++ = *from++;
            depth += (character == '<') - (character == '>');
            if (!isalnum((unsigned char)character) && character != '_') word = to;
        }
    }
    *to = '\0';
}

bool kernel_is_unnamed(const Kernel *kernel) {
    return strncmp(kernel->name, kernel->symbol, RECORDED_NAME_MAX) == 0;
}

const char *symbol_title(Pool *pool, const char *symbol) {
    char *readable =
        strncmp(symbol, "_Z", 2) == 0 ? __cxa_demangle(symbol, NULL, NULL, &(int){0}) : NULL;
    if (readable) shorten(readable);
    const char *title = printable_within(pool, readable ? readable : symbol, KERNEL_TITLE_MAX);
    free(readable);
    return title;
}

const char *kernel_title(Pool *pool, const Kernel *kernel) {
    return kernel_is_unnamed(kernel) ? symbol_title(pool, kernel->symbol)
                                     : printable_within(pool, kernel->name, KERNEL_TITLE_MAX);
}

const char *node_title(Pool *pool, const Plan *plan, const Node *node) {
    if (node->kind == NODE_KERNEL) return kernel_title(pool, &plan->kernels[node->launch.kernel]);
    return printable_within(pool, node_label(pool, plan, node), NODE_TITLE_MAX);
}

static const char *launch_detail(Pool *pool, const Launch *launch) {
    const uint32_t *cluster = launch_attribute(launch, LAUNCH_CLUSTER);
    Text text = {.pool = pool};
    text_format(&text, "grid %u,%u,%u  block %u,%u,%u", launch->grid[0], launch->grid[1],
                launch->grid[2], launch->block[0], launch->block[1], launch->block[2]);
    if (launch->shared) text_format(&text, "  shared %u", launch->shared);
    if (cluster) text_format(&text, "  cluster %u,%u,%u", cluster[0], cluster[1], cluster[2]);
    if (launch_attribute(launch, LAUNCH_COOPERATIVE)) text_add(&text, "  cooperative");
    const uint32_t *priority = launch_attribute(launch, LAUNCH_PRIORITY);
    if (priority) text_format(&text, "  priority %d", (int32_t)*priority);
    return text_string(&text);
}

const char *node_detail(Pool *pool, const Node *node) {
    Collective collective;
    Matmul matmul;
    if (node->kind == NODE_KERNEL) return launch_detail(pool, &node->launch);
    if (node_is_matmul(node) && matmul_from_node(pool, node, &matmul) == STATUS_OK)
        return matmul_show(pool, &matmul);
    if (!node_is_collective(node) || collective_from_node(pool, node, &collective)) return "";
    // The title has the first word.
    const char *space = strchr(collective_show(pool, &collective), ' ');
    return printable(pool, space ? space + 1 : "");
}
