"""The array back ends. The sum is written once, over the operations in `base.py`."""

from collections.abc import Sequence

from distavg.engine.arrays.base import Arrays
from distavg.engine.arrays.numpy_arrays import NumpyArrays
from distavg.planning.tasks import Task


def choose(tasks: Sequence[Task], device: str, staging: int) -> Arrays:
    """NumPy where it will do, since `import torch` takes longer than most jobs."""
    dtypes = {stored.dtype for task in tasks for stored in task.stored.values()}
    dtypes |= {task.recipe.write for task in tasks}
    # NumKong lacks two of the float8 types, and turns a NaN into a number in the others.
    if device == "cpu" and not any(dtype.startswith("float8") for dtype in dtypes):
        return NumpyArrays(staging)
    from distavg.engine.arrays.torch_arrays import TorchArrays

    return TorchArrays(staging, device)
