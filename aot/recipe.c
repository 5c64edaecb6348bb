#include "aot/recipe.h"

#include "aot/compile/sources.h"
#include "aot/manifest/model/describe.h"

// Raise this when a manifest's bundle can change though nothing else in its revision does.
// The golden bundle's test fails until it is.
enum { RECIPE_VERSION = 5 };

Status recipe_make(Pool *pool, const Manifest *manifest, const Toolkit *toolkit, double time_limit,
                   Recipe *recipe) {
    *recipe = (Recipe){.manifest = manifest, .toolkit = toolkit};
    SourceReader reader = {.pool = pool, .toolkit = toolkit, .time_limit = time_limit};
    Text text = {.pool = pool};
    text_format(&text, "recipe %d\ncompiler %s\n", RECIPE_VERSION, toolkit->identity);
    NEW(pool, recipe->sources, manifest->kernel_count);
    for (size_t i = 0; i < manifest->kernel_count; i++) {
        const KernelSpec *kernel = &manifest->kernels[i];
        // A built-in source includes only the toolkit's headers.
        const SourceRequest request = {kernel->source, kernel->include,
                                       kernel->text ? 0 : kernel->include_count, kernel->text};
        const Status status = sources_read(&reader, request, &recipe->sources[i]);
        TRY(kernel->text ? status : at_place(kernel->source_place, status));
        text_format(&text, "sources %s %s\n", kernel->name,
                    digest_hex(recipe->sources[i]->digest).text);
    }
    manifest_describe(&text, manifest);
    TRY(text_to_string(&text, &recipe->text));
    recipe->revision = digest_of(bytes_of_string(recipe->text));
    return STATUS_OK;
}
