"""Takes a DTensor apart into this rank's tensor, and a text that says how it lies on its mesh."""

import json
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat, _groups
from megaaot.torch._calls.members import Form, Members, Part, split
from megaaot.torch._compat import ranks

_LAYOUT, _RESULT = Part("layout"), Part("result")


def is_dtensor(value: object) -> bool:
    return ranks.is_dtensor_class(type(value))


def is_placed_otherwise(gradient: Any, like: Any) -> bool:
    """Whether both are DTensors on one mesh, with different placements."""
    are_alike = (
        is_dtensor(gradient) and is_dtensor(like) and gradient.device_mesh == like.device_mesh
    )
    return are_alike and gradient.placements != like.placements


def placed_as(gradient: torch.Tensor, like: Any) -> torch.Tensor:
    """A DTensor's gradient with the placements of `like`, which may take a collective. Under
    sequence parallelism a replicated weight's gradient is a partial sum until then."""
    given: Any = gradient
    if not is_dtensor(given):
        return gradient
    if is_placed_otherwise(given, like):
        given = given.detach().redistribute(placements=like.placements)
    local = ranks.local_of(given)
    return given if local is getattr(given, ranks.LOCAL) else ranks.with_local(given, local)


def _members_of(dtensor: Any) -> Members:
    placements = list(map(ranks.placement_parts, dtensor.placements))
    if None in placements or (len(placements) > 1 and not ranks.is_in_usual_order(dtensor)):
        raise UsageError(
            f"a DTensor that is placed as {dtensor.placements} can't pass into or out of a step; "
            "redistribute it first, or use its full_tensor()"
        )
    layout = _groups.mesh_text(dtensor.device_mesh), placements, dtensor.shape, dtensor.stride()
    own = [one for one in vars(dtensor).items() if not one[0].startswith(_compat.DYNAMO_ATTRIBUTES)]
    return [("local", ranks.local_of(dtensor)), *own, (_LAYOUT, json.dumps(layout))]


def _assemble(_: type, members: Members) -> torch.Tensor:
    ((_, local), *own), parts = split(members)
    mesh, placements, shape, strides = json.loads(parts[_LAYOUT.name])
    if mesh not in _groups.meshes:
        raise UsageError(
            f"the step returns a DTensor on a mesh that it made or sliced itself ({mesh}), which a "
            "later process couldn't find; return its to_local() or its full_tensor()"
        )
    placed = [ranks.new_placement(*one) for one in placements]
    made = ranks.new_dtensor(local, _groups.meshes[mesh], placed, shape, strides)
    vars(made).update(own)
    return made


def _assemble_awaited(kind: Any, members: Members) -> Any:
    made = kind(members[0][1])
    made.completed = True
    return made


FORM = Form(_members_of, _assemble)
AWAITED = Form(lambda tensor: [(_RESULT, ranks.local_of(tensor))], _assemble_awaited)
