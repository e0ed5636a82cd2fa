"""verl."""

from collections.abc import Collection

from distavg.frameworks.base import Framework


def _loading_hint(members: Collection[str], output: str) -> str | None:
    if not any("optim_world_size_" in name for name in members):
        return None
    return "verl resumes from it under a name like the reference's, global_step_N, given as resume_from_path."


FRAMEWORK = Framework(
    "verl",
    rank_prefixes=(r"world_size_\d+_rank_",),
    optimizer_files=(r"(optim|extra_state)_world_size_\d+_rank_\d+\.pt",),
    loading_hint=_loading_hint,
)
