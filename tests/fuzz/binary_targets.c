// Plans, machine code, a compiler's results and tensors.
#include <string.h>
#include <zstd.h>

#include "aot/compile/fatbin.h"
#include "aot/compile/unit.h"
#include "bundle/describe.h"
#include "bundle/format.h"
#include "tests/fuzz/target.h"
#include "tools/command/run/npy.h"

static Bytes sample_module(const Samples *samples, Digest digest) {
    for (size_t b = 0; b < samples->bundle_count; b++) {
        const Plan *plan = &samples->bundles[b].bundle.plan;
        for (size_t m = 0; m < plan->module_count; m++)
            if (digest_equal(plan->modules[m].digest, digest)) return plan->modules[m].image;
    }
    return bytes_of_string("");
}

// The input is a plan. It is opened under the key that it claims, with the modules that it names.
static Status open_bundle(const Input *input) {
    Pool *pool = input->pool;
    Plan plan;
    Bytes *parts;
    Bundle bundle, again;
    TRY(plan_decode(pool, input->bytes, &plan));
    const Digest key = digest_of(bytes_of_string(plan.key_text));
    NEW(pool, parts, 1 + plan.module_count);
    parts[0] = input->bytes;
    for (size_t i = 0; i < plan.module_count; i++)
        parts[1 + i] = sample_module(input->samples, plan.modules[i].digest);
    TRY(bundle_open(pool, key, parts, 1 + plan.module_count, &bundle));
    Json json = {.text = {.pool = pool}};
    json_begin_object(&json, NULL);
    plan_write_json(&json, &bundle.plan, bundle.details);
    json_end_object(&json);
    MUST(plan_encode(pool, &bundle.plan, &parts[0]) == STATUS_OK);
    MUST(bundle_open(pool, key, parts, 1 + plan.module_count, &again) == STATUS_OK);
    return STATUS_OK;
}

static Status run_bundle(const Input *input) {
    const Status status = open_bundle(input);
    // A corrupt plan's message may quote a name that holds this word, so the status decides first.
    const bool is_newer = status == STATUS_ENVIRONMENT && strstr(failure_message(), "upgrade");
    return refused_as(is_newer ? STATUS_ENVIRONMENT : STATUS_CORRUPT, status);
}

static Status seed_bundle(const Samples *samples, Corpus *corpus) {
    for (size_t i = 0; i < samples->bundle_count; i++)
        TRY(corpus_add(corpus, samples->bundles[i].parts[0]));
    return STATUS_OK;
}

const FuzzTarget fuzz_bundle = {"bundle", false, seed_bundle, run_bundle};

static Status read_kernel(Pool *pool, const Cubin *cubin, const char *symbol) {
    const uint32_t sizes[] = {32, 2, 1};
    CubinKernel kernel;
    TRY(refused_as(STATUS_CORRUPT, cubin_kernel(pool, cubin, symbol, &kernel)));
    touch(kernel.code);
    for (size_t i = 0; i < kernel.parameter_count; i++)
        MUST((uint64_t)kernel.parameters[i].offset + kernel.parameters[i].size <=
             kernel.argument_bytes);
    refused_as(STATUS_INVALID, kernel_check_grid(&kernel, sizes));
    refused_as(STATUS_INVALID, kernel_check_block(&kernel, sizes));
    refused_as(STATUS_INVALID, kernel_check_shared(&kernel, (Target){90, TARGET_PLAIN}, 1024));
    return STATUS_OK;
}

static Status run_cubin(const Input *input) {
    static const char code[] = ".text.";
    const uint8_t *end = input->bytes.data + input->bytes.size;
    Cubin cubin;
    CubinVariable variable;
    CubinKernel absent;
    TRY(refused_as(STATUS_CORRUPT, cubin_open(input->bytes, &cubin)));
    for (size_t next = 0; cubin_next_variable(&cubin, &next, &variable);) {
        touch(bytes_of_string(variable.symbol));
        if (variable.initial) touch((Bytes){variable.initial, variable.size});
        cubin_variable_is_linked(&cubin, &variable);
    }
    MUST(cubin_kernel_count(&cubin) < input->bytes.size);
    MUST(cubin_kernel(input->pool, &cubin, "no such kernel", &absent) == STATUS_INVALID);
    // Each kernel's name is in that of its code's section.
    for (const uint8_t *at = input->bytes.data;
         (at = memmem(at, (size_t)(end - at), code, strlen(code)));) {
        at += strlen(code);
        const char *symbol =
            pool_copy(input->pool, at, strnlen((const char *)at, (size_t)(end - at)));
        NEED(symbol);
        if (cubin_has_kernel(&cubin, symbol)) TRY(read_kernel(input->pool, &cubin, symbol));
    }
    return STATUS_OK;
}

// Machine code is most of a cubin, and isn't parsed. As zeros it draws no mutations.
static Status add_cubin(const Bundle *bundle, uint32_t module, Corpus *corpus) {
    const Bytes image = bundle->plan.modules[module].image;
    TRY(corpus_add(corpus, image));
    uint8_t *copy = (uint8_t *)corpus->items[corpus->count - 1].data;
    for (size_t k = 0; k < bundle->plan.kernel_count; k++) {
        const Bytes code = bundle->details[k].code;
        if (bundle->plan.kernels[k].module == module)
            memset(copy + (code.data - image.data), 0, code.size);
    }
    return STATUS_OK;
}

static Status seed_cubin(const Samples *samples, Corpus *corpus) {
    DigestMap added = {.pool = corpus->pool};
    for (size_t b = 0; b < samples->bundle_count; b++) {
        const Bundle *bundle = &samples->bundles[b].bundle;
        for (uint32_t m = 0; m < bundle->plan.module_count; m++) {
            if (digest_map_find(&added, bundle->plan.modules[m].digest)) continue;
            TRY(digest_map_put(&added, bundle->plan.modules[m].digest, 0));
            TRY(add_cubin(bundle, m, corpus));
        }
    }
    return STATUS_OK;
}

const FuzzTarget fuzz_cubin = {"cubin", false, seed_cubin, run_cubin};

static Status run_fatbin(const Input *input) {
    Bytes cubin;
    TRY(refused_as(STATUS_INVALID, fatbin_extract(input->pool, input->bytes,
                                                  (Target){90, TARGET_SPECIFIC}, &cubin)));
    touch(cubin);
    return STATUS_OK;
}

// An archive of the body for sm_80 and for sm_90.
static Status add_fatbin(Corpus *corpus, uint32_t flags, Bytes body, uint32_t unpacked_size) {
    Text text = {.pool = corpus->pool};
    const uint32_t size = (uint32_t)body.size,
                   header[] = {0xba55ed50, 1 | 16 << 16, 2 * (64 + size), 0};
    text_write(&text, header, sizeof header);
    for (uint32_t sm = 80; sm <= 90; sm += 10) {
        const uint32_t member[16] = {2,    64,       size,         0,
                                     size, [7] = sm, [10] = flags, [14] = unpacked_size};
        text_write(&text, member, sizeof member);
        text_write(&text, body.data, body.size);
    }
    TRY(text_to_bytes(&text, &body));
    return corpus_add(corpus, body);
}

static Status seed_fatbin(const Samples *samples, Corpus *corpus) {
    const Bytes plain = bytes_of_string("cubincubincubincubincubincubin end");
    // Five literals, a match of 17, and 12 more literals: a block may not end in or near a match.
    static const char lz4[] = "\x5d"
                              "cubin\x05\x00\xc0"
                              "bincubin end";
    uint8_t zstd[128];
    (void)samples;
    TRY(add_fatbin(corpus, 0, plain, 0));
    TRY(add_fatbin(corpus, 0x2000, (Bytes){(const uint8_t *)lz4, sizeof lz4 - 1},
                   (uint32_t)plain.size));
    const size_t size = ZSTD_compress(zstd, sizeof zstd, plain.data, plain.size, 1);
    return add_fatbin(corpus, 0x8000, (Bytes){zstd, size}, (uint32_t)plain.size);
}

const FuzzTarget fuzz_fatbin = {"fatbin", false, seed_fatbin, run_fatbin};

static Status run_compiled(const Input *input) {
    UnitResult result;
    Bytes again;
    TRY(refused_as(STATUS_CORRUPT, unit_result_decode(input->pool, input->bytes, &result)));
    MUST(unit_result_encode(input->pool, &result, &again) == STATUS_OK);
    MUST(bytes_equal(again, input->bytes));
    return STATUS_OK;
}

static Status seed_compiled(const Samples *samples, Corpus *corpus) {
    Declaration member = {.kind = DECLARED_FLOAT, .name = "rate", .size = 4};
    Declaration parameters[] = {{DECLARED_POINTER, "f32", USAGE_WRITES, .flags = DECLARED_16},
                                {DECLARED_STRUCT, .members = &member, .member_count = 1}};
    CompiledEntry entries[] = {{"sgd", {parameters, 2}, 0}, {"rows", {NULL, 0}, 4096}};
    const UnitResult result = {UNIT_COMPILED, "a warning", entries, LENGTH(entries),
                               bytes_of_string("cubin")};
    Bytes bytes;
    (void)samples;
    TRY(unit_result_encode(corpus->pool, &result, &bytes));
    return corpus_add(corpus, bytes);
}

const FuzzTarget fuzz_compiled = {"compiled", false, seed_compiled, run_compiled};

// The input's first byte chooses the tensor that the rest is read into.
static megaaot_tensor tensor_for(uint8_t choice) {
    static const int64_t shape[] = {2, 1, 3}, strides[][3] = {{0}, {1}, {1, 1}, {1, 2, 2}};
    const size_t rank = choice % 4, type = choice / 4 % TYPE_COUNT;
    const size_t count = rank == 3 ? 6 : rank ? 2 : 1;
    return (megaaot_tensor){"x",
                            "input",
                            type_names[type],
                            rank,
                            shape,
                            strides[rank],
                            .bytes = count * type_size((uint32_t)type)};
}

static Status run_npy(const Input *input) {
    if (input->bytes.size == 0) return STATUS_INVALID;
    const megaaot_tensor tensor = tensor_for(input->bytes.data[0]);
    Bytes file = {input->bytes.data + 1, input->bytes.size - 1};
    uint8_t *image, *again;
    NEW(input->pool, image, tensor.bytes);
    NEW(input->pool, again, tensor.bytes);
    TRY(refused_as(STATUS_INVALID, npy_decode(input->pool, file, &tensor, image)));
    MUST(npy_encode(input->pool, &tensor, image, &file) == STATUS_OK);
    MUST(npy_decode(input->pool, file, &tensor, again) == STATUS_OK);
    MUST(memcmp(image, again, tensor.bytes) == 0);
    return STATUS_OK;
}

static Status seed_npy(const Samples *samples, Corpus *corpus) {
    for (int choice = 0; choice < 4 * TYPE_COUNT; choice += 3) {
        const megaaot_tensor tensor = tensor_for((uint8_t)choice);
        Text text = {.pool = corpus->pool};
        Bytes file;
        TRY(npy_encode(corpus->pool, &tensor, samples->bundles[0].parts[0].data, &file));
        text_write(&text, &(uint8_t){(uint8_t)choice}, 1);
        text_write(&text, file.data, file.size);
        TRY(text_to_bytes(&text, &file));
        TRY(corpus_add(corpus, file));
    }
    return STATUS_OK;
}

const FuzzTarget fuzz_npy = {"npy", false, seed_npy, run_npy};
