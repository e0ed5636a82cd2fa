"""The array back ends. The sum is written once, over the operations in `base.py`."""

import sys
from collections.abc import Sequence

from distavg.engine.arrays.base import Arrays
from distavg.engine.arrays.numpy_arrays import NumpyArrays
from distavg.planning.tasks import Task


def choose(tasks: Sequence[Task], device: str, numbers: int, staging: int) -> Arrays:
    """NumPy where it will do, since `import torch` takes longer than most jobs."""
    dtypes = {stored.dtype for task in tasks for stored in task.stored.values()}
    dtypes |= {task.recipe.write for task in tasks}
    float16 = sum(t.count * len(t.recipe.rows[0].coefficients) for t in tasks if t.recipe.read == "float16")
    # From here on, torch's faster conversions make up for its start.
    enough = 1e7 if "torch" in sys.modules else 7e9
    if device == "cpu" and float16 < enough and not any(dtype.startswith("float8") for dtype in dtypes):
        return NumpyArrays(numbers, staging)
    from distavg.engine.arrays.torch_arrays import TorchArrays

    return TorchArrays(staging, device)
