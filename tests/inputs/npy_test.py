"""Arrays as NumPy saves them reach the device as the same numbers."""

import numpy as np
import pytest

MANIFEST = """name: arrays
buffers: {{input: {{x: "{0}[2, 3, 4]"}}, output: {{y: "{0}[2, 3, 4]"}}}}
graphs: {{step: [copy: "in x, out y"]}}
"""


@pytest.mark.parametrize(("name", "code"), [("f16", "f2"), ("i64", "i8"), ("c64", "c8")])
def test_in_either_byte_order_and_memory_order(megaaot, name, code):
    megaaot.env["LD_LIBRARY_PATH"] = megaaot.top / "tests/fake"
    (megaaot.directory / "m.yaml").write_text(MANIFEST.format(name))
    megaaot("build", "m.yaml")
    array = (np.arange(24).reshape(2, 3, 4) * (3 + 5j if name == "c64" else 3)).astype(code)
    for byte_order, memory_order in ("<C", "<F", ">C", ">F"):
        np.save(megaaot.directory / "my x.npy", array.astype(byte_order + code, order=memory_order))
        megaaot("run", "arrays.lock", "--in", "x=my x.npy", "--out", "y=y.npy")
        np.testing.assert_array_equal(np.load(megaaot.directory / "y.npy"), array)
        (megaaot.directory / "y.npy").unlink()
