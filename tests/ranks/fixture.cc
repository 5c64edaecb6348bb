#include "tests/ranks/fixture.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <utility>

namespace {

constexpr const char *REVISION = "000102030405060708090a0b0c0d0e0f";
constexpr int LONGEST_SECONDS = 100;

void require(int status) {
    if (status) throw std::runtime_error(failure_message());
}

} // namespace

// That is fake_driver().
bool RanksTest::is_fake() { return dlsym(RTLD_DEFAULT, "_Z11fake_driverv") != nullptr; }

void RanksTest::be_rank(const std::function<void()> &body) {
    const std::string number = std::to_string(rank), top = std::filesystem::current_path();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(LONGEST_SECONDS);
    setenv("RANK", number.c_str(), 1);
    setenv("WORLD_SIZE", std::to_string(size).c_str(), 1);
    // NCCL lets ranks share a GPU if it takes them for different hosts.
    setenv("NCCL_HOSTID", ("host" + number).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("MEGAAOT_CACHE", path("cache" + number).c_str(), 1);
    setenv("MEGAAOT_COMMAND", (top + "/tools/command/megaaot").c_str(), 1);
    if (is_fake()) setenv("LD_LIBRARY_PATH", (top + "/tests/fake").c_str(), 1);
    SCOPED_TRACE("rank " + number);
    try {
        require(device_start(&device, 0));
        require(device.driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        line_up();
        body();
        give_back();
        device.driver.cuStreamDestroy(stream);
        at_the_end();
    } catch (const std::exception &error) {
        ADD_FAILURE() << error.what();
    }
    fflush(nullptr);
    _exit(HasFailure());
}

int RanksTest::run(int ranks, const std::function<void()> &body) {
    void *shared =
        mmap(nullptr, sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    arrivals = new (shared) std::atomic<int>(0);
    std::vector<pid_t> children;
    size = ranks;
    fflush(nullptr);
    for (rank = 0; rank < size; rank++) {
        children.push_back(fork());
        if (children.back() == 0) be_rank(body);
    }
    int killed = 0;
    for (rank = 0; rank < size; rank++) {
        int ended = 0;
        waitpid(children[rank], &ended, 0);
        if (WIFSIGNALED(ended) && WTERMSIG(ended) == SIGKILL)
            killed++;
        else if (ended != 0)
            ADD_FAILURE() << "rank " << rank << " "
                          << (!WIFSIGNALED(ended)          ? "failed"
                              : WTERMSIG(ended) == SIGALRM ? "hung"
                                                           : strsignal(WTERMSIG(ended)));
    }
    munmap(shared, sizeof *arrivals);
    return killed;
}

void RanksTest::line_up() const {
    const int all_here = (arrivals->fetch_add(1) / size + 1) * size;
    while (*arrivals < all_here) usleep(200);
}

void RanksTest::join(double timeout) {
    require(megaaot_communicator_from_file(path("id" + std::to_string(joins++)).c_str(),
                                           MEGAAOT_FROM_LAUNCHER, MEGAAOT_FROM_LAUNCHER, timeout,
                                           &world));
}

Address RanksTest::add_tensor(Plan &plan, const char *name, uint64_t count) {
    std::vector<Region> regions(plan.regions, plan.regions + plan.region_count);
    std::vector<Tensor> tensors(plan.tensors, plan.tensors + plan.tensor_count);
    regions.push_back({REGION_MOVABLE, 0, "", 0, 4 * count});
    tensors.push_back({name, ROLE_STATE, TYPE_F32, TENSOR_WRITTEN, 4,
                       static_cast<uint32_t>(plan.region_count++), 0, in_pool<Axis>({{count, 1}}),
                       1});
    plan.regions = in_pool(regions);
    plan.tensors = in_pool(tensors);
    return {ADDRESS_TENSOR, static_cast<uint32_t>(plan.tensor_count++), 0};
}

Node RanksTest::copy_node(Address to, Address from, uint64_t count) {
    Node node = {};
    node.kind = NODE_COPY;
    node.copy = {{to, 4 * count, 1}, {from, 4 * count, 1}, 4 * count, 1, 1};
    return node;
}

Node RanksTest::node_of(const Collective &collective) {
    Node node;
    require(collective_to_node(&pool, &collective, &node));
    return node;
}

Graph RanksTest::chain(const char *name, const std::vector<Node> &nodes) {
    std::vector<Edge> edges;
    for (uint32_t i = 1; i < nodes.size(); i++) edges.push_back({i - 1, i, EDGE_PLAIN});
    Graph graph = {};
    graph.name = name;
    graph.nodes = in_pool(nodes);
    graph.node_count = nodes.size();
    graph.edges = in_pool(edges);
    graph.edge_count = edges.size();
    return graph;
}

Identity RanksTest::identity_of(const Recipe &recipe) {
    std::vector<Field> fields = recipe.more_fields;
    fields.push_back({FIELD_DIM, "batch", value_int(recipe.batch)});
    fields.push_back({FIELD_CONFIG, "rate", value_float(recipe.rate)});
    Identity identity = {"sum", {}, {device.sm, TARGET_PLAIN}, in_pool(fields), fields.size()};
    digest_parse(REVISION, &identity.revision);
    return identity;
}

Entry RanksTest::store(const Recipe &recipe, const char *signing_key) {
    const Identity identity = identity_of(recipe);
    const uint64_t count = recipe.count;
    Key key;
    Plan plan = {};
    require(key_make(&pool, &identity, &key));
    plan.key_text = key.text;
    const Address bucket = add_tensor(plan, "bucket", count),
                  total = add_tensor(plan, "total", count), x = add_tensor(plan, "x", count);
    const Address whole = {ADDRESS_REGION, bucket.index, 0};
    const Node sum = node_of({COLLECTIVE_ALL_REDUCE, recipe.communicator, whole, whole, count,
                              TYPE_F32, REDUCE_SUM, 0, 0});
    plan.graphs = in_pool<Graph>(
        {chain("local", {copy_node(total, x, count)}),
         chain("step", {copy_node(bucket, x, count), sum, copy_node(total, bucket, count)})});
    plan.graph_count = 2;
    recipe.edit(plan);
    Bytes *parts;
    size_t part_count;
    Entry entry;
    Cache cache;
    const Settings settings = {};
    require(cache_open(&pool, &settings, in_pool<Events>({{}}), &cache));
    if (signing_key) require(cache_sign_with(&cache, &pool, signing_key));
    require(bundle_parts(&pool, &plan, &parts, &part_count));
    require(entry_pack(&pool, key, parts, part_count, &entry));
    require(cache_store_local(&cache, &entry));
    return entry;
}

void RanksTest::ask(const Recipe &recipe) {
    megaaot_request_free(request);
    megaaot_request_from_revision("sum", REVISION, &request);
    megaaot_request_dim(request, "batch", recipe.batch);
    megaaot_request_float(request, "rate", recipe.rate);
    for (const Field &field : recipe.more_fields)
        megaaot_request_dim(request, field.name, field.value.integer);
    if (world) megaaot_request_communicator(request, nullptr, world);
}

megaaot_status RanksTest::load() {
    megaaot_unload(bundle);
    events.clear();
    request->user = &events;
    request->callback = [](const char *name, const char *, void *user) {
        static_cast<std::vector<std::string> *>(user)->emplace_back(name);
    };
    return megaaot_load(request, &bundle);
}

// The communicator goes first, which NCCL by itself would not survive.
void RanksTest::give_back() {
    megaaot_communicator_free(std::exchange(world, nullptr));
    megaaot_request_free(std::exchange(request, nullptr));
    megaaot_unload(std::exchange(bundle, nullptr));
}

megaaot_status RanksTest::launch(const char *graph) const {
    megaaot_graph *found;
    const megaaot_status status = megaaot_find_graph(bundle, graph, &found);
    return status ? status : megaaot_launch(found, stream);
}

void RanksTest::expect_sum() const {
    const size_t count = get("x").size();
    put("x", std::vector<float>(count, static_cast<float>(rank + 1)));
    ASSERT_OK(launch());
    EXPECT_EQ(get("total"), std::vector<float>(count, static_cast<float>(size * (size + 1)) / 2));
}

void RanksTest::put(const char *name, const std::vector<float> &values) const {
    require(megaaot_write_tensor(bundle, name, values.data(), 4 * values.size(), stream));
    require(device.driver.cuStreamSynchronize(stream));
}

std::vector<float> RanksTest::get(const char *name) const {
    const megaaot_tensor *tensor;
    require(megaaot_find_tensor(bundle, name, &tensor));
    std::vector<float> values(tensor->bytes / 4);
    EXPECT_EQ(device.driver.cuStreamSynchronize(stream), 0);
    EXPECT_EQ(device.driver.cuMemcpyDtoH(values.data(), reinterpret_cast<CUdeviceptr>(tensor->data),
                                         tensor->bytes),
              0);
    return values;
}
