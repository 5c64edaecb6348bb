// Finding the files that a source can reach.
#include <unistd.h>

#include <map>
#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "aot/compile/sources.h"
}

class Scanning : public PoolTest {
protected:
    std::string found(const char *text, MentionKind kind = MENTION_HEADER) {
        Mention *mentions = nullptr;
        size_t count = 0;
        EXPECT_OK(scan_source(&pool, text, &mentions, &count));
        std::string names;
        for (size_t i = 0; i < count; i++)
            if (mentions[i].kind == kind)
                names += (names.empty() ? "" : " ") + std::string(mentions[i].name);
        return names;
    }
};

TEST_F(Scanning, FindsEveryFormOfInclude) {
    for (const char *text :
         {"#include \"a.h\"", "  #  include<a.h> // b.h", "/* c */ # /* c */ include /* c */ <a.h>",
          "#include \\\n <a.h>", "#if 0\n#include <a.h>\n#endif", "#if __has_include ( <a.h> )",
          "#if 0\nit's prose\n#endif\n#include <a.h>",
          "int n = 1'000; char c = '\"';\n#include <a.h>",
          "auto s = \"/*\";\n#include <a.h>\n// */", "auto s = R\"x()\" /*)x\";\n#include <a.h>",
          "%:include <a.h>"})
        EXPECT_EQ(found(text), "a.h") << text;
}

TEST_F(Scanning, SkipsCommentsAndStrings) {
    for (const char *text :
         {"// #include <a.h>", "// \\\n#include <a.h>", "/*\n#include <a.h>\n*/",
          "/*\n#include <a.h>", "auto s = u8R\"(\n#include <a.h>\n)\";", "\"\\\n#include <a.h>\"",
          "x #include <a.h>", "#included <a.h>", "#include <a.h", "#include \"\"", "#include"})
        EXPECT_EQ(found(text), "") << text;
}

TEST_F(Scanning, FindsKernelsNames) {
    EXPECT_EQ(found("template <int N> __global__ void __launch_bounds__(32) a(int);\n"
                    "__device__ void b();\nextern \"C\" __global__ void\nc () {}",
                    MENTION_KERNEL),
              "a c");
}

using Texts = std::map<std::string, std::string>;

class Reading : public PoolTest {
protected:
    Status read(const std::string &source, const std::vector<std::string> &folders = {}) {
        const char *toolkit_include = pool_string(&pool, path("toolkit").c_str());
        Toolkit toolkit = {};
        toolkit.files.include = &toolkit_include;
        toolkit.files.include_count = 1;
        SourceReader reader = {};
        reader.pool = &pool;
        reader.toolkit = &toolkit;
        std::vector<const char *> include(folders.size());
        for (size_t i = 0; i < folders.size(); i++)
            include[i] = pool_string(&pool, path(folders[i]).c_str());
        const Sources *sources;
        TRY(sources_read(&reader, {path(source).c_str(), include.data(), include.size(), nullptr},
                         &sources));
        texts.clear();
        for (size_t i = 0; i < sources->count; i++) texts[sources->names[i]] = sources->texts[i];
        digest = digest_hex(sources->digest).text;
        return STATUS_OK;
    }
    Texts texts;
    std::string digest;
};

TEST_F(Reading, KeepsHeadersOfOneNameApart) {
    write("k.cu", "#include \"a/x.h\"\n#include <x.h>\n#include \"util.h\"");
    write("a/x.h", "#include \"util.h\"");
    write("a/util.h", "A");
    write("b/x.h", "#include \"util.h\"");
    write("b/util.h", "B");
    write("util.h", "top");
    ASSERT_OK(read("k.cu", {"b"}));
    EXPECT_EQ(texts,
              (Texts{{"k.cu", "#include \"./a/x.h\"\n#include \"./x.h\"\n#include \"./util.h\""},
                     {"./a/x.h", "#include \"./a/util.h\""},
                     {"./a/util.h", "A"},
                     {"./x.h", "#include \"./util.h~2\""},
                     {"./util.h~2", "B"},
                     {"./util.h", "top"}}));
}

TEST_F(Reading, SearchesBesideThenIncludeThenTheToolkit) {
    write("k.cu", "#include \"a.h\"\n#include <b.h>\n#include \"c.h\"\n#include <absent.h>");
    for (const char *file :
         {"a.h", "b.h", "one/a.h", "one/b.h", "two/b.h", "toolkit/b.h", "toolkit/c.h"})
        write(file, file);
    ASSERT_OK(read("k.cu", {"one", "two"}));
    texts.erase("k.cu");
    EXPECT_EQ(texts, (Texts{{"./a.h", "a.h"}, {"./b.h", "one/b.h"}, {"c.h", "toolkit/c.h"}}));
}

TEST_F(Reading, GivesAFileOneNameByAnyPath) {
    write("src/k.cu",
          "#include \"../lib/./a.h\"\n#include \"link.h\"\n#include \"linked/../top.h\"");
    write("lib/a.h", "a header");
    write("top.h", "beside the link's target");
    write("src/top.h", "beside the link");
    ASSERT_EQ(symlink("../lib/a.h", path("src/link.h").c_str()), 0);
    ASSERT_EQ(symlink("../lib", path("src/linked").c_str()), 0);
    ASSERT_OK(read("src/k.cu"));
    EXPECT_EQ(texts, (Texts{{"k.cu", "#include \"./../lib/a.h\"\n#include \"./../lib/a.h\"\n"
                                     "#include \"./top.h\""},
                            {"./../lib/a.h", "a header"},
                            {"./top.h", "beside the link's target"}}));
}

TEST_F(Reading, FollowsMacrosThatNameAHeader) {
    write("k.cu", "#include \"m.h\"\n#include PLAIN\n#include PICK(b)");
    write("m.h", "#define PLAIN \"a.h\"\n#define PICK(name) <lib/name.h>");
    write("a.h", "A");
    write("toolkit/lib/b.h", "B");
    ASSERT_OK(read("k.cu"));
    EXPECT_EQ(texts["a.h"], "#include \"./a.h\"\n");
    EXPECT_EQ(texts["./a.h"], "A");
    EXPECT_EQ(texts["lib/b.h"], "B");
}

TEST_F(Reading, FollowsMacrosInsideAHeadersName) {
    write("k.cu", "#include <config.h>\n#define H <ROOT/a.h>\n#include H");
    write("toolkit/config.h", "#define SYSTEM gpu\n#define SYSTEM cpu // or this\n"
                              "#define ROOT lib/SYSTEM\n#define lib lib");
    for (const std::string system : {"gpu", "cpu", "other"})
        write("toolkit/lib/" + system + "/a.h", system);
    ASSERT_OK(read("k.cu"));
    EXPECT_EQ(texts.count("lib/other/a.h"), 0U);
    EXPECT_EQ(texts["lib/gpu/a.h"], "gpu");
    EXPECT_EQ(texts["lib/cpu/a.h"], "cpu");
}

TEST_F(Reading, RefusesIncludesThatItCannotFollow) {
    for (const char *text : {"#include FROM_THE_OPTIONS", "#include_next <a.h>",
                             "#inc\\\nlude <a.h>", "#include <a\\\n.h>"}) {
        write("k.cu", text);
        ASSERT_OK(read("k.cu"));
        EXPECT_EQ(texts["k.cu"].rfind("#error megaaot cannot tell which file", 0), 0U) << text;
    }
    write("k.cu", "#define H \"" + write("a.h", "") + "\"\n#include H");
    EXPECT_FAILURE(read("k.cu"), STATUS_INVALID, "by its absolute path");
    write("k.cu", "#define H \"a.h\"\n#include H\n#include \"sub/b.h\"");
    write("sub/b.h", "#include H");
    write("sub/a.h", "");
    EXPECT_FAILURE(read("k.cu"), STATUS_INVALID, "names two different files");
}

TEST_F(Reading, DigestsContentsAndNotPlacesOrLineEnds) {
    write("one/k.cu", "#include \"a.h\"\n");
    write("one/a.h", "int a;\n");
    write("two/deep/k.cu", "\xef\xbb\xbf#include \"" + write("two/a.h", "int a;\r\n") + "\"\r\n");
    ASSERT_OK(read("one/k.cu"));
    const std::string first = digest;
    ASSERT_OK(read("two/deep/k.cu"));
    EXPECT_EQ(digest, first);
    write("two/a.h", "int b;\n");
    ASSERT_OK(read("two/deep/k.cu"));
    EXPECT_NE(digest, first);
}
