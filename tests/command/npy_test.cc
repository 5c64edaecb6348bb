#include <vector>

#include "tests/support/support.h"

extern "C" {
#include "tools/command/run/npy.h"
}

using namespace std::string_literals;

static std::string npy(const std::string &type, const std::string &shape, const std::string &data,
                       const std::string &fortran = "False", char version = 1) {
    const std::string header =
        "{'descr': '" + type + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
    return "\x93NUMPY"s + version + '\0' + static_cast<char>(header.size()) +
           std::string(version == 1 ? 1 : 3, '\0') + header + data;
}

// The tensor starts as i16[2, 3], so each pair of letters is an element.
class Npy : public PoolTest {
protected:
    Npy() {
        tensor.name = "x";
        tensor.type = "i16";
        tensor.rank = 2;
        tensor.shape = shape;
        tensor.strides = strides;
    }
    Status decode(const std::string &file) {
        const std::vector<uint8_t> exact(file.begin(), file.end());
        return npy_decode(&pool, {exact.data(), exact.size()}, &tensor,
                          reinterpret_cast<uint8_t *>(image.data()));
    }
    std::string decoded(const std::string &file) {
        image.assign(image.size(), '.');
        return decode(file) ? failure_message() : image;
    }
    int64_t shape[2] = {2, 3}, strides[2] = {3, 1};
    megaaot_tensor tensor = {};
    const std::string data = "aAbBcCdDeEfF";
    std::string image = data;
};

TEST_F(Npy, ConvertsByteOrderAndMemoryOrder) {
    EXPECT_EQ(decoded(npy("<i2", "(2, 3)", data)), data);
    EXPECT_EQ(decoded(npy("<i2", "(1L, 2L, 3L)", data, "False", 2)), data);
    EXPECT_EQ(decoded(npy(">i2", "(2, 3)", "AaBbCcDdEeFf")), data);
    EXPECT_EQ(decoded(npy("<i2", "(2, 3)", "aAdDbBeEcCfF", "True")), data);
    image.resize(14);
    strides[0] = 4;
    EXPECT_EQ(decoded(npy("<i2", "(2, 3)", data)), "aAbBcC..dDeEfF");
}

TEST_F(Npy, SwapsEachHalfOfAComplexNumber) {
    tensor.type = "c64";
    tensor.rank = 0;
    image.resize(8);
    EXPECT_EQ(decoded(npy(">c8", "()", "dcbahgfe")), "abcdefgh");
}

TEST_F(Npy, RefusesAnotherTypeOrShape) {
    EXPECT_EQ(decoded(npy("<f8", "(2, 3)", data)),
              "it holds float64, and 'x' is i16; save it with .astype(\"int16\")");
    for (const char *other : {"(3, 2)", "(6,)", "(2, 3, 2)", "()"})
        EXPECT_FAILURE(decode(npy("<i2", other, data)), STATUS_INVALID,
                       "the shape "s + other + ", and 'x' has (2, 3)");
    tensor.type = "bf16";
    EXPECT_FAILURE(decode(npy("<f2", "(2, 3)", data)), STATUS_INVALID, ".view(\"uint16\")");
    EXPECT_EQ(decoded(npy("<V2", "(2, 3)", data)), data);
}

TEST_F(Npy, RefusesAFileThatIsCutShortOrDamaged) {
    const std::string whole = npy("<i2", "(2, 3)", data);
    for (size_t size = 0; size < whole.size(); size++)
        EXPECT_EQ(decode(whole.substr(0, size)), STATUS_INVALID) << size;
    EXPECT_FAILURE(decode(whole + "x"), STATUS_INVALID, "13 bytes of data, and its shape needs 12");
    for (size_t at = 0; at < whole.size() - data.size(); at++) {
        for (char byte : "\0'(),9\xff"s) {
            const std::string result = decoded(std::string(whole).replace(at, 1, 1, byte));
            EXPECT_TRUE(result == data || result.rfind("it ", 0) == 0) << result;
        }
    }
}

TEST_F(Npy, WritesAnAlignedFileInRowOrder) {
    Bytes file;
    strides[0] = 1;
    strides[1] = 2;
    const std::string by_columns = "aAdDbBeEcCfF";
    ASSERT_OK(npy_encode(&pool, &tensor, bytes_of(by_columns).data, &file));
    std::string header = "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 3)}";
    header.resize(117, ' ');
    EXPECT_EQ(string_of(file), "\x93NUMPY\1\0\x76\0"s + header + "\n" + data);
}
