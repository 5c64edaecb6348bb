"""Builds small manifests, for the tests of what a build checks."""

import json


def build(megaaot, kernels, tensors, graphs, code=0, **rest):
    """Returns the error or, if none is expected, the bundle as `inspect` shows it.

    `tensors` are state, unless they are by role. `graphs` may be one graph's steps.
    """
    by_role = all(isinstance(value, dict) for value in tensors.values())
    manifest = {
        "name": "m",
        "kernels": kernels,
        "buffers": tensors if by_role else {"state": tensors},
        "graphs": graphs if isinstance(graphs, dict) else {"step": graphs},
    }
    (megaaot.directory / "m.json").write_text(json.dumps(manifest | rest))
    result = megaaot("build", "m.json", code=code)
    return result.stderr if code else megaaot.json("inspect", "m.lock")["bundles"][0]


def launch(call):
    return {"launch": call, "grid": 1, "block": 32}


def edges(bundle):
    return [(edge["from"], edge["to"]) for edge in bundle["graphs"][0]["edges"]]
