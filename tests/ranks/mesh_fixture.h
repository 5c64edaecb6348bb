// Plans of collectives on the groups of a mesh, with what each rank must get from them.
#pragma once

#include <random>

#include "tests/ranks/fixture.h"

// One tensor, "slots", starts with the input. Each collective reads an earlier slot and fills one
// of its own. Its only edges are for that and for its lane, so different groups are free to
// overlap.
class MeshPlan {
public:
    enum Action {
        SUM,
        LARGEST_IN_PLACE,
        HALVES,  // a premultiplied sum, by a number
        DOUBLES, // and by a factor on the device
        SCATTER,
        SCATTER_IN_PLACE,
        GATHER,
        GATHER_IN_PLACE,
        BROADCAST,
        ALL_TO_ALL,
        RING,
        ACTION_COUNT
    };
    enum Ranks { ROW, COLUMN, TRANSPOSED, ALL, RANKS_COUNT };

    MeshPlan(Pool *pool, int rows, int columns, unsigned seed);
    // Unless it is to read the input, it reads any earlier slot.
    void add(Action action, Ranks ranks, bool reads_input = false);
    void add_at_random(int count);

    Recipe recipe(RanksTest &test) const;
    std::vector<float> start(int rank) const;
    // Returns the first slot that is wrong, in words, or "".
    std::string difference(int rank, const std::vector<float> &slots) const;

private:
    using Values = std::vector<float>;
    struct Slot {
        std::vector<Values> of_rank; // empty if it is only for work
        int depth, writer;
    };

    std::vector<int> members(Ranks ranks, int rank) const;
    RankGroup group(Ranks ranks) const;
    Values result(Action action, Ranks ranks, const Slot &source, int rank, int chosen) const;
    int append(const Node &node, const std::vector<int> &after);

    Pool *pool;
    int rows, columns;
    std::mt19937 random;
    std::vector<Slot> slots;
    std::vector<Node> nodes;
    std::vector<Edge> edges;
    int last_in_lane[RANKS_COUNT] = {-1, -1, -1, -1};
};

class MeshTest : public RanksTest {
protected:
    // Loads the plan, launches it a few times and checks every slot.
    void check(const MeshPlan &plan, const char *mode = "whole");

    int64_t plans = 0;
};
