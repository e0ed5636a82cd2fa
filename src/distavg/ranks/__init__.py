"""One process or a group of them, and how they keep in step."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distavg.options import Options
from distavg.ranks.communicator import Communicator

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@contextlib.contextmanager
def connect(options: Options, group: "ProcessGroup | Communicator | None") -> Iterator[Communicator]:
    """A communicator that the caller has is left open."""
    if isinstance(group, Communicator):
        yield group
        return
    with contextlib.closing(communicator_for(options, group)) as comm:
        yield comm


def communicator_for(options: Options, group: "ProcessGroup | None" = None) -> Communicator:
    # Alone, `auto` means the CPU: reading is the limit, and starting CUDA takes longer than it saves.
    if group is None and not options["backend"] and options["device"] != "cuda":
        return Communicator("cpu", options["timeout"])
    from distavg.ranks import rendezvous  # With it comes torch.

    if group is not None:
        return rendezvous.adopt(group, options)
    if options["backend"]:
        return rendezvous.group_of_one(options)
    return Communicator(rendezvous.current_gpu(), options["timeout"])
