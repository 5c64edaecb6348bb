// What is read of a kernel's parameters from PTX and its debug information, and from its name.
#include <string.h>

#include "aot/prototype/debug_types.h"
#include "aot/prototype/mangled.h"
#include "aot/prototype/ptx_usage.h"
#include "tests/fuzz/target.h"

static void check_prototype(Prototype prototype) {
    for (size_t i = 0; i < prototype.count; i++) {
        const Declaration parameter = prototype.parameters[i];
        for (size_t m = 1; m < parameter.member_count; m++)
            MUST(parameter.members[m].offset >=
                 parameter.members[m - 1].offset + parameter.members[m - 1].size);
    }
}

// The first line is also read as a type.
static Status run_prototype(const Input *input) {
    const char *text;
    Prototype prototype = {0}, named;
    Spellings types;
    bool is_whole;
    TRY(input_text(input, &text));
    MUST(spellings_of_parameters(input->pool, pool_copy(input->pool, text, strcspn(text, "\n")),
                                 &types) == STATUS_OK);
    MUST(prototype_from_types(input->pool, types, &named, &is_whole) == STATUS_OK);
    MUST(prototype_from_debug(input->pool, text, "k", &prototype) == STATUS_OK);
    MUST(prototype_add_ptx(input->pool, text, "k", &prototype) == STATUS_OK);
    check_prototype(prototype);
    return prototype.count && prototype.parameters[0].member_count
               ? STATUS_OK
               : FAILURE(STATUS_INVALID, "it describes no struct");
}

// struct { const float *x; float y[2]; }, as the one parameter of k.
static Status seed_prototype(const Samples *samples, Corpus *corpus) {
    static const char *const seeds[] = {
        "void (*)(float4 const* restrict, a::B<int, 2>, float (&) [4], char**)\n"
        ".entry k(.param .align 8 .b8 p[16]) {\n"
        ".reg .b64 %rd<3>;\n.loc 1 2 3\n"
        "ld.param.v2.u64 {%rd1, _}, [p+0]; /* a */ add.s64 %rd2, %rd1, 4;\n"
        "$L: @!%p ld.f32 %f, [%rd2+4]; { st.shared::cta.f32 [%rd2], %f; } call f, (%rd1); }\n"
        ".section .debug_abbrev {\n"
        ".b8 1,17,1,0,0, 2,36,0,3,8,62,11,11,11,0,0, 3,38,0,73,19,0,0, 4,15,0,73,19,0,0\n"
        ".b8 5,1,1,73,19,0,0, 6,33,0,55,11,0,0, 7,19,1,11,11,0,0, 8,13,0,3,8,73,19,56,10,0,0\n"
        ".b8 9,46,1,135,64,8,0,0, 10,5,0,73,19,0,0, 0 }\n"
        ".section .debug_info {\n.b32 0\n.b16 2\n.b32 .debug_abbrev\n.b8 8, 1\n"
        ".b8 2,102,0,4,4, 3,12,0,0,0, 4,17,0,0,0, 5,12,0,0,0,6,2,0\n"
        ".b8 7,16, 8,120,0,22,0,0,0,2,35,0, 8,121,0,27,0,0,0,2,35,8, 0\n"
        ".b8 9,107,0, 10,35,0,0,0, 0, 0 }\n"};
    (void)samples;
    return corpus_add_strings(corpus, seeds, LENGTH(seeds));
}

const FuzzTarget fuzz_prototype = {"prototype", true, seed_prototype, run_prototype};
