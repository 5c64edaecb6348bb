"""Answers a file's questions about the GPU for the target, whatever GPU the machine has."""

import os
import re
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .compiler import gpu_target

CURE = (
    "the file's top level runs without a GPU; move that into a function or under "
    '`if __name__ == "__main__":`, and give what a kernel needs of it under `defines`'
)


class TargetDriver:
    """Takes the place of Triton's driver. `ask` gives the target's number, such as 90."""

    def __init__(self, triton: Any, ask: Callable[[], int]) -> None:
        self.triton, self.ask = triton, ask

    def get_current_target(self) -> Any:
        return gpu_target(self.triton, self.ask())

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self.ask(), 10)

    def get_device_name(self, device: object = None) -> str:
        return f"NVIDIA sm_{self.ask()}"

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return __import__("torch").device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the {name} of Triton's driver needs a GPU")


def stand_in(triton: Any, ask: Callable[[], int]) -> None:
    """Hides the machine's GPUs, and answers for Triton's driver and for torch.cuda."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    driver = TargetDriver(triton, ask)
    triton.runtime.driver.set_active(driver)
    usual = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        usual(loader, module)
        if module.__name__ == "torch":
            module.cuda.get_device_capability = driver.get_device_capability
            module.cuda.get_device_name = driver.get_device_name
            module.cuda.current_device = driver.get_current_device

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]


def is_about_a_gpu(error: BaseException) -> bool:
    """Libraries have no one class for the lack of a GPU, so this goes by their words."""
    if isinstance(error, SyntaxError | NameError | ModuleNotFoundError):
        return False
    return bool(
        re.search(r"(?i)cuda|\bgpus?\b|nvidia|nvml|active drivers|invalid device", str(error))
    )
