"""A manifest's mesh, all-to-alls, messages and premultiplied sums."""

import json

import pytest
from helpers import write

from tests.gpu.mesh import check_mesh
from tests.gpu.ranks import run_ranks

MESH = [{"data": 2}, {"tensor": 2}]


def manifest(directory, step, **rest):
    program = {
        "name": "m",
        "dims": {"world_size": 4},
        "mesh": MESH,
        "buffers": {"state": {"p": "f32[8]", "q": "f32[8]", "odd": "f32[6]", "whole": "i32[8]"}},
        "graphs": {"step": step if isinstance(step, list) else [step]},
    }
    program = {key: value for key, value in (program | rest).items() if value is not None}
    return write(directory / "m.json", json.dumps(program))


def test_every_step_gives_each_rank_its_part(megaaot):
    megaaot("build", megaaot.top / "tests/promises/golden/mesh/mesh.yaml", "--lock=mesh.lock")
    megaaot.env["LD_LIBRARY_PATH"] = str(megaaot.top / "tests/fake")
    check_mesh(run_ranks, megaaot, "mesh.lock")


def test_gradients_are_reduced_along_an_axis(megaaot, tmp_path):
    steps = [{"copy": "in q, out p"}, {"sync": "g"}, {"all_reduce": "inout p", "along": "tensor"}]
    gradients = {"g": {"tensors": "p", "along": "data"}}
    megaaot("build", manifest(tmp_path, steps, gradients=gradients, dims=None))
    nodes = megaaot.json("inspect", "m.lock")["bundles"][0]["graphs"][0]["nodes"]
    assert [node["collective"]["group"] for node in nodes if "collective" in node] == [
        {"name": "data", "mesh_ranks": 4, "axes": [{"size": 2, "stride": 2}]},
        {"name": "tensor", "mesh_ranks": 4, "axes": [{"size": 2, "stride": 1}]},
    ]
    steps[2]["along"] = "data"
    error = megaaot("build", manifest(tmp_path, steps, gradients=gradients), code=2).stderr
    assert "already reduces 'p' over these ranks" in error


SUM, SWAP = {"all_reduce": "inout p"}, {"all_to_all": "in p, out q"}
PASS, SCALED = {"send_receive": "in p, out q"}, SUM | {"reduction": "premultiplied_sum"}


def test_every_key_is_in_the_revision(megaaot, tmp_path):
    steps = [SUM, SWAP, *(SUM | {"along": axes} for axes in ("data", "tensor", "data, tensor"))]
    steps += [SCALED | {"factor": factor} for factor in (1, 2)]
    counts = [(2, 2), ("1 + 1", 2), (2, "1 + 1")]
    steps += [SWAP | {"send_counts": send, "receive_counts": back} for send, back in counts]
    steps += [PASS | {key: peers} for key in ("peers", "shifts") for peers in ("1, 1", "1, 3")]
    cases = [(step, MESH) for step in steps] + [(steps[2], [{"data": 4}, {"tensor": 1}])]
    revisions = {
        megaaot.json("build", manifest(tmp_path, step, mesh=mesh))["revision"]
        for step, mesh in cases
    }
    assert len(revisions) == len(cases)


@pytest.mark.parametrize(
    ("step", "rest", "message"),
    [
        (SUM, {"mesh": {"data": 4}}, "mesh lists from 1 to 8 axes"),
        (SUM, {"mesh": ["data"]}, "an axis of the mesh is a name and a size"),
        (SUM, {"mesh": [{"data": 2}, {"data": 2}]}, "two axes named 'data'"),
        (SUM | {"along": "data"}, {"mesh": None}, "and there is none; add one"),
        (SUM | {"along": "date"}, {}, "'data'"),
        (SUM | {"along": "data, data"}, {}, "along names 'data' twice"),
        (SUM | {"along": "data"}, {"mesh": [{"data": 0}]}, "data is 0"),
        (SUM | {"along": "data"}, {"mesh": [{"data": 3}]}, "has 3 ranks, and world_size is 4"),
        ({"broadcast": "inout p", "along": "data", "root": 2}, {}, "must be from 0 to 1"),
        (SCALED, {}, "go together; give both"),
        (SUM | {"factor": 2}, {}, "go together; give both"),
        (SCALED | {"all_reduce": "inout whole", "factor": 2}, {}, "can't be of i32"),
        ({"all_to_all": "inout p"}, {}, "all_to_all takes `in a, out b`"),
        (SWAP, {"dims": None}, "add the dim world_size"),
        ({"all_to_all": "in odd, out q[0:6]"}, {}, "6 elements don't make 4 equal pieces"),
        (SWAP | {"send_counts": 2}, {}, "give both send_counts and receive_counts"),
        (SWAP | {"send_counts": "peer", "receive_counts": 2}, {}, "add up to the 8 elements"),
        (PASS, {}, "needs either `peers` or `shifts`"),
        (PASS | {"peers": 1}, {}, "peers has 1, for 2 tensors"),
        (PASS | {"peers": "1, 4"}, {}, "a peer is 4"),
        ({"send_receive": "inout p", "peers": 1}, {}, "takes only `in a` to send"),
        ({"send_receive": "in p, out p[4:8]", "peers": "1, 1"}, {}, "writes over part of"),
        ({"send_receive": "in p, out whole", "peers": "1, 1"}, {}, "converts nothing"),
    ],
)
def test_mistakes(megaaot, tmp_path, step, rest, message):
    error = megaaot("build", manifest(tmp_path, step, **rest), code=2).stderr
    assert message in error
    assert "m.json:1:" in error
