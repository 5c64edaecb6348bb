#include "tests/ranks/mesh_fixture.h"

#include <algorithm>
#include <set>

namespace {

// Every group's size divides it. Sums stay exact in f32 up to this depth.
constexpr uint64_t LENGTH = 48;
constexpr int DEEPEST = 3;

Address at(size_t slot, uint64_t element = 0) {
    return {ADDRESS_TENSOR, 1, 4 * (slot * LENGTH + element)};
}

} // namespace

MeshPlan::MeshPlan(Pool *pool, int rows, int columns, unsigned seed)
    : pool(pool), rows(rows), columns(columns), random(seed), slots({{{}, 0, -1}}) {
    for (int rank = 0; rank < rows * columns; rank++) {
        Values &input = slots[0].of_rank.emplace_back(LENGTH);
        for (float &value : input) value = static_cast<float>(random() % 64);
    }
}

// This goes by rows and columns, and shares nothing with the product's strides.
std::vector<int> MeshPlan::members(Ranks ranks, int rank) const {
    std::vector<int> found;
    for (int i = 0; i < rows * columns; i++) {
        const int other = ranks == TRANSPOSED ? i % rows * columns + i / rows : i;
        if (ranks == ROW && other / columns != rank / columns) continue;
        if (ranks == COLUMN && other % columns != rank % columns) continue;
        found.push_back(other);
    }
    return found;
}

RankGroup MeshPlan::group(Ranks ranks) const {
    const auto all = static_cast<uint32_t>(rows * columns), width = static_cast<uint32_t>(columns);
    const MeshAxis across = {width, 1}, down = {all / width, width};
    const RankGroup groups[] = {{"row", all, 1, {across}},
                                {"column", all, 1, {down}},
                                {"both", all, 2, {across, down}},
                                {}};
    return groups[ranks];
}

MeshPlan::Values MeshPlan::result(Action action, Ranks ranks, const Slot &source, int rank,
                                  int chosen) const {
    const std::vector<int> peers = members(ranks, rank);
    const size_t size = peers.size(), piece = LENGTH / size,
                 own = std::find(peers.begin(), peers.end(), rank) - peers.begin();
    const auto of = [&](size_t place, size_t i) { return source.of_rank[peers[place % size]][i]; };
    const auto sum = [&](size_t i) {
        float total = 0;
        for (size_t place = 0; place < size; place++) total += of(place, i);
        return total;
    };
    Values values(LENGTH);
    for (size_t i = 0; i < LENGTH; i++) {
        float &value = values[i];
        switch (action) {
        case SUM: value = sum(i); break;
        case HALVES: value = sum(i) / 2; break;
        case DOUBLES: value = sum(i) * 2; break;
        case LARGEST_IN_PLACE:
            for (size_t place = 0; place < size; place++) value = std::max(value, of(place, i));
            break;
        case SCATTER:
        case SCATTER_IN_PLACE: value = i < piece ? sum(own * piece + i) : 0; break;
        case GATHER:
        case GATHER_IN_PLACE: value = of(i / piece, i % piece); break;
        case BROADCAST: value = of(chosen, i); break;
        case ALL_TO_ALL: value = of(i / piece, own * piece + i % piece); break;
        // The first third goes to the next rank, and the rest to the one before.
        default: value = of(i < LENGTH / 3 ? own + size - 1 : own + 1, i);
        }
    }
    return values;
}

int MeshPlan::append(const Node &node, const std::vector<int> &after) {
    for (const int from : std::set<int>(after.begin(), after.end()))
        if (from >= 0)
            edges.push_back({static_cast<uint32_t>(from), static_cast<uint32_t>(nodes.size())});
    nodes.push_back(node);
    return static_cast<int>(nodes.size()) - 1;
}

void MeshPlan::add(Action action, Ranks ranks, bool reads_input) {
    const auto size = static_cast<uint32_t>(members(ranks, 0).size());
    if (size == 1 && (action == HALVES || action == DOUBLES)) action = SUM;
    size_t source = !reads_input && random() % 2 ? random() % slots.size() : 0;
    if (slots[source].of_rank.empty() || slots[source].depth == DEEPEST) source = 0;
    const uint32_t chosen = random() % size; // a root, or the piece that is in place
    const uint64_t piece = LENGTH / size, third = LENGTH / 3;
    const size_t work = slots.size(), own = work + 1;
    Collective made = {COLLECTIVE_ALL_REDUCE, WORLD, at(source), at(own), LENGTH, TYPE_F32};
    made.ranks = size;
    made.group = group(ranks);
    Message ring[] = {{true, true, 1 % size, at(source), 4 * third},
                      {true, true, size - 1, at(source, third), 8 * third},
                      {false, true, size - 1, at(own), 4 * third},
                      {false, true, 1 % size, at(own, third), 8 * third}};
    if (action >= SCATTER && action != BROADCAST) made.count = piece;
    switch (action) {
    case SUM: break;
    case LARGEST_IN_PLACE: made.reduction = REDUCE_MAX, made.from = at(own); break;
    case HALVES:
    case DOUBLES:
        made.reduction = REDUCE_PREMULTIPLIED_SUM;
        made.factor = {action == DOUBLES, {ADDRESS_TENSOR, 0, 0}, 0.5};
        break;
    case SCATTER_IN_PLACE:
        made.from = at(work), made.to = at(work, chosen * piece);
        [[fallthrough]];
    case SCATTER: made.kind = COLLECTIVE_REDUCE_SCATTER; break;
    case GATHER_IN_PLACE: made.from = at(own, chosen * piece); [[fallthrough]];
    case GATHER: made.kind = COLLECTIVE_ALL_GATHER; break;
    case BROADCAST: made.kind = COLLECTIVE_BROADCAST, made.root = chosen; break;
    case ALL_TO_ALL: made.kind = COLLECTIVE_ALL_TO_ALL; break;
    default:
        made.kind = COLLECTIVE_SEND_RECEIVE, made.count = 0;
        made.messages = ring, made.message_count = 4;
    }
    int last = slots[source].writer;
    if (made.from.offset != at(source).offset)
        last = append(RanksTest::copy_node(made.from, at(source), collective_from_bytes(&made) / 4),
                      {last});
    Node node = {};
    EXPECT_OK(collective_to_node(pool, &made, &node));
    last = last_in_lane[ranks] = append(node, {last, last_in_lane[ranks]});
    if (action == SCATTER_IN_PLACE)
        last = append(RanksTest::copy_node(at(own), made.to, piece), {last});
    Slot filled = {{}, slots[source].depth + 1, last};
    for (int rank = 0; rank < rows * columns; rank++)
        filled.of_rank.push_back(
            result(action, ranks, slots[source], rank, static_cast<int>(chosen)));
    slots.insert(slots.end(), {Slot{}, filled});
}

void MeshPlan::add_at_random(int count) {
    for (int i = 0; i < count; i++) {
        const auto action = static_cast<Action>(random() % ACTION_COUNT);
        add(action, static_cast<Ranks>(random() % RANKS_COUNT));
    }
}

Recipe MeshPlan::recipe(RanksTest &test) const {
    Recipe made;
    made.edit = [this, &test](Plan &plan) {
        plan.tensor_count = plan.region_count = 0;
        test.add_tensor(plan, "factor", 1);
        test.add_tensor(plan, "slots", slots.size() * LENGTH);
        Graph graph = test.chain("step", nodes);
        graph.edges = test.in_pool(edges);
        graph.edge_count = edges.size();
        plan.graphs = test.in_pool<Graph>({graph});
        plan.graph_count = 1;
    };
    return made;
}

std::vector<float> MeshPlan::start(int rank) const {
    Values values = slots[0].of_rank[rank];
    values.resize(slots.size() * LENGTH);
    return values;
}

std::string MeshPlan::difference(int rank, const std::vector<float> &values) const {
    for (size_t slot = 0; slot < slots.size(); slot++) {
        if (slots[slot].of_rank.empty()) continue;
        const Values &wanted = slots[slot].of_rank[rank];
        const auto got = values.begin() + static_cast<long>(slot * LENGTH);
        if (!std::equal(wanted.begin(), wanted.end(), got))
            return "after node " + std::to_string(slots[slot].writer) + ", " +
                   testing::PrintToString(Values(got, got + LENGTH)) + " is not " +
                   testing::PrintToString(wanted);
    }
    return "";
}

void MeshTest::check(const MeshPlan &plan, const char *mode) {
    Recipe recipe = plan.recipe(*this);
    recipe.batch = ++plans;
    store(recipe);
    ask(recipe);
    megaaot_request_option(request, "graphs", mode);
    ASSERT_OK(load());
    put("factor", {2});
    put("slots", plan.start(rank));
    // The first is checked by itself, since a later one would mend what it read too early.
    for (const int launches : {1, 3}) {
        for (int i = 0; i < launches; i++) ASSERT_OK(launch());
        ASSERT_OK(megaaot_meet(world, nullptr, 0));
        ASSERT_EQ(plan.difference(rank, get("slots")), "");
    }
}
