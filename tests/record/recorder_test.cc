#include <algorithm>
#include <utility>

#include "tests/record/recorder_fixture.h"

TEST_F(Recorder, ARecordingLoadsFromItsLockAndRefusesToRunWithoutItsState) {
    ASSERT_OK(begin());
    megaaot_record_note(recording, "about", "copies");
    ASSERT_OK(finish());
    ASSERT_OK(begin());
    EXPECT_EQ(recording, nullptr) << "it is there already";
    ASSERT_OK(load());
    EXPECT_STREQ(megaaot_bundle_note(bundle, "about"), "copies");
    ASSERT_OK(megaaot_write_lock(bundle, path("recorded.lock").c_str()));
    megaaot_unload(std::exchange(bundle, nullptr));
    megaaot_arena_free(std::exchange(arena, nullptr));
    EXPECT_EQ(fake.live_objects(), 0U);

    megaaot_request_free(request);
    megaaot_request_from_lock(path("recorded.lock").c_str(), &request);
    ASSERT_OK(load());
    EXPECT_EQ(tensor("w").data, w.data);
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID,
                   "holds no weights, and 1 of its state's 1 tensors have no value yet");
    ASSERT_OK(megaaot_write_tensor(bundle, "w", start, BYTES, nullptr));
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID, "the input 'x' has not been written");
    EXPECT_FAILURE(megaaot_write_tensor(bundle, "x", start, 12, nullptr), MEGAAOT_INVALID,
                   "is 16 bytes, not 12");
    const float input[] = {1, 2, 3, 4};
    ASSERT_OK(megaaot_write_tensor(bundle, "x", input, BYTES, nullptr));
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("out"), (std::vector<float>{9, 8, 7, 6}));
    EXPECT_EQ(get<float>("w"), (std::vector<float>{1, 2, 3, 4}));

    // A second bundle shares the state, and its use of the scratch loses the first one's input.
    megaaot_bundle *second;
    ASSERT_OK(megaaot_load(request, &second));
    EXPECT_OK(megaaot_write_tensor(second, "x", input, BYTES, nullptr));
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID, "another bundle has used its memory since");
    megaaot_unload(second);
    megaaot_request_bind(request, "w", allocate(BYTES), BYTES);
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "the address of a recorded tensor is fixed");
}

TEST_F(Recorder, ARecordingIsVerifiedWholeAndThenRunsWithGraphsOffButNotByBlock) {
    setenv("MEGAAOT_GRAPHS", "block", 1);
    EXPECT_OK(begin());
    EXPECT_OK(finish());
    EXPECT_FAILURE(load(), MEGAAOT_INVALID, "it is a recording, which has no layers");
    unsetenv("MEGAAOT_GRAPHS");
    megaaot_request_option(request, "graphs", "off");
    ASSERT_OK(load());
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID, "the input 'x' has not been written");
    const float input[] = {1, 2, 3, 4};
    ASSERT_OK(megaaot_write_tensor(bundle, "x", input, BYTES, nullptr));
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("out"), (std::vector<float>{9, 8, 7, 6}));
    EXPECT_EQ(get<float>("w"), (std::vector<float>{1, 2, 3, 4}));
    EXPECT_TRUE(fake.executables.empty());
}

TEST_F(Recorder, KernelsKeepTheirModuleArgumentsAttributesEdgesConstantsAndVariables) {
    fake.variables["table"] = 8;
    setenv("FAKE_CUDA_VARIABLE", "table", 1);
    std::string twin = cubin;
    twin[twin.find("ptxas")] = 'P';
    load_module(twin);
    CUmodule module = load_module(cubin);
    load_module(twin);
    CUdeviceptr table;
    size_t size;
    ASSERT_EQ(cuModuleGetGlobal(&table, &size, module, "table"), 0);
    ASSERT_EQ(cuMemcpyHtoD(table, "changed", 8), 0);
    ASSERT_OK(begin());
    char *constants = static_cast<char *>(megaaot_constant_alloc(1024, 0, nullptr)), index = 1;
    double scale = 0.5;
    ASSERT_EQ(cuMemcpyHtoD(at(constants), "a constant", 11), 0);
    megaaot_record_constant(recording, constants, 11);
    megaaot_record_constant(recording, constants + 512, 100);
    void *arguments[] = {static_cast<void *>(&constants), &index, &scale};
    add_kernel(module, arguments)->attributes[CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION].clusterDim = {
        2, 1, 1};
    add_kernel(module, arguments);
    CUgraphEdgeData programmatic = {};
    programmatic.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    programmatic.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    // The later kernel comes first.
    graph.edges.push_back({3, 2, programmatic});
    ASSERT_OK(finish());
    unsetenv("FAKE_CUDA_VARIABLE");
    megaaot_alloc_free(constants, 1024, 0, nullptr);
    ASSERT_EQ(cuMemcpyHtoD(table, "initial", 8), 0);

    ASSERT_OK(load());
    const CUgraph_st &loaded = fake.executables.front().graph;
    const CUgraphNode_st &last = loaded.nodes.back();
    EXPECT_TRUE(last.kernel.func->module->image == pruned(cubin));
    EXPECT_EQ(last.kernel.sharedMemBytes, 128U);
    EXPECT_EQ(last.attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim.x, 2U);
    const uint64_t expected[] = {at(constants), 1, 0x3fe0000000000000};
    ASSERT_EQ(last.arguments.size(), sizeof expected);
    EXPECT_EQ(std::memcmp(last.arguments.data(), expected, sizeof expected), 0);
    EXPECT_EQ(loaded.edges.back().from, 2U);
    EXPECT_EQ(loaded.edges.back().data.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
    EXPECT_STREQ(reinterpret_cast<char *>(fake.bytes_at(at(constants), 11)), "a constant");
    EXPECT_STREQ(reinterpret_cast<char *>(fake.bytes_at(table, 8)), "changed");
}

TEST_F(Recorder, AModuleWithNoHandleIsKnownByItsKernelsOrRefused) {
    void *pointer = nullptr,
         *arguments[] = {static_cast<void *>(&pointer), static_cast<void *>(&pointer),
                         static_cast<void *>(&pointer)};
    megaaot_stop_watching();
    CUmodule unseen = load_module(cubin);
    EXPECT_FAILURE(begin(), MEGAAOT_INVALID, "modules aren't being watched");
    ASSERT_OK(megaaot_watch_modules());
    ASSERT_OK(begin());
    add_kernel(unseen, arguments);
    expect_refused("the module of kernel 'small' was loaded before megaaot began watching");

    fake.reports_handles = false;
    CUmodule module = load_module(cubin);
    ASSERT_OK(begin());
    add_kernel(module, arguments);
    EXPECT_OK(finish());

    Cubin read;
    CubinKernel kernel;
    std::string other = cubin;
    ASSERT_OK(cubin_open(bytes_of(other), &read));
    ASSERT_OK(cubin_kernel(&pool, &read, "small", &kernel));
    const_cast<uint8_t *>(kernel.code.data)[0] ^= 1;
    load_module(other);
    source = "version 2";
    ASSERT_OK(begin());
    add_kernel(module, arguments);
    expect_refused("two modules with the same kernels have different code for 'small'");

    // As cuDNN loads what it compiles.
    CUlibrary libraries[2];
    for (int i = 0; i < 2; i++)
        ASSERT_EQ(cuLibraryLoadData(&libraries[i], (i ? cubin : other).data(), nullptr, nullptr, 0,
                                    nullptr, nullptr, 0),
                  0);
    ASSERT_EQ(cuLibraryGetModule(&module, libraries[0]), 0);
    ASSERT_OK(begin());
    add_kernel(module, arguments);
    ASSERT_OK(finish());
    for (CUlibrary library : libraries) cuLibraryUnload(library);
    ASSERT_OK(load());
    EXPECT_TRUE(fake.executables.front().graph.nodes.back().kernel.func->module->image ==
                pruned(other));
}

TEST_F(Recorder, WhatALaterProcessCouldNotDoIsRefusedWithTheCure) {
    const CUdeviceptr outside = at(allocate(BYTES));
    const auto add = [&](CUgraphNodeType type) { graph.nodes.emplace_back().type = type; };
    const std::pair<std::function<void()>, const char *> cases[] = {
        {[&] { add(CU_GRAPH_NODE_TYPE_HOST); }, "node 2: it is a host function"},
        {[&] { add(CU_GRAPH_NODE_TYPE_MEM_ALLOC); }, "use megaaot_scratch_alloc"},
        {[&] { add(CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT); }, "only kernels, memsets and copies"},
        {[&] { add_copy(at(out.data), 1, CU_MEMORYTYPE_HOST); }, "copies from host memory"},
        {[&] { add_copy(outside, at(x.data)); },
         "node 2 of graph 'step', a copy, uses memory outside the arena"},
        {[&] { graph = {}; }, "it has 0 nodes"},
        {[&] {
             const megaaot_collective sum = {"sum", "f32", x.data, BYTES, nullptr, nullptr};
             megaaot_mark_ready(recording, &sum, sizeof sum, nullptr);
         },
         "never on a stream that was being captured"},
        {[&] { spread = 0; }, "the inputs were the same in every round"},
    };
    for (const auto &[arrange, cause] : cases) {
        ASSERT_OK(begin());
        arrange();
        expect_refused(cause);
    }
}

TEST_F(Recorder, AReplayThatDiffersFromThePlainStepIsRefused) {
    ASSERT_OK(begin());
    after_plain = [&] { floats(w.data)[3] += 1e-5F; };
    expect_refused("though the plain step repeats bit for bit");

    // Scratch that holds the right value here holds poison there.
    ASSERT_OK(begin());
    after_plain = [] {};
    void *leftover = megaaot_scratch_alloc(BYTES, 0, nullptr);
    add_copy(at(w.data), at(leftover));
    graph.edges.push_back({1, 2, {}});
    expect_refused("as when memory is read before it is written");
}

TEST_F(Recorder, AGapExcusesRoundingButNotWhatTheHostChanges) {
    float count = 0;
    ASSERT_OK(begin());
    after_plain = [&] { floats(out.data)[0] += ++count; };
    expect_refused("'out' differs between runs of the plain step far more than between replays");

    int calls = 0;
    ASSERT_OK(begin());
    after_plain = [&] { floats(w.data)[3] += calls++ % 6 < 3 ? 4e-6F : -4e-6F; };
    EXPECT_OK(finish());
}

TEST_F(Recorder, AReplayBeyondTheGapIsRefused) {
    int calls = 0;
    ASSERT_OK(begin());
    after_plain = [&] { floats(w.data)[3] += calls++ % 6 < 3 ? 1e-3F : 1.01e-3F; };
    expect_refused("or more in most of 6 replays, and the gap between 14 runs of the plain step");
}

TEST_F(Recorder, TheLoaderWritesTheSeedAndAdvancesTheOffset) {
    ASSERT_OK(begin());
    char *words = static_cast<char *>(megaaot_scratch_alloc(BYTES, 0, nullptr));
    after_graph = [&] { megaaot_record_random(recording, words, words + 8, 12); };
    ASSERT_OK(finish());
    ASSERT_OK(load());
    ASSERT_OK(megaaot_write_tensor(bundle, "x", start, BYTES, nullptr));
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID, "give it a seed with megaaot_set_random");
    megaaot_set_random(bundle, 0x123456789a, 0xfffffffc);
    ASSERT_OK(launch("step"));
    ASSERT_OK(launch("step"));
    const uint64_t expected[] = {0x123456789a, 0x100000008};
    EXPECT_TRUE(same_bytes(floats(words), expected));
    EXPECT_EQ(megaaot_random_offset(bundle), 0x100000014U);
}

TEST_F(Recorder, AWordOutsideTheArenaIsRedirectedToScratch) {
    char *outside = allocate(16), *next = outside + 8, index = 1;
    CUmodule module = load_module(cubin);
    ASSERT_OK(begin());
    char *words = static_cast<char *>(megaaot_scratch_alloc(BYTES, 0, nullptr));
    void *arguments[] = {static_cast<void *>(&outside), &index, static_cast<void *>(&next)};
    add_kernel(module, arguments);
    add_copy(at(words + 8), at(outside));
    graph.nodes.back().copy.WidthInBytes = 8;
    after_graph = [&] { megaaot_record_redirect(recording, outside, words); };
    ASSERT_OK(finish());
    ASSERT_OK(load());
    const std::list<CUgraphNode_st> &nodes = fake.executables.front().graph.nodes;
    const auto kernel = std::find_if(nodes.begin(), nodes.end(),
                                     [](const auto &node) { return node.symbol == "small"; });
    const uint64_t expected[] = {at(words), 1, at(next)};
    EXPECT_EQ(std::memcmp(kernel->arguments.data(), expected, sizeof expected), 0);
    EXPECT_EQ(std::count_if(nodes.begin(), nodes.end(),
                            [&](const auto &node) { return node.copy.srcDevice == at(words); }),
              1);

    source += " again";
    ASSERT_OK(begin());
    after_graph = [&] { megaaot_record_redirect(recording, w.data, x.data); };
    EXPECT_FAILURE(finish(), MEGAAOT_INVALID, "redirected only from outside the arena");
}

TEST_F(Recorder, ALayoutDependsOnNamesAndOverlapsAndNotOnOrderOrAddresses) {
    const auto offsets = [&](std::vector<megaaot_tensor> tensors) {
        megaaot_arena *made;
        std::map<std::string, uint64_t> found;
        EXPECT_OK(
            megaaot_arena_create(3, tensors.data(), tensors.size(), sizeof tensors[0], &made));
        for (const megaaot_tensor &one : tensors) found[one.name] = at(one.data) - ARENA_STATE(3);
        EXPECT_EQ(floats(reinterpret_cast<void *>(ARENA_STATE(3) + found["b"]))[0], 0);
        EXPECT_EQ(floats(reinterpret_cast<void *>(ARENA_STATE(3) + found["a"]))[0], 7);
        megaaot_arena_free(made);
        return found;
    };
    char *first = allocate(64), *second = allocate(64);
    for (char *memory : {first, second}) std::memcpy(floats(memory), start, BYTES);
    const std::map<std::string, uint64_t> expected = {{"a", 8}, {"b", 512}, {"c", 0}};
    EXPECT_EQ(offsets({vector_of("a", "state", first + 8), vector_of("b", "state"),
                       vector_of("c", "state", first)}),
              expected);
    EXPECT_EQ(offsets({vector_of("c", "state", second), vector_of("a", "state", second + 8),
                       vector_of("b", "state")}),
              expected);
}

TEST_F(Recorder, AnAddressThatIsTakenIsRefusedWithAnotherSlotToPick) {
    megaaot_arena *other;
    megaaot_tensor one = vector_of("v", "state");
    EXPECT_FAILURE(megaaot_arena_create(0, &one, 1, sizeof one, &other), MEGAAOT_ENVIRONMENT,
                   "it holds another state; record the step with another slot");
    fake.reserved.insert(ARENA_STATE(1));
    EXPECT_FAILURE(megaaot_arena_create(1, &one, 1, sizeof one, &other), MEGAAOT_ENVIRONMENT,
                   "something else in this process has the addresses");
    fake.reserved.erase(ARENA_STATE(1));
}

TEST_F(Recorder, ReleasedScratchComesBackWithTheNextInput) {
    ASSERT_OK(begin());
    ASSERT_OK(finish());
    ASSERT_OK(load());
    ASSERT_OK(megaaot_write_tensor(bundle, "x", start, BYTES, nullptr));
    ASSERT_OK(megaaot_arena_release_scratch(arena));
    EXPECT_EQ(fake.mapped.count(ARENA_SCRATCH(0)), 0U);
    fake.taken_by_others = fake.total_memory;
    EXPECT_FAILURE(launch("step"), MEGAAOT_ENVIRONMENT, "its scratch was released, and can't be");
    fake.taken_by_others = 0;
    EXPECT_FAILURE(launch("step"), MEGAAOT_INVALID, "the input 'x' has not been written");
    const float input[] = {1, 2, 3, 4};
    ASSERT_OK(megaaot_write_tensor(bundle, "x", input, BYTES, nullptr));
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("w"), (std::vector<float>{1, 2, 3, 4}));
}

TEST_F(Recorder, OnAFullGpuTheVerifierGetsTheArenasMemory) {
    ASSERT_OK(begin());
    fake.unmapped.clear();
    ASSERT_OK(finish());
    EXPECT_TRUE(fake.unmapped.empty()) << "there was room for both";

    source = "version 2";
    fake.taken_by_others = fake.total_memory - (64 << 20);
    ASSERT_OK(begin());
    ASSERT_NE(megaaot_scratch_alloc(32 << 20, 0, nullptr), nullptr);
    ASSERT_OK(megaaot_arena_release_scratch(arena));
    after_plain = [&] { EXPECT_EQ(fake.mapped[ARENA_SCRATCH(0)], ARENA_PAGE_BYTES); };
    ASSERT_OK(finish());
    EXPECT_EQ(std::count(fake.unmapped.begin(), fake.unmapped.end(), ARENA_STATE(0)), 1);
    EXPECT_OK(load());
}

TEST_F(Recorder, ADeviceThatCannotRunItIsRefusedBeforeAnythingIsAllocated) {
    ASSERT_OK(begin());
    ASSERT_OK(finish());
    megaaot_arena_free(std::exchange(arena, nullptr));
    fake.unmapped.clear();
    fake.taken_by_others = fake.total_memory - ARENA_PAGE_BYTES;
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT, "more of GPU memory, and only 0.00 of this GPU's");
    fake.taken_by_others = fake.total_memory;
    w.data = nullptr;
    EXPECT_FAILURE(megaaot_arena_reserve(0, &w, 1, sizeof w, &arena), MEGAAOT_ENVIRONMENT,
                   "cannot make the state: it needs");
    fake.taken_by_others = 0;
    fake.version = 12080;
    EXPECT_FAILURE(load(), MEGAAOT_ENVIRONMENT,
                   "needs a driver for CUDA 13.0, and this one is for 12.8");
    EXPECT_TRUE(fake.unmapped.empty() && fake.mapped.empty());
    fake.version = 14000;
    EXPECT_OK(load());
}

TEST_F(Recorder, AStateMovesInAPieceAtATime) {
    const int64_t page[] = {ARENA_PAGE_BYTES / sizeof(float)};
    std::vector<megaaot_tensor> tensors;
    for (const char *name : {"a", "b", "c"}) {
        tensors.push_back({name, "state", "f32", 1, page, nullptr, allocate(ARENA_PAGE_BYTES), 0});
        floats(tensors.back().data)[0] = name[0];
    }
    megaaot_arena_free(std::exchange(arena, nullptr));
    ASSERT_OK(megaaot_arena_reserve(0, tensors.data(), 3, sizeof tensors[0], &arena));
    EXPECT_TRUE(fake.mapped.empty());
    const void *end;
    ASSERT_OK(megaaot_arena_move(arena, 2 * ARENA_PAGE_BYTES, &end));
    EXPECT_EQ(end, tensors[2].data);
    EXPECT_EQ(fake.mapped, (decltype(fake.mapped){{ARENA_STATE(0), 2 * ARENA_PAGE_BYTES}}));
    EXPECT_FAILURE(begin(), MEGAAOT_INVALID, "call megaaot_arena_move to the end");
    ASSERT_OK(megaaot_arena_move(arena, 1, &end));
    EXPECT_EQ(end, nullptr);
    for (const megaaot_tensor &one : tensors) EXPECT_EQ(floats(one.data)[0], one.name[0]);
}

TEST_F(Recorder, GradientsHaveMemoryOnlyWhereARecordingUsesThem) {
    megaaot_arena_free(std::exchange(arena, nullptr));
    megaaot_tensor both[] = {vector_of("a.grad", "gradient"), vector_of("w", "parameter")};
    ASSERT_OK(megaaot_arena_create(0, both, 2, sizeof w, &arena));
    w = both[1];
    void *const gradient = both[0].data;
    std::memcpy(floats(w.data), start, BYTES);
    ASSERT_EQ(at(gradient), ARENA_STATE(0) + ARENA_PAGE_BYTES);
    ASSERT_OK(begin());
    add_copy(at(gradient), at(x.data));
    expect_refused("uses memory outside the arena");
    EXPECT_EQ(fake.mapped.count(at(gradient)), 0U);

    ASSERT_OK(begin());
    ASSERT_OK(megaaot_record_gradients(recording));
    add_copy(at(gradient), at(x.data));
    after_plain = [&] { std::memcpy(floats(gradient), floats(x.data), BYTES); };
    ASSERT_OK(finish());
    EXPECT_EQ(floats(gradient)[3], 0) << "it was not put back";

    megaaot_arena_free(std::exchange(arena, nullptr));
    ASSERT_OK(load());
    EXPECT_STREQ(tensor("a.grad").role, "gradient");
    ASSERT_OK(megaaot_write_tensor(bundle, "w", start, BYTES, nullptr));
    ASSERT_OK(megaaot_write_tensor(bundle, "x", start, BYTES, nullptr));
    ASSERT_OK(launch("step"));
    EXPECT_EQ(get<float>("a.grad"), (std::vector<float>{9, 8, 7, 6}));
}

TEST_F(Recorder, ASharedCacheThatCannotBeWrittenCostsNoRecording) {
    std::filesystem::create_directories(path("shared/v1"));
    std::filesystem::create_symlink("/dev/null", path("shared/v1/recorded"));
    setenv("MEGAAOT_SHARED", path("shared").c_str(), 1);
    EXPECT_OK(begin());
    EXPECT_OK(finish());
    EXPECT_OK(load());
    unsetenv("MEGAAOT_SHARED");
}

TEST_F(Recorder, WithASigningKeyOnlyWhatItSignedIsLoaded) {
    PublicKey key;
    ASSERT_OK(signer_create(&pool, path("key").c_str(), &key));
    ASSERT_OK(begin());
    ASSERT_OK(finish());
    setenv("MEGAAOT_SIGNING_KEY", path("key").c_str(), 1);
    EXPECT_FAILURE(load(), MEGAAOT_CORRUPT, "it is not signed");
    EXPECT_OK(begin());
    EXPECT_OK(finish());
    unsetenv("MEGAAOT_SIGNING_KEY");
    megaaot_request_option(request, "trusted_keys", path("key.pub").c_str());
    EXPECT_OK(load());
}

TEST_F(Recorder, EachDriverCallAndAllocationOfLoadingARecordingFailsInTurn) {
    ASSERT_OK(begin());
    ASSERT_OK(finish());
    megaaot_arena_free(std::exchange(arena, nullptr));
    const long live = allocations_live();
    for (const bool is_driver : {true, false}) {
        for (long number = 1;; number++) {
            fake.calls = 0;
            fake.failing_call = is_driver ? number : 0;
            fail_allocation(is_driver ? 0 : number);
            const megaaot_status status = load();
            megaaot_unload(std::exchange(bundle, nullptr));
            const bool failed = is_driver ? fake.calls >= number : allocation_has_failed();
            fail_allocation(fake.failing_call = 0);
            EXPECT_TRUE(status == MEGAAOT_OK || (failed && status == MEGAAOT_ENVIRONMENT))
                << megaaot_last_error();
            ASSERT_EQ(fake.live_objects(), 0U) << number;
            // The lease's thread may free its own memory at any time.
            ASSERT_LE(allocations_live(), live) << number;
            if (!failed) break;
        }
    }
}

TEST_F(Recorder, AGpuThatIsNoTargetIsRefusedBeforeAnyWork) {
    fake.sm = 107;
    megaaot_tensor other = vector_of("other", "state");
    megaaot_arena *newer = nullptr;
    ASSERT_OK(megaaot_arena_create(MEGAAOT_ANY_SLOT, &other, 1, sizeof other, &newer));
    EXPECT_FAILURE(megaaot_request_from_arena("recorded", "source", 6, newer, &request),
                   MEGAAOT_ENVIRONMENT, "sm_107, on which this megaaot can't record");
    megaaot_arena_free(newer);
}
