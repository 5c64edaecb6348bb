#include "tests/loader/fixture.h"

#include <cstdlib>
#include <stdexcept>

namespace {

void require(int status) {
    if (status) throw std::runtime_error(failure_message());
}

} // namespace

void LoadingTest::SetUp() {
    if (device_start(&device, 0) == STATUS_OK) return;
    ASSERT_EQ(std::getenv("MEGAAOT_TEST_NEEDS_GPU"), nullptr) << failure_message();
    GTEST_SKIP() << failure_message();
}

void LoadingTest::TearDown() {
    megaaot_unload(bundle);
    megaaot_request_free(request);
    for (CUdeviceptr address : allocations) device.driver.cuMemFree(address);
}

void LoadingTest::use_caches() const {
    megaaot_request_option(request, "cache", path("cache").c_str());
    megaaot_request_option(request, "shared", BUNDLES "/shared");
}

void LoadingTest::ask(const std::string &program) {
    megaaot_request_free(request);
    megaaot_request_from_lock((BUNDLES "/" + program + ".lock").c_str(), &request);
    use_caches();
}

void LoadingTest::ask_regression() {
    ask("regression");
    megaaot_request_dim(request, "batch", 256);
}

void LoadingTest::ask_revision(const char *name, const char *revision) {
    megaaot_request_free(request);
    megaaot_request_from_revision(name, revision, &request);
    use_caches();
}

Cache LoadingTest::open_cache() {
    Settings settings = {};
    settings.given[SETTING_CACHE] = pool_string(&pool, path("cache").c_str());
    settings.given[SETTING_SHARED] = BUNDLES "/shared";
    Cache cache;
    require(cache_open(&pool, &settings, in_pool<Events>({{}}), &cache));
    return cache;
}

Bundle LoadingTest::read_bundle(const std::string &program) {
    Cache cache = open_cache();
    Lock lock;
    require(lock_read(&pool, (BUNDLES "/" + program + ".lock").c_str(), &lock));
    Wanted wanted = {};
    wanted.identity = lock.bundles[0].identity;
    wanted.identity.target = {90, TARGET_PLAIN};
    Found found;
    require(lookup(&cache, &pool, &wanted, &found));
    return found.bundle;
}

void LoadingTest::ask_edited(const std::string &program, const std::function<void(Plan &)> &edit,
                             uint32_t sm) {
    Plan plan = read_bundle(program).plan;
    const Identity identity = {
        "edited", digest_of(bytes_of(std::to_string(edits++))), {sm, TARGET_PLAIN}, nullptr, 0};
    Key key;
    require(key_make(&pool, &identity, &key));
    plan.key_text = key.text;
    edit(plan);
    Bytes *parts;
    size_t count;
    Entry entry;
    Cache cache = open_cache();
    require(bundle_parts(&pool, &plan, &parts, &count));
    require(entry_pack(&pool, key, parts, count, &entry));
    require(cache_store_local(&cache, &entry));
    ask_revision(identity.name, digest_hex(identity.revision).text);
}

megaaot_status LoadingTest::load() {
    megaaot_unload(bundle);
    return megaaot_load(request, &bundle);
}

const megaaot_tensor &LoadingTest::tensor(const char *name) const {
    const megaaot_tensor *found;
    require(megaaot_find_tensor(bundle, name, &found));
    return *found;
}

megaaot_status LoadingTest::launch(const char *graph, CUstream stream) const {
    megaaot_graph *found;
    const megaaot_status status = megaaot_find_graph(bundle, graph, &found);
    return status ? status : megaaot_launch(found, stream);
}

char *LoadingTest::allocate(size_t bytes) {
    CUdeviceptr address = 0;
    require(driver_status(&device.driver, device.driver.cuMemAlloc(&address, bytes), "cuMemAlloc"));
    allocations.push_back(address);
    return reinterpret_cast<char *>(address);
}

Address tensor_address(const Plan &plan, const char *name, uint64_t offset) {
    size_t index;
    require(plan_find_tensor(&plan, name, &index));
    return {ADDRESS_TENSOR, static_cast<uint32_t>(index), offset};
}
