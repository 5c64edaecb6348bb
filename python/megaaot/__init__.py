"""megaaot: record a GPU training step once, and start it anywhere with no compile.

`megaaot.torch` is the adapter for PyTorch.
"""

from megaaot._env import apply_env_defaults
from megaaot._errors import CorruptError, Error, MachineError, MissError, UsageError

__all__ = ["CorruptError", "Error", "MachineError", "MissError", "UsageError", "apply_env_defaults"]
