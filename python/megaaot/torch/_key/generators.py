"""The GPU's generators of random numbers, as the key sees them.

A graph reads a generator's seed and offset at each launch, so neither is in the key. The key has
only where each generator is found, and whether it is the default one.
"""

from collections.abc import Mapping
from typing import Any

import torch


def is_on_gpu(generator: torch.Generator) -> bool:
    return generator.device.type == "cuda"


def is_gpu_generator(value: Any) -> bool:
    return issubclass(type(value), torch.Generator) and is_on_gpu(value)


def default_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def text_of(generator: torch.Generator, device: torch.device) -> str:
    return "the default generator" if generator is default_of(device) else "a generator on the GPU"


def others_among(objects: Mapping[str, Any], device: torch.device) -> dict[str, torch.Generator]:
    """A reading's GPU generators other than the default one, by path."""
    found = {path: one for path, one in objects.items() if is_gpu_generator(one)}
    return {path: one for path, one in found.items() if one is not default_of(device)}
