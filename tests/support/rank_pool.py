"""Long-lived gloo ranks that tests send calls to, since starting a rank takes seconds."""

import contextlib
import multiprocessing
import os
from datetime import timedelta


def _serve(rank, size, rendezvous, pipe):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=60), size, rank)
    groups = {count: dist.new_group(list(range(count))) for count in (1, 2, 3)} | {size: dist.group.WORLD}
    while request := pipe.recv():
        function, count, folder, arguments, options = request
        os.chdir(folder)
        try:
            pipe.send(function(*arguments, group=groups[count], **options))
        except Exception as error:
            pipe.send(error)


class Ranks:
    def __init__(self, pipes):
        self._pipes = pipes

    def call(self, count, function, *arguments, **options):
        """Each rank's result or error."""
        for pipe in self._pipes[:count]:
            pipe.send((function, count, os.getcwd(), arguments, options))
        return [pipe.recv() for pipe in self._pipes[:count]]


@contextlib.contextmanager
def started(size, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch.distributed"])
    pipes = [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=_serve, args=(rank, size, folder / "rendezvous", pipes[rank][1]), daemon=True)
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    try:
        yield Ranks([ours for ours, _ in pipes])
    finally:
        for process in processes:
            process.kill()
            process.join()
