"""A Triton kernel's signature and defines, and launches that are checked against them."""

import json
import textwrap

import pytest


@pytest.mark.parametrize(
    ("file", "old", "new", "code", "message"),
    [
        ("m.yaml", ', i32"', '"', 2, "2 types for the parameters ['x', 'y', 'columns']"),
        ("m.yaml", "{BLOCK: 256}", "{}", 2, "give its constexpr BLOCK under `defines`"),
        ("m.yaml", "{BLOCK: 256}", "{BLOCK: tl.bf16}", 2, "Triton has no tl.bf16"),
        ("m.yaml", "num-warps", "num-ctas", 2, "num_ctas is not an option"),
        ("m.yaml", "*fp32:16, i32", "*f32, i32", 2, "'*f32' is not a type like"),
        ("m.yaml", ', i32"', ', i32:16"', 2, "a multiple of 16"),
        ("m.yaml", "i32 250", "f32 250", 2, "is an integer, and this is a float"),
        ("m.yaml", "block: 256", "block: 128", 2, "compiled for a block of 256, 1, 1"),
        ("stable.py", "tl.max(row)", "tl.max(rows)", 1, "rows is not defined"),
    ],
)
def test_a_mistake(rows, file, old, new, code, message):
    rows.edit(file, old, new)
    assert message in rows.refusal(code)


def test_a_define_can_be_a_type(project):
    body = "tl.static_assert(KIND == tl.bfloat16)\n    tl.store(y, tl.load(y).to(KIND))"
    project.module("k.py", f"@triton.jit\ndef k(y, KIND: tl.constexpr):\n    {body}")
    revisions = set()
    for text in ("tl.bfloat16", "'tl.bfloat16'"):
        project.manifest(defines={"KIND": text})
        revisions.add(project.build()["revision"])
    assert len(revisions) == 1


def kernel(project, body, top=""):
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    project.module("k.py", f"{textwrap.dedent(top)}\n@triton.jit\ndef k(a, b, n):\n{lines}")


def launch(project, first, second, signature="*fp32, *fp32, i32"):
    project.manifest(f"{first}, {second}, i32 4", signature=signature)


def test_a_tensor_must_have_the_type_that_a_parameter_points_to(project):
    kernel(project, "tl.store(b, tl.load(a))")
    launch(project, "in half", "out y")
    assert "points to f32, and 'half' is f16" in project.refusal()
    launch(project, "in half as f32", "out y")
    project.build()
    for fitting in ("*fp16", "*u8"):
        launch(project, "in half", "out y", f"{fitting}, *fp32, i32")
        project.build()


# Each reads through `a` alone, and writes through `b` alone.
COPIES = {
    "loops": """
        if n == 3:
            return
        for _ in range(n):
            tl.store(b, tl.load(a))
            a, b = a + n, b + n
        while tl.load(a) > 0:
            a, b = a + 1, b + 1
            tl.store(b, 1.0)""",
    "atomic": "tl.atomic_add(b + tl.load(a).to(tl.int32) + tl.arange(0, 4)[:, None], 1.0)",
    "cast": "tl.store((b.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), tl.load(a))",
    "call": "move(b, a)",
    "descriptor": """
        source = tl.make_tensor_descriptor(a, [n, 16], [16, 1], [4, 16])
        target = tl.make_tensor_descriptor(b, [n, 16], [16, 1], [4, 16])
        target.store([0, 0], source.load([0, 0]))""",
}
MOVE = "@triton.jit(noinline=True)\ndef move(to, source):\n    tl.store(to, tl.load(source))"


@pytest.mark.parametrize("name", COPIES)
def test_a_direction_that_the_kernel_contradicts_is_refused(project, name):
    """Before sm_90, descriptors need no allocator."""
    kernel(project, COPIES[name], MOVE)
    launch(project, "in x", "out y")
    project.build("--arch=sm_80")
    for first, second, message in [
        ("out x", "out y", "is only read, so it can't write 'x'"),
        ("in x", "in y", "is written, and 'y' is marked `in`"),
    ]:
        launch(project, first, second)
        assert message in project.megaaot("build", "m.yaml", "--arch=sm_80", code=2).stderr


ASSEMBLY = """tl.inline_asm_elementwise("st.global.u32 [$1], 0; mov.u32 $0, 0;", "=r,l", [a], \
tl.int32, False, 1)"""


@pytest.mark.parametrize(
    ("body", "is_ordered"),
    [
        ("tl.load(a, volatile=True)", False),
        ("tl.store(tl.where(n > 0, a, b), 1.0)", True),
        (ASSEMBLY, True),
    ],
)
def test_a_kernel_that_may_write_what_is_marked_in_is_ordered_as_a_writer(
    project, body, is_ordered
):
    kernel(project, body)
    launch(project, "in x", "inout y")
    manifest = json.loads((project.directory / "m.yaml").read_text())
    steps = manifest["graphs"]["step"]
    steps.append(steps[0] | {"launch": "k(in x, inout half as f32, i32 4)"})
    project.write("m.yaml", json.dumps(manifest))
    (built,) = project.build()["bundles"]
    (graph,) = project.megaaot.json("inspect", built["key"])["bundles"][0]["graphs"]
    assert bool(graph["edges"]) == is_ordered


LOOP = """
    total = {}
    for j in range(n):
        total += tl.load(a + j)
    tl.store(b, total)
"""
DOT = """
    at = tl.arange(0, 16)[:, None] * 0 + tl.arange(0, 16)[None, :]
    tl.store(b + at, tl.dot(tl.load(a + at), tl.load(a + at), tl.load(b + at)))
"""


@pytest.mark.parametrize(
    ("body", "mark", "is_zeroed"),
    [
        ("tl.atomic_add(b, tl.load(a))", "out", False),
        ("tl.store(b, tl.load(b, n > 0) + tl.load(a), n > 0)", "out", False),
        ("tl.store(b, tl.load(b, n > 0, 0.0) + tl.load(a))", "out", True),
        (LOOP.format("tl.load(b)"), "out", False),
        (LOOP.format("tl.load(a)"), "out", True),
        (DOT, "out", False),
        ("tl.atomic_xchg(b, tl.load(a))", "out", True),
        ("tl.store(b, tl.load(a))", "inout", True),
    ],
)
def test_the_kernel_tells_whether_a_gradient_starts_afresh(project, body, mark, is_zeroed):
    kernel(project, body)
    launch(project, "in x", f"{mark} y")
    manifest = json.loads((project.directory / "m.yaml").read_text())
    manifest["gradients"] = {"model": {"tensors": "y"}}
    manifest["graphs"]["step"] += [{"sync": "model"}, {"copy": "in y, out x"}]
    project.write("m.yaml", json.dumps(manifest))
    if is_zeroed:
        project.build()
    else:
        assert "never zeroed between updates" in project.refusal()
