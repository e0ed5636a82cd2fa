"""Make the inputs, run distavg and its peers as whole processes in turns, and print time and peak memory.

This process imports nothing large, since a child's peak memory starts at its parent's.
"""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cases import CASES, GPU_CASES, HEADLINE, HERE, PYTHON, Case, Entrant, Setting, free_port, over_link


class Cost(NamedTuple):
    seconds: float  # The command's own figure, if it prints one.
    megabytes: float  # The largest process's peak.
    gpu_mebibytes: int  # The peak on the first GPU, with CUDA's and NCCL's own memory.


@contextlib.contextmanager
def watching_gpu() -> Iterator[list[int]]:
    """On leaving, the list holds the memory in use at every tenth of a second."""
    query = [
        "nvidia-smi",
        "--id=0",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        "-lms",
        "100",
    ]
    used: list[int] = []
    with subprocess.Popen(query, stdout=subprocess.PIPE) as watcher:
        try:
            yield used
        finally:
            watcher.terminate()
            used += map(int, watcher.communicate()[0].split())


def measure(command: list[str], on_gpu: bool) -> Cost:
    with (
        tempfile.TemporaryFile("w+") as log,
        watching_gpu() if on_gpu else contextlib.nullcontext([0]) as used,
    ):
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        log.seek(0)
        printed = log.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{printed}")
    own = re.search(r'^\s*"?seconds"?:? ([\d.]+)', printed, re.MULTILINE)
    return Cost(float(own[1]) if own else seconds, usage.ru_maxrss * 1024 / 1e6, max(used))


def set_cache(folder: Path, cold: bool) -> None:
    os.sync()
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    port = free_port()
    with subprocess.Popen([PYTHON, HERE / "server.py", folder, str(port), "0.03"]) as server:
        try:
            for _ in range(100):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def beside(entrant: Entrant, revision: str, folder: Path) -> Entrant:
    """The same command, with distavg as it was at a git revision."""
    source = folder.parent.with_name(f"revision-{revision}")
    source.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "-C", HERE.parent, "archive", revision, "src"])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    command = [part.replace("/outputs/", "/outputs/earlier-") for part in entrant.command]
    return Entrant(["env", f"PYTHONPATH={source / 'src'}", *command], is_peer=False)


def run_case(name: str, case: Case, folder: Path, repeats: int, revision: str | None) -> None:
    scratch = folder.with_name("outputs")
    paths = sorted(map(str, folder.iterdir()), key=lambda path: int(re.findall(r"\d+", path)[-1]))
    with serving(folder) if case.served else contextlib.nullcontext("") as url:
        entrants = case.entrants(Setting(case.inputs, paths, scratch, url, case.cold or case.linked))
        if revision and not case.is_new:
            entrants[revision] = beside(next(iter(entrants.values())), revision, folder)
        link = over_link(folder.parent, 5, 0) if case.linked else []
        results: dict[str, list[Cost]] = {label: [] for label in entrants}
        first = next(iter(entrants.values())).output
        for turn in range(repeats + 1):  # The first turn is not timed. It keeps its outputs, to compare them.
            for number, (label, entrant) in enumerate(entrants.items()):
                if turn or not first:
                    shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir(exist_ok=True)
                subprocess.run(entrant.before, shell=True, check=True, capture_output=True)
                set_cache(folder, case.cold)
                results[label].append(measure([*link, *entrant.command], name in GPU_CASES))
                if not turn and number and first and entrant.output:
                    subprocess.run([PYTHON, HERE / "inputs.py", "agree", first, entrant.output], check=True)
    shutil.rmtree(scratch)
    seconds = {
        label: statistics.median(run.seconds for run in runs[1:] or runs) for label, runs in results.items()
    }
    cells = [
        f"{label} {seconds[label]:.2f} s, {max(run.megabytes for run in runs):,.0f} MB"
        + (f", GPU {max(run.gpu_mebibytes for run in runs):,} MiB" if name in GPU_CASES else "")
        for label, runs in results.items()
    ]
    ratio = min(seconds[label] for label in entrants if entrants[label].is_peer) / next(
        iter(seconds.values())
    )
    print(f"| {name} | {ratio:.1f}x | {' | '.join(cells)} |", flush=True)


def main() -> None:
    known = CASES | GPU_CASES
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=HEADLINE, help=f"all, or any of: {', '.join(known)}")
    parser.add_argument("--repeats", type=int, default=3, help="timed turns; the median counts")
    parser.add_argument(
        "--folder", help="where the inputs go (12 GB; more for gpu-2.6B); default: the temporary folder"
    )
    parser.add_argument("--against", metavar="REVISION", help="also time distavg as of this git revision")
    arguments = parser.parse_args()
    names = list(CASES) if arguments.cases == ["all"] else arguments.cases
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for inputs, group in itertools.groupby(names, lambda name: known[name].inputs):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
            folder = Path(root, "data", "inputs").absolute()
            folder.mkdir(parents=True)
            subprocess.run([PYTHON, HERE / "inputs.py", "make", folder, *map(str, inputs)], check=True)
            for name in group:
                run_case(name, known[name], folder, arguments.repeats, arguments.against)


if __name__ == "__main__":
    main()
