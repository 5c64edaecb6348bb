"""The Python binding says what the headers say, and passes on what the library knows."""

import ctypes
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARY = Path("aot/record/libmegaaot_aot.so")
PROMISES = Path("tests/promises/promises.txt").read_text()

sys.path.insert(0, "python")
declarations = importlib.import_module("megaaot._native.declarations")


def test_the_declarations_are_those_of_todays_headers():
    command = [sys.executable, "python/declare.py", f"{os.environ['MEGAAOT_TOOLKIT']}/bin/gcc"]
    assert Path(declarations.__file__).read_text() == subprocess.check_output(command, text=True), (
        "run `./dev bazel run //tests/promises:update`"
    )


def test_they_have_every_function_and_the_compilers_offsets():
    functions = dict(re.findall(r"^function (\w+) \((.*)\) returns", PROMISES, re.MULTILINE))
    counts = {name: 0 if one == "void" else one.count(",") + 1 for name, one in functions.items()}
    assert {name: len(types) - 1 for name, types in declarations.FUNCTIONS.items()} == counts
    members = re.findall(r"^member (\w+) .*?(\w+)(?:\[\d+\])? at (\d+)$", PROMISES, re.MULTILINE)
    assert members
    for struct, member, offset in members:
        assert getattr(getattr(declarations, struct), member).offset == int(offset)


@pytest.fixture(scope="module")
def handles():
    if b"libasan" in LIBRARY.read_bytes():
        pytest.skip("Python can't open a library that is built with ASan")
    driver, context = ctypes.CDLL(os.path.abspath("tests/fake/libcuda.so.1")), ctypes.c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    os.environ["MEGAAOT_LIBRARY"] = str(LIBRARY.absolute())
    return importlib.import_module("megaaot._native.handles")


def new_arena(handles, slot):
    return handles.Arena([handles.Layout("w", "parameter", "f32", (4,), (1,))], slot)


def test_the_address_map_says_where_arenas_are(handles):
    known = handles.address_map()
    for slot in known.slots:
        address = new_arena(handles, slot).layouts[0].address
        assert address == known.arenas.start + 2 * slot * known.area_bytes
        assert known.state_at(address + 8) == range(address, address + known.area_bytes)
    assert not known.state_at(known.constants.start)
    with pytest.raises(handles.Error, match="there is no arena slot"):
        new_arena(handles, len(known.slots))


@pytest.mark.parametrize(
    ("option", "value", "kind", "is_from_cache"),
    [
        ("graphs", "whole", "MissError", True),
        ("cache", "/dev/null/cache", "MachineError", True),
        ("graphs", "some", "UsageError", False),
    ],
)
def test_an_error_says_whether_it_is_from_a_cache(
    handles, tmp_path, option, value, kind, is_from_cache
):
    request = handles.Request("step", b"source", new_arena(handles, None), {}, {})
    request.set_option("cache", str(tmp_path))
    request.set_option(option, value)
    with pytest.raises(handles.Error) as raised:
        handles.Bundle(request)
    assert (type(raised.value).__name__, raised.value.is_from_cache) == (kind, is_from_cache)


def test_a_communicator_takes_its_id_as_bytes(handles):
    handles.Communicator(bytes(handles.Communicator.ID_BYTES), 0, 1).check()
