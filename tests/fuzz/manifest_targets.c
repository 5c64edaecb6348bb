// The manifest, from its text to a bundle, and its expressions.
#include <string.h>

#include "aot/assemble.h"
#include "aot/manifest/model/describe.h"
#include "aot/manifest/read/read.h"
#include "aot/manifest/read/scope.h"
#include "aot/manifest/unroll/unroll.h"
#include "tests/fuzz/target.h"

// Larger programs reach no other code, and take the time of a thousand small ones.
enum { COMBINATIONS_TRIED = 8, STEPS_LOWERED = 500 };

// The compiler's place is taken by the sample kernel of the same name, or else by any.
static const Kernel *stand_in(const Samples *samples, const Manifest *manifest, const char *name,
                              const Plan **plan) {
    const Kernel *best = NULL;
    int best_merit = -1;
    for (size_t b = 0; b < samples->bundle_count; b++) {
        const Bundle *bundle = &samples->bundles[b].bundle;
        for (size_t k = 0; bundle->identity.target.sm == 90 && k < bundle->plan.kernel_count; k++) {
            const Kernel *kernel = &bundle->plan.kernels[k];
            int merit = kernel->name[0] == name[0] && strcmp(kernel->name, name) == 0;
            if (merit) merit += strcmp(bundle->identity.name, manifest->name) == 0;
            if (merit <= best_merit) continue;
            best_merit = merit;
            best = kernel;
            *plan = &bundle->plan;
        }
    }
    MUST(best);
    return best;
}

static Status place_kernels(const Input *input, const Manifest *manifest, Batch *batch,
                            Assembly *assembly) {
    Pool *pool = input->pool;
    DigestMap modules = {.pool = pool};
    NEW(pool, batch->tasks, manifest->kernel_count);
    NEW(pool, assembly->placements, manifest->kernel_count);
    for (size_t i = 0; i < manifest->kernel_count; i++) {
        const KernelSpec *spec = &manifest->kernels[i];
        const char *entry, **options;
        size_t option_count;
        TRY(kernel_entry(pool, spec, assembly->identity->fields, &entry));
        TRY(kernel_options(pool, spec, assembly->identity->fields, &options, &option_count));
        const Plan *plan = NULL;
        const Kernel *kernel = stand_in(input->samples, manifest, spec->name, &plan);
        const Module *module = &plan->modules[kernel->module];
        UnitResult *result = &batch->tasks[i].result;
        NEW(pool, result->entries, 1);
        result->entries[0] = (CompiledEntry){.symbol = kernel->symbol};
        result->cubin = module->image;
        if (!digest_map_find(&modules, module->digest))
            TRY(digest_map_put(&modules, module->digest, assembly->module_count++));
        assembly->placements[i] =
            (Placement){i, 0, (uint32_t)*digest_map_find(&modules, module->digest)};
    }
    return STATUS_OK;
}

static Status assemble(const Input *input, const Recipe *recipe, const Identity *identity) {
    Pool *pool = input->pool;
    Assembly assembly = {.recipe = recipe, .identity = identity};
    Batch batch = {0};
    TRY(key_make(pool, identity, &assembly.key));
    TRY(assembly_unroll(pool, &assembly));
    size_t size = assembly.program.tensor_count, count;
    for (size_t g = 0; g < assembly.program.graph_count; g++)
        size += assembly.program.graphs[g].step_count;
    if (size > STEPS_LOWERED) return STATUS_OK;
    TRY(place_kernels(input, recipe->manifest, &batch, &assembly));
    Bytes *parts;
    Bundle bundle;
    TRY(assembly_lower(pool, &batch, &assembly));
    TRY(assembly_schedule(pool, &assembly));
    TRY(bundle_parts(pool, &assembly.plan, &parts, &count));
    // What the front end lets through, the loader takes.
    if (identity->target.sm == 90)
        MUST(bundle_open(pool, assembly.key.digest, parts, count, &bundle) == STATUS_OK);
    return STATUS_OK;
}

// A profile is the one file that the reader opens, and it must not be one of the machine's.
static bool leaves_directory(const Input *input) {
    const Item *root;
    if (!memmem(input->bytes.data, input->bytes.size, "sch", 3) ||
        document_read(input->pool, input->path, &root))
        return false;
    const Item *profiles = item_member(item_member(root, "schedule"), "profile");
    for (size_t i = 0; i < item_count(profiles); i++)
        if (strchr(item_at(profiles, i)->text, '/')) return true;
    return false;
}

static Status build(const Input *input) {
    Manifest manifest;
    Identity *identities;
    size_t count;
    Text text = {.pool = input->pool};
    if (leaves_directory(input)) return FAILURE(STATUS_INVALID, "it names a file elsewhere");
    TRY(manifest_read(input->pool, input->path, &manifest));
    manifest_describe(&text, &manifest);
    const Recipe recipe = {&manifest, &(Toolkit){.major = 13}, .text = text_string(&text)};
    TRY(manifest_combinations(input->pool, &manifest, &identities, &count));
    const size_t turn = digest_of(input->bytes).bytes[0] % COMBINATIONS_TRIED;
    return assemble(input, &recipe, &identities[turn * count / COMBINATIONS_TRIED]);
}

static Status run_manifest(const Input *input) { return refused_as(STATUS_INVALID, build(input)); }

static Status seed_manifest(const Samples *samples, Corpus *corpus) {
    return corpus_add_samples(corpus, samples, ".yaml");
}

const FuzzTarget fuzz_manifest = {"manifest", true, seed_manifest, run_manifest};

static const Field fields[] = {
    {FIELD_DIM, "batch", {VALUE_INT, .integer = 8}},
    {FIELD_DIM, "least", {VALUE_INT, .integer = INT64_MIN}},
    {FIELD_CONFIG, "rate", {VALUE_FLOAT, .real = 1e-4}},
    {FIELD_CONFIG, "fused", {VALUE_BOOL, .integer = 1}},
    {FIELD_CONFIG, "norm", {VALUE_STRING, .string = "rms"}},
};

static Status parse(Pool *pool, const char *text, const char *derived_text,
                    const Expression **expression) {
    Item *items;
    Derived *derived;
    NEW(pool, items, 2);
    NEW(pool, derived, 1);
    items[0] = (Item){.text = text, .quoted = true};
    items[1] = (Item){.text = derived_text, .quoted = true};
    *derived = (Derived){.name = "rows", .item = &items[1]};
    Manifest manifest = {.fields = (Field *)fields,
                         .field_count = LENGTH(fields),
                         .derived = &(DerivedValues){derived, .count = 1}};
    const Scope scope = scope_of(pool, &manifest);
    return scope_expression(&scope, &items[0], "it", expression);
}

// An expression, then ';' and the one that `rows` stands for.
static Status evaluate(const Input *input) {
    const char *text;
    TRY(input_text(input, &text));
    char *rest = (char *)text;
    strsep(&rest, ";");
    const Expression *expression, *again;
    Value value, other;
    Text written = {.pool = input->pool};
    TRY(parse(input->pool, text, rest ? rest : "1", &expression));
    expression_write(&written, expression);
    TRY(expression_evaluate(expression, fields, false, &value));
    if (expression_evaluate(expression, fields, true, &other) == STATUS_OK)
        MUST(value_equal(value, other));
    // The spelling that enters the revision means the same, where the grammar can read it: its
    // strings have escapes, and its `not` is a function.
    const char *canonical = text_string(&written);
    if (strchr(canonical, '\\') || strstr(canonical, "not(") ||
        parse(input->pool, canonical, "1", &again))
        return STATUS_OK;
    MUST(expression_evaluate(again, fields, false, &other) == STATUS_OK);
    MUST(value_equal(value, other));
    return STATUS_OK;
}

static Status run_expression(const Input *input) {
    return refused_as(STATUS_INVALID, evaluate(input));
}

static Status seed_expression(const Samples *samples, Corpus *corpus) {
    static const char *const seeds[] = {
        "ceil_div(batch * 1_000, 0x100) + rows % 7;batch * 128",
        "min(rate, 1e-3, .5) * -max(1.0 / batch, +2)",
        "not fused or norm == 'rms' and (rows >= 4096 or rate != 0);(batch - 1) / 2",
        "least / 2 - -9223372036854775807 < 1.5e308",
        "\"a b\" != norm and true",
    };
    (void)samples;
    return corpus_add_strings(corpus, seeds, LENGTH(seeds));
}

const FuzzTarget fuzz_expression = {"expression", true, seed_expression, run_expression};
