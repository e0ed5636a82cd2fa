"""One average as independent jobs: `split` fixes the plan, `run_part` does a part, `merge` ends it.

The parts divide the checkpoints (`sums.py`) or, with `--parallel tensors`, the tensors (`ranges.py`).
"""

from distavg.workflows.parts.steps import merge, run_part, split

__all__ = ["merge", "run_part", "split"]
