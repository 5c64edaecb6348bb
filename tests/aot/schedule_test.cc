// Small schedules whose right answer can be worked out on paper.
#include <sstream>

#include "tests/aot/schedule_fixture.h"

// A step is a word. It starts with '*' if it is a collective, and ends with its microseconds, or
// takes 10. A small letter reads a tensor and its capital writes it; those from 's' on are scratch.
class Schedules : public PoolTest {
protected:
    Schedules() {
        for (char letter = 'a'; letter <= 'z'; letter++)
            sketch.tensors.push_back(letter >= 's' ? SketchTensor{1024, true}
                                                   : SketchTensor{0, false});
        options.overlap.recheck = true;
    }
    void add_graph(const std::string &text) {
        std::istringstream stream(text);
        std::vector<SketchStep> &steps = sketch.graphs.emplace_back();
        for (std::string word; stream >> word;) {
            const size_t digits = word.find_first_of("0123456789");
            SketchStep step = {
                word[0] == '*', digits < word.size() ? std::stoi(word.substr(digits)) : 10, {}, {}};
            for (char letter : word)
                if (isalpha(letter))
                    (islower(letter) ? step.reads : step.writes).push_back(tolower(letter) - 'a');
            steps.push_back(step);
            words.push_back(word);
        }
    }
    // The steps in their new order.
    std::string run(const std::string &text, const std::string &second_graph = "") {
        sketch.graphs.clear();
        words.clear();
        add_graph(text);
        if (!second_graph.empty()) add_graph(second_graph);
        EXPECT_OK(schedule_sketch(&pool, sketch, options, &result));
        std::string order;
        for (int step : result.steps.at(0))
            order += (order.empty() ? "" : " ") + (step < 0 ? "join" : words[step]);
        return order;
    }
    const Overlap &overlap() const { return result.schedule.graphs[0].overlap; }
    std::string stops(size_t step) const {
        const CollectiveMoves moves = overlap().moves[step];
        return std::to_string(moves.launch.passed) + " " + stop_names[moves.launch.stop] + ", " +
               std::to_string(moves.wait.passed) + " " + stop_names[moves.wait.stop];
    }
    std::string edges() const {
        std::string text;
        const Graph &graph = result.plan.graphs[0];
        for (const Edge *edge = graph.edges; edge < graph.edges + graph.edge_count; edge++)
            text += (text.empty() ? "" : " ") + std::to_string(edge->from) + ">" +
                    std::to_string(edge->to);
        return text;
    }
    uint64_t offset(char tensor) const { return result.plan.tensors[tensor - 'a'].offset; }

    Sketch sketch;
    std::vector<std::string> words;
    ScheduleOptions options = plain_options();
    Scheduled result = {};
};

TEST_F(Schedules, ALaunchMovesUpUntilItIsCovered) {
    EXPECT_EQ(run("B C D E *A20 a"), "B *A20 C D E a");
    EXPECT_EQ(stops(4), "3 covered, 0 covered");
    EXPECT_EQ(overlap().before.exposed, 20000);
    EXPECT_EQ(overlap().after.exposed, 0);
    EXPECT_EQ(edges(), "0>1 0>2 0>3 0>4 1>5 2>5 3>5 4>5");
    options.overlap.extra_cover = 0;
    EXPECT_EQ(run("B C D E *A20 a"), "B C *A20 D E a");
    options.costs.collective_multiplier = 2;
    EXPECT_EQ(run("B C D E *A20 a"), "*A20 B C D E a");
    options.costs.compute_multiplier = 4;
    EXPECT_EQ(run("B C D E *A20 a"), "B C D *A20 E a");
}

TEST_F(Schedules, AMoveCarriesWhatItCannotPass) {
    EXPECT_EQ(run("B C D cA *aA100 a"), "C cA *aA100 B D a");
    EXPECT_EQ(stops(4), "2 end, 0 dependency");
    EXPECT_EQ(run("A *aA12 aB bC D E F"), "A *aA12 D E aB bC F");
    EXPECT_EQ(stops(1), "0 dependency, 2 covered");
}

TEST_F(Schedules, CollectivesKeepTheirOrderUnlessAllowed) {
    const std::string steps = "C30 *B5 *A20 a D30 b";
    options.overlap.sink_limit = 0;
    EXPECT_EQ(run(steps), "*B5 *A20 C30 a D30 b");
    const std::string covered = "C30 *B5 D10 *A20 a b";
    EXPECT_EQ(run(covered), "C30 *B5 *A20 D10 a b");
    EXPECT_EQ(stops(3), "1 collective, 0 limit");
    options.overlap.group_collectives = true;
    EXPECT_EQ(run(covered), "*B5 *A20 C30 D10 a b");
    options.overlap.reorder_collectives = true;
    EXPECT_EQ(run(covered), "*A20 C30 *B5 D10 a b");
    options.overlap.group_collectives = false;
    EXPECT_EQ(run("C30 *B5 D10 *bA20 a"), "C30 *B5 *bA20 D10 a") << "it needs the other";
}

TEST_F(Schedules, AWaitSinksPastALaunchOnlyIfAllowed) {
    options.overlap.move_limit = 0;
    EXPECT_EQ(run("*A20 a *B5 C30 b"), "*A20 a *B5 C30 b");
    EXPECT_EQ(stops(0), "0 limit, 0 collective");
    options.overlap.sink_past_collectives = true;
    EXPECT_EQ(run("*A20 a *B5 C30 b"), "*A20 *B5 C30 a b");
}

TEST_F(Schedules, AMoveThatUncoversAnotherIsRefused) {
    // Taking `aB` along would expose 40 us of the first collective to hide the second's 20.
    EXPECT_EQ(run("*A100 C60 D60 aB *bB20 b"), "*A100 C60 D60 aB *bB20 b");
    EXPECT_EQ(overlap().moves[4].launch.stop, STOP_DELAY);
    EXPECT_EQ(run("*A100 C60 D60 aB *bB70 b"), "*A100 C60 aB *bB70 D60 b") << "worth it";
}

TEST_F(Schedules, LimitsCountMoves) {
    options.overlap.move_limit = 1;
    options.overlap.sink_limit = 0;
    EXPECT_EQ(run("C *A5 a D *B5 b"), "*A5 C a D *B5 b");
    EXPECT_EQ(stops(4), "0 limit, 0 limit");
}

TEST_F(Schedules, MemoryStopsAMove) {
    sketch.tensors.resize('u' - 'a');
    // Gathering t while s is still in use would take twice the memory.
    const std::string steps = "S sB20 C *T100 t";
    EXPECT_EQ(run(steps), "S sB20 *T100 C t");
    EXPECT_EQ(stops(3), "1 memory, 0 dependency");
    EXPECT_EQ(plan_memory(&result.plan), 1024U);
    options.overlap.memory_budget = 1;
    EXPECT_EQ(run(steps), "*T100 S sB20 C t");
    EXPECT_EQ(overlap().after.peak_bytes - overlap().before.peak_bytes, 1024U);
}

TEST_F(Schedules, AMoveGoesOnlySoFar) {
    std::string steps;
    for (int i = 0; i < MOVE_DISTANCE_MAX + 5; i++) steps += "B2 ";
    run(steps + "*A100000 a");
    EXPECT_EQ(stops(MOVE_DISTANCE_MAX + 5), "1024 distance, 0 dependency");
}

TEST_F(Schedules, WideBranchesMeetInOneNode) {
    EXPECT_EQ(run("A B C D E *abcdeF G H f"), "A B C D E join *abcdeF G H f");
    EXPECT_EQ(edges(), "0>5 1>5 2>5 3>5 4>5 5>6 5>7 5>8 6>9 7>9 8>9");
}

TEST_F(Schedules, WhenDisabledOnlyCollectivesGainEdges) {
    options.enabled = false;
    EXPECT_EQ(run("C *A D *B a b"), "C *A D *B a b");
    EXPECT_EQ(edges(), "1>3 1>4 3>5");
}

TEST_F(Schedules, ScratchIsSharedAlongABranchAndNeverAcross) {
    run("S T sU tV uW vX wA xB");
    EXPECT_EQ(edges(), "0>2 1>3 2>4 3>5 4>6 5>7");
    EXPECT_EQ(offset('w'), offset('s'));
    EXPECT_EQ(offset('x'), offset('t'));
    EXPECT_EQ(plan_memory(&result.plan), 1024U * (4 + 2));
}

TEST_F(Schedules, ScratchIsSharedOnlyIfEveryGraphAllows) {
    run("S sT tU uA", "V vW w");
    EXPECT_EQ(offset('u'), offset('s'));
    EXPECT_EQ(plan_memory(&result.plan), 1024U * (2 + 3));
    run("S sT tU uA", "S U su");
    EXPECT_NE(offset('u'), offset('s'));
}
