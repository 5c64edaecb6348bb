// Files as people save them: encodings, YAML and JSON.
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/support.h"

extern "C" {
#include "base/document.h"
#include "base/file.h"
#include "base/unicode.h"
}

using namespace std::string_literals;

static std::string show(const Item *item) {
    if (item->kind == ITEM_SCALAR) return item->text;
    std::string text;
    for (size_t i = 0; i < item->count; i++) {
        text += i ? " " : "";
        text += item->kind == ITEM_LIST
                    ? show(item->items[i])
                    : show(item->members[i].name) + "=" + show(item->members[i].value);
    }
    return item->kind == ITEM_LIST ? "[" + text + "]" : "{" + text + "}";
}

class Documents : public PoolTest {
protected:
    // The tree, or the mistake.
    std::string parse(const std::string &text) {
        return document_parse(&pool, "f", text.c_str(), &root) ? failure_message() : show(root);
    }
    std::string normalised(const std::string &saved) {
        const char *text;
        return unicode_normalise(&pool, bytes_of(saved), &text) ? failure_message() : text;
    }
    const Item *root = nullptr;
};

TEST_F(Documents, AreTheSameInYamlAndJsonInAnyOrder) {
    for (const char *text :
         {"b: [2, 1]\na: x # note", "---\na: 'x'\nb:\n- 2\n- 1\n...\n", R"({"b":[2,1],"a":"x"})",
          "{\n\t\"a\": \"\\u0078\",\n\t\"b\": [2, 1]\n}"})
        EXPECT_EQ(parse(text), "{a=x b=[2 1]}");
}

TEST_F(Documents, TakeEveryJsonString) {
    const std::string cases[][2] = {
        {R"({"\ud83d\ude80":"é\uD83D\uDE80\ud800\udc00.\udbff\udfff"})",
         "{🚀=é🚀\U00010000.\U0010ffff}"},
        {R"(["\\\ud83d\ude80", "\\ud83d\\ude80", "\"\ud83d\ude80"])", R"([\🚀 \ud83d\ude80 "🚀])"},
        {"{\"a\u2028b\": \"\x7f \u0085 \u009f \u2029 \uffff\"}",
         "{a\u2028b=\x7f \u0085 \u009f \u2029 \uffff}"},
        // Elsewhere in YAML a backslash is only itself.
        {"a: '\\ud83d\\ude80' # \"\nb: x \"\\ud83d\\ude80\"\nc: \"\\ud83d\\ude80\"",
         R"({a=\ud83d\ude80 b=x "\ud83d\ude80" c=🚀})"},
    };
    for (const auto &[text, tree] : cases) EXPECT_EQ(parse(text), tree);
    parse(R"(["\ud83d\ude80\ud83d\ude80", "here"])");
    EXPECT_EQ(root->items[1]->place.column, 30U);
}

TEST_F(Documents, NameTheRealMistakeBesideASurrogatePair) {
    const std::string cases[][2] = {
        {R"(["\ud83d"])", "half of a surrogate pair"},
        {R"(["\ude80\ud83d"])", "half of a surrogate pair"},
        {R"(["\ud83d\ude80\ud83d\u0041"])", "half of a surrogate pair"},
        {R"(["\ud83d\ude80", "\q"])", "unknown escape"},
        {R"(["\ud83d\ude80\ud83d\ude)", "f:1:"},
        {R"(["\ud83d\ude80", )" + std::string(1 << 20, '['), "nested more than"},
    };
    for (const auto &[text, message] : cases)
        EXPECT_NE(parse(text).find(message), std::string::npos) << failure_message();
}

TEST_F(Documents, ResolveAnchorsAndMerges) {
    EXPECT_EQ(parse("[&a [1], *a, &a 2, *a]"), "[[1] [1] 2 2]");
    EXPECT_EQ(parse("[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {<<: [*a, *b], x: 0}]"),
              "[{x=1 y=1} {y=2 z=2} {x=0 y=1 z=2}]");
    EXPECT_EQ(parse("'<<': 1"), "{<<=1}");
}

TEST_F(Documents, ReportMistakesWhereTheyAre) {
    const char *cases[][2] = {
        {"# nothing\n", "f:1:1: the file is empty"},
        {"a: 1\nb: 2\na: 3", "f:3:1: 'a' is given twice; it is also on line 1"},
        {"<<: {a: 1}\n<<: {b: 1}", "f:2:1: '<<' is given twice; it is also on line 1"},
        {"<<: 1", "f:1:5: what << merges must be a mapping of names to values, not a single value"},
        {"a: &a [*a]", "f:1:8: no anchor &a is complete before this alias"},
        {"[1]: 2", "f:1:1: a name must be a single value, not a list"},
        {"a: 1\n---\nb: 2", "f:2:1: a second document starts here; give it a file of its own"},
        {R"(a: "x\0")", "f:1:4: text can't hold a zero byte"},
        {"a: !include b.yaml",
         "f:1:4: the YAML tag !include means nothing here; write the value itself"},
        {"a: !range [1, 9]",
         "f:1:4: the YAML tag !range means nothing here; write the value itself"},
    };
    for (auto [text, message] : cases) EXPECT_EQ(parse(text), message);
}

TEST_F(Documents, ExplainYamlsTraps) {
    const char *cases[][3] = {{"\xc3\xa9:\n\tb: 1", "f:2:1: ", "indent with spaces"},
                              {"a: {x: f32[a, b]}", "f:1:11: ", "unless it is quoted"},
                              {"a: 1\nb: caf\xe9s", "f:2:", "save the file as UTF-8"}};
    for (auto [text, place, hint] : cases) {
        const std::string message = parse(text);
        EXPECT_EQ(message.rfind(place, 0), 0U) << message;
        EXPECT_NE(message.find(hint), std::string::npos) << message;
    }
}

TEST_F(Documents, LimitDepthAndExpansion) {
    const std::string deepest = std::string(65, '[') + std::string(65, ']');
    EXPECT_EQ(parse(deepest), deepest);
    EXPECT_EQ(parse("[" + deepest + "]"), "f:1:66: this is nested more than 64 deep");
    std::string bomb = "- &a x\n";
    for (int i = 0; i < 40; i++) bomb += "- &a [*a, *a]\n";
    EXPECT_FAILURE(document_parse(&pool, "f", bomb.c_str(), &root), STATUS_INVALID,
                   "items once aliases are expanded");
    const std::string large = write("large", std::string(DOCUMENT_BYTES_MAX + 1, ' '));
    EXPECT_FAILURE(document_read(&pool, large.c_str(), &root), STATUS_INVALID, "larger than");
}

TEST_F(Documents, KnowWhereACharacterOfAScalarIs) {
    parse("- abc\n- 'abc'\n- \"\\x61bc\"");
    EXPECT_EQ(item_place_at(root->items[0], 2).column, 5U);
    EXPECT_EQ(item_place_at(root->items[1], 2).column, 6U);
    EXPECT_EQ(item_place_at(root->items[2], 2).column, 3U) << "escapes leave only the start known";
}

TEST_F(Documents, ReadAlikeInEveryEncoding) {
    const std::string text = "a\n\xf0\x9f\x98\x80\n";
    for (const std::string &saved :
         {text, "\xef\xbb\xbf" + text, "a\r\n\xf0\x9f\x98\x80\r"s,
          "\xff\xfe\x61\0\r\0\n\0\x3d\xd8\0\xde\n\0"s, "\xfe\xff\0a\0\n\xd8\x3d\xde\0\0\n"s})
        EXPECT_EQ(normalised(saved), text);
    for (const std::string &units : {"a\0b"s, "a\0\x3d\xd8"s, "a\0\0\xde"s, "\x3d\xd8z\0"s})
        EXPECT_EQ(normalised("\xff\xfe" + units), "it is malformed UTF-16; save it as UTF-8");
    for (const std::string &saved : {"ab\0"s, "a\0\n\0"s, "\0a\0\n"s})
        EXPECT_NE(normalised(saved).find("UTF-16 with no byte order mark"), std::string::npos);
    EXPECT_EQ(normalised("\xff\xfe\x1b\0[\0m\0"s), "\x1b[m") << "a log keeps its colour codes";
    EXPECT_EQ(normalised(""), "");
}

TEST(Utf8, IsHeldToItsShortestForms) {
    EXPECT_TRUE(utf8_is_valid("a\xc2\x80\xe2\x82\xac\xf4\x8f\xbf\xbf"));
    for (const char *text : {"\x80", "\xc0\xaf", "\xe2\x82", "\xed\xa0\x80", "\xf4\x90\x80\x80"})
        EXPECT_FALSE(utf8_is_valid(text));
}

TEST(Utf8, IsEscapedForMessages) {
    EXPECT_STREQ(utf8_escaped("a\u00a0\n\t\xff\U0001f680z", SIZE_MAX).text,
                 R"(a\u00a0\n\u0009\xff\U0001f680z)");
    EXPECT_STREQ(utf8_escaped("a\u2013bc", 2).text, R"(a\u2013)");
    std::string rockets;
    for (int i = 0; i < 100; i++) rockets += "\U0001f680";
    const std::string cut = utf8_escaped(rockets.c_str(), SIZE_MAX).text;
    EXPECT_EQ(cut.substr(cut.size() - 13), R"(\U0001f680...)");
}

using Files = PoolTest;

TEST_F(Files, AreReplacedThroughLinksAndKeepTheirMode) {
    const std::string file = write("file", "old"), link = path("link");
    ASSERT_EQ(chmod(file.c_str(), 0640), 0);
    ASSERT_EQ(symlink("file", link.c_str()), 0);
    ASSERT_OK(file_replace(link.c_str(), bytes_of("new")));
    EXPECT_EQ(read_file(file), "new");
    struct stat before = {}, after = {};
    stat(file.c_str(), &before);
    EXPECT_EQ(before.st_mode & 0777, 0640U);
    ASSERT_OK(file_replace(file.c_str(), bytes_of("new")));
    stat(file.c_str(), &after);
    EXPECT_EQ(after.st_ino, before.st_ino) << "the same bytes need no new file";
    const char **names;
    size_t count;
    ASSERT_OK(directory_list(&pool, directory.c_str(), &names, &count));
    EXPECT_EQ(count, 2U);
}
