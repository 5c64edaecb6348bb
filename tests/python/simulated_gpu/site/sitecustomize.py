"""With this folder on PYTHONPATH, every Python program starts on the simulated GPU."""

import importlib
import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[2]))
try:
    importlib.import_module("simulated_gpu").install()
except Exception:
    # Python would print one line, and run the program on half a simulation.
    traceback.print_exc()
    os._exit(1)
