"""Names a process group or a device mesh by its place in the job, which is the same on every rank.

A group's *axes* are pairs of a size and a stride, as megaaot_group in megaaot_aot.h has them.
"""

import itertools
import weakref
from typing import Any

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from megaaot.torch._compat import ranks

Axes = tuple[tuple[int, int], ...]

_axes = WeakIdKeyDictionary()  # of each group
_texts = WeakIdKeyDictionary()  # of each mesh
# By its text, each mesh that a key or an argument has had. A result can be a DTensor on one.
meshes: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def job_size() -> int:
    """0 if there is no job."""
    return dist.get_world_size() if ranks.world() else 0


def axes_among(members: list[int], size: int) -> Axes | None:
    """The axes that give these ranks of a job, in this order, or None if none do."""
    axes: list[tuple[int, int]] = []
    rest, reach = members, 1
    while len(rest) > 1:
        stride = rest[1] - rest[0]
        if stride < reach or stride % reach:
            return None
        count = next((n for n, one in enumerate(rest) if one != rest[0] + n * stride), len(rest))
        axes.insert(0, (count, stride))
        rest, reach = rest[::count], count * stride
    steps = itertools.product(*(range(0, count * stride, stride) for count, stride in axes))
    is_whole = [members[0] + sum(one) for one in steps] == members and not size % reach
    return tuple(axes) if is_whole and not place_on(tuple(axes), members[0]) else None


def axes_of(group: Any) -> Axes | None:
    """None for a group that isn't a row of any mesh, or that has been destroyed."""
    if group not in _axes:
        is_known = any(group is one for one in ranks.groups())
        members = dist.get_process_group_ranks(group) if is_known else None
        _axes[group] = members and axes_among(members, job_size())
    found: Axes | None = _axes[group]
    return found


def whole_job() -> Axes:
    return ((job_size(), 1),) if job_size() > 1 else ()


def place_on(axes: Axes, rank: int) -> int:
    """A rank's number within its group."""
    place = 0
    for size, stride in axes:
        place = place * size + rank // stride % size
    return place


def to_text(axes: Axes) -> str:
    """Such as "4x2": four ranks that are two apart."""
    return "_".join(f"{size}x{stride}" for size, stride in axes) or "1x1"


def from_text(text: str) -> Axes:
    pairs = (one.split("x") for one in text.split("_"))
    return tuple((int(size), int(stride)) for size, stride in pairs)


def group_text(group: Any) -> str:
    axes = axes_of(group)
    return f"an irregular group of {group.size()}" if axes is None else f"group {to_text(axes)}"


def mesh_axes(mesh: Any) -> list[Axes] | None:
    """Of each dimension. None unless every coordinate is the rank's place in that group."""
    coordinates = vars(mesh).get(ranks.COORDINATES)
    try:
        found = [axes_of(mesh.get_group(dimension)) for dimension in range(mesh.ndim)]
    except (RuntimeError, LookupError, AssertionError):  # as for a mesh that has no groups
        return None
    regular = [one for one in found if one is not None]
    places = [place_on(one, dist.get_rank()) for one in regular]
    return regular if coordinates and places == list(coordinates) else None


def mesh_text(mesh: Any) -> str:
    """An irregular mesh's has the rank in it, so that no two ranks share a recording."""
    if mesh not in _texts:
        axes = mesh_axes(mesh)
        layout = " ".join(map(to_text, axes)) if axes else f"{mesh.mesh.tolist()} {dist.get_rank()}"
        _texts[mesh] = f"mesh {mesh.device_type} {','.join(mesh.mesh_dim_names or '')} {layout}"
    return str(_texts[mesh])


def note_mesh(mesh: Any) -> str:
    """Returns its text, under which `meshes` has it from now on."""
    meshes[mesh_text(mesh)] = mesh
    return mesh_text(mesh)
