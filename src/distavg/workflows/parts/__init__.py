"""One average as independent jobs: `split` fixes the plan, `run_part` does a slice, `merge` ends it.

A part is the ordinary average of its slice, kept in the sum's dtype. The merge is one more weighted sum,
with the parts' shares for coefficients and the real reference for the structure.
"""

from distavg.workflows.parts.steps import merge, run_part, split

__all__ = ["merge", "run_part", "split"]
