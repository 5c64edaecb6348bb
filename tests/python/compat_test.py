"""PyTorch's private names: each has a case, none is spelt outside _compat, and a release that
lacks one is refused clearly. The cases also run on a GPU, from tests/gpu."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("compat_cases", "distributed_compat_cases", "draw_compat_cases")
from compat_cases import *  # noqa: E402, F403
from distributed_compat_cases import *  # noqa: E402, F403
from draw_compat_cases import *  # noqa: E402, F403

ADAPTER = Path("python/megaaot/torch").absolute()
COMPAT = ADAPTER / "_compat"


@pytest.fixture(scope="session")
def adapter():
    """With no simulated GPU, which would replace some of the very names that are tested."""
    os.environ["MEGAAOT_ON_MISS"] = "error"
    sys.path.insert(0, str(ADAPTER.parents[1]))
    importlib.import_module("megaaot.torch")
    return sys.modules["megaaot"]


def defined_in(nodes):
    """The names that these nodes themselves define or assign."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if alias.asname == alias.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for part in ast.walk(ast.Tuple(getattr(node, "targets", None) or [node.target])):
                if isinstance(getattr(part, "ctx", None), ast.Store):
                    yield getattr(part, "id", None) or getattr(part, "attr", "_")


@pytest.mark.parametrize(
    "file", sorted({*COMPAT.glob("*.py")} - {COMPAT / "release.py"}), ids=lambda file: file.name
)
def test_every_entry_has_a_case(file):
    cases = ast.parse("".join(map(Path.read_text, Path("tests/python").glob("*compat_cases.py"))))
    used = {ast.unparse(node) for node in ast.walk(cases) if isinstance(node, ast.Attribute)}
    fixture = "compat" if file.stem == "__init__" else file.stem
    types = {"HookTable", "Function", "Operands", "Kernel", "Handler", "Place"}
    entries = {name for name in defined_in(ast.parse(file.read_text()).body) if name[0] != "_"}
    assert entries
    assert {name for name in entries - types if f"{fixture}.{name}" not in used} == set()


# The names with an underscore that the adapter uses, and that aren't PyTorch's.
NOT_PYTORCHS = {
    *("_replace", "_fields", "_make", "_asdict", "_getframe", "_data", "_get_dump", "_abc_impl"),
    *("_local", "_path_normpath", "_frozen_importlib", "_py_warnings", "_common", "_pytest"),
    *("_distutils_hack", "_megaaot_rates", "_names", "_share", "_ms", "_NONE", "_KW"),
    *("_randbelow", "_megaaot_call", "_native", "_errors", "_list"),
}
PRIVATE = re.compile(r"(?:^|[./:])(_[A-Za-z]\w*)")
PATCHERS = ("setattr", "delattr", "type.__setattr__", "vars", "mock.patch.object")


def private_uses(source, package_names=frozenset()):
    """The lines that spell a private name which is neither Python's nor the adapter's own, or that
    assign to a part of PyTorch. An attribute of `self` may come from anywhere in the package."""
    tree = ast.parse(source)
    nodes, roots = list(ast.walk(tree)), set()
    for node in (one for one in nodes if isinstance(one, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path.split(".")[0] == "torch":
                roots.add(alias.asname or alias.name.split(".")[0])
                yield from [node.lineno] if PRIVATE.search(path) else []

    def is_pytorchs(node):
        text = ast.unparse(node)
        return re.match(r"\w*", text)[0] in roots or text.startswith("sys.modules['torch")

    own = {*defined_in(nodes)}
    for node in nodes:
        names, is_patch = set(), False
        if isinstance(node, ast.Attribute):
            is_self = ast.unparse(node.value) in ("self", "cls")
            known = set() if is_pytorchs(node) else own | package_names if is_self else own
            names = {*PRIVATE.findall(node.attr)} - known
            is_patch = is_pytorchs(node) and not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = set() if " " in node.value else {*PRIVATE.findall(node.value)}
        elif isinstance(node, ast.keyword):
            names = {*PRIVATE.findall(node.arg or "")}
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in PATCHERS and node.args:
            is_patch = is_pytorchs(node.args[0])
        if is_patch or names - NOT_PYTORCHS:
            yield node.lineno


def test_no_private_name_or_patch_is_outside_compat():
    sources = {f: f.read_text() for f in ADAPTER.rglob("*.py") if COMPAT not in f.parents}
    names = {name for text in sources.values() for name in defined_in(ast.walk(ast.parse(text)))}
    found = [
        f"{file.relative_to(ADAPTER)}:{line}: {text.splitlines()[line - 1].strip()}"
        for file, text in sources.items()
        for line in private_uses(text, names)
    ]
    assert len(sources) > 30 and not found, "\n".join(found)


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.Generator",
        "def _lazy_clone(): torch._lazy_clone",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._ops import OpOverload",
        "module._parameters",
        "self._orig_mod",
        "getattr(optimizer, '_opt_called')",
        "sys.modules.get('torch._inductor.config')",
        "f'_global{kind}'",
        "vars(optimizer).update(_opt_called=True)",
        "torch.library.Library.impl = None",
        "from torch import distributed as dist; setattr(dist.ProcessGroup, name, None)",
        "vars(sys.modules['torch.optim.sgd'])['sgd'] = None",
    ],
)
def test_the_scan_finds(line):
    assert {*private_uses(f"import torch\n{line}")} == {2}


USE = """
import sys, torch
{change}
import megaaot.torch
assert not {{"torch._dynamo", "torch._inductor", "megaaot.torch._compat.dynamo"}} & {{*sys.modules}}
model = torch.nn.Linear(1, 1)
for make in (
    lambda: megaaot.torch.step(model.forward, name="a", state={{"model": model}}),
    lambda: megaaot.torch.block(model),
):
    try:
        print(make()(torch.ones(1)).shape)
    except megaaot.MachineError as error:
        print(error)
"""


def use_step_and_block(change, **variables):
    env = os.environ | {"PYTHONPATH": str(ADAPTER.parents[1]), "MEGAAOT_ON_MISS": "error"}
    command = [sys.executable, "-B", "-c", USE.format(change=change)]
    return subprocess.check_output(command, env=env | variables, text=True).splitlines()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("torch.__version__ = '2.8.0+cu128'", "PyTorch 2.8.0+cu128, which is too old"),
        ("del torch._C._is_cow_tensor", "which has no torch._C._is_cow_tensor"),
    ],
)
def test_an_unsupported_release_is_refused_with_those_that_work(change, reason):
    lines = use_step_and_block(change)
    assert len(lines) == 2
    assert all(reason in line and "from 2.9 to 2.16" in line for line in lines)


def test_an_unsupported_release_runs_plainly_when_disabled():
    change = "torch.__version__ = '2.8.0'; del torch._C._get_fp32_precision_getter"
    assert use_step_and_block(change, MEGAAOT_DISABLE="1") == ["torch.Size([1])"] * 2


@pytest.mark.parametrize("version", ["2.9.0a0+git1234567", "2.10.0", "2.16.0+cu132", "3.0.0"])
def test_a_later_release_is_accepted(adapter, monkeypatch, version):
    monkeypatch.setattr("torch.__version__", version)
    adapter.torch._compat.release.check()


def test_a_name_of_dynamos_that_is_missing_is_named(adapter, dynamo, monkeypatch):
    monkeypatch.delattr("torch._dynamo.utils.ExactWeakKeyDictionary")
    with pytest.raises(
        adapter.MachineError, match=r"no torch._dynamo.utils.Exact.* from 2.9 to 2.16"
    ):
        dynamo.code_table()
