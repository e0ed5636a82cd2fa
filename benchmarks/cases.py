"""What is timed: each case is some inputs, and the commands that compete on them."""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PYTHON = sys.executable
DISTAVG = [PYTHON, "-m", "distavg"]


class Inputs(NamedTuple):
    model: str
    dtype: str
    kind: str
    count: int


class Setting(NamedTuple):
    inputs: Inputs
    paths: list[str]
    scratch: Path
    url: str
    is_far: bool  # Whether the inputs are beyond the page cache.


class Entrant(NamedTuple):
    command: list[str]
    output: str | None = None  # Compared with the first entrant's.
    is_peer: bool = True  # Otherwise it is shown, but the ratio is not against it.
    before: str = ""  # A shell command that prepares it, and is not timed.


class Case(NamedTuple):
    inputs: Inputs
    entrants: Callable[[Setting], dict[str, Entrant]]
    cold: bool = False
    served: bool = False
    is_new: bool = False  # The last release cannot do it.
    linked: bool = False  # Each entrant sees the inputs and its output over a link with 5 ms a request.


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _script(name: str, *arguments: object) -> list[str]:
    return [PYTHON, str(HERE / f"{name}.py"), *map(str, arguments)]


def _torchrun(ranks: int, command: list[str]) -> list[str]:
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [PYTHON, "-m", "torch.distributed.run", *address, f"--nproc_per_node={ranks}", *command[1:]]


def _ours(setting: Setting, *options: str, suffix: str | None = None, name: str = "distavg") -> Entrant:
    output = str(setting.scratch / name) + (Path(setting.paths[0]).suffix if suffix is None else suffix)
    return Entrant([*DISTAVG, *setting.paths, "-o", output, *options], output, is_peer=False)


def _peer(setting: Setting, name: str, suffix: str | None = None) -> Entrant:
    output = str(setting.scratch / name) + (Path(setting.paths[0]).suffix if suffix is None else suffix)
    return Entrant(_script("peers", name, output, *setting.paths), output)


def _bare(setting: Setting, output: str | None = None) -> Entrant:
    """On as many bytes as the weights have, and in NumPy where that has the dtype at speed."""
    _, dtype, kind, _ = setting.inputs
    size = os.path.getsize(setting.paths[0]) // (2 if kind == "training" else 1)
    library = "numpy" if dtype == "float32" else "torch"
    return Entrant(
        _script("bare", library, dtype, size, output or setting.scratch / "bare", *setting.paths),
        is_peer=False,
    )


def _floor(setting: Setting) -> Entrant:
    share = 0.5 if setting.inputs.kind == "training" else 1  # The other half is the optimizer's.
    place = "far" if setting.is_far else "cached"
    return Entrant(_script("floor", place, share, setting.scratch / "floor", *setting.paths), is_peer=False)


def over_link(folder: Path, milliseconds: float, megabytes_a_second: float) -> list[str]:
    return [str(HERE / "over-link"), str(folder), str(milliseconds), str(megabytes_a_second)]


def standard(setting: Setting) -> dict[str, Entrant]:
    kind = setting.inputs.kind
    entrants = {
        "distavg": _ours(setting),
        "dcp.load loop" if kind == "dcp" else "load-all": _peer(setting, "load_all"),
    }
    if kind not in ("legacy", "dcp"):  # Neither can be mapped.
        entrants["lazy"] = _peer(setting, "lazy")
    if kind not in ("folder", "dcp"):
        entrants["bare loop"] = _bare(setting)
    return entrants | {"floor": _floor(setting)}


def remotely(setting: Setting) -> dict[str, Entrant]:
    """The lazy loop is left out: it would read its mapped files a few pages a request."""
    return {"distavg": _ours(setting), "load-all": _peer(setting, "load_all"), "floor": _floor(setting)}


def converting(suffix: str, *options: str) -> Callable[[Setting], dict[str, Entrant]]:
    return lambda s: {"distavg": _ours(s, *options, suffix=suffix), "lazy": _peer(s, "lazy", suffix)}


def with_mergekit(setting: Setting) -> dict[str, Entrant]:
    """mergekit joins in if its `mergekit-yaml` is on the PATH."""
    entrants = standard(setting)
    if program := shutil.which("mergekit-yaml"):
        models = "".join(f"  - {{model: {path}, parameters: {{weight: 1}}}}\n" for path in setting.paths)
        config, output = setting.scratch.parent / "merge.yaml", str(setting.scratch / "mergekit")
        config.write_text(f"merge_method: linear\ndtype: float32\nout_dtype: bfloat16\nmodels:\n{models}")
        entrants["mergekit"] = Entrant(
            [program, str(config), output, "--no-copy-tokenizer", "--quiet"], output
        )
    return entrants


def ranks(count: int) -> Callable[[Setting], dict[str, Entrant]]:
    def entrants(setting: Setting) -> dict[str, Entrant]:
        both = {"distavg": _ours(setting), "plain script": _peer(setting, "distributed")}
        return {name: each._replace(command=_torchrun(count, each.command)) for name, each in both.items()}

    return entrants


def gpu(setting: Setting) -> dict[str, Entrant]:
    alone = {
        f"one process, {device}": _ours(setting, "--device", device, name=device)
        for device in ("cuda", "cpu")
    }
    return ranks(1)(setting) | alone


def capped(setting: Setting) -> dict[str, Entrant]:
    """Each rank may read 100 MB/s. The times are the runs' own, without start-up."""
    ours = _ours(setting, "--json")
    command = _script("capped", 100, *ours.command[len(DISTAVG) :])
    return {f"{n} x 100 MB/s": Entrant(_torchrun(n, command), is_peer=n == 1) for n in (4, 2, 1)}


def nodes(setting: Setting) -> dict[str, Entrant]:
    """Each rank has its own cache, and a link of 50 MB/s. The times are without start-up."""
    link = over_link(setting.scratch.parent, 1, 50)

    def on(count: int, parallel: str) -> Entrant:
        ours = _ours(setting, "--json", "--parallel", parallel, name=f"{count}-{parallel}")
        command = _torchrun(count, [PYTHON, "--no-python", *link, *ours.command])
        return Entrant(command, ours.output, is_peer=count == 1)

    return {
        "8 nodes, tensors": on(8, "tensors"),
        "8 nodes, checkpoints": on(8, "checkpoints"),
        "1 node": on(1, "checkpoints"),
    }


def sweep(setting: Setting) -> dict[str, Entrant]:
    decays = ["0.5", "0.6", "0.7", "0.8", "0.85", "0.9", "0.95", "0.99"]
    together = _ours(setting, "--method", "ema", "--decay", ",".join(decays), name="sweep-{decay}")
    apart = [_ours(setting, "--method", "ema", "--decay", decay, name=f"one-{decay}") for decay in decays]
    script = " && ".join(shlex.join(each.command) for each in apart)
    return {
        "distavg": together._replace(output=str(together.output).format(decay="0.8")),
        "8 runs of distavg": Entrant(["sh", "-c", script], apart[3].output),
    }


def lora(setting: Setting) -> dict[str, Entrant]:
    """PEFT rounds the update to bfloat16 before it adds it, so the outputs are not compared here."""
    base = str(Path(setting.paths[0]).parent.with_name("base"))
    theirs = _script("peft_merge", base, setting.scratch / "peft", *setting.paths)
    return {"distavg": _ours(setting, "--base", base), "PEFT": Entrant(theirs)}


def search(setting: Setting) -> dict[str, Entrant]:
    """The evaluation takes no time, and the mean of all wins."""
    ours = _ours(setting, "--eval", "sh -c 'date +%s%N' {}", "--goal", "max")
    command = [*DISTAVG, "search", *ours.command[len(DISTAVG) :]]
    return {"distavg": ours._replace(command=command), "lazy loop": _peer(setting, "search")}


def _update(setting: Setting, count: int) -> Entrant:
    """The update that adds the last of `count` checkpoints to a running mean. All lie in the run."""
    run, output = setting.scratch / f"run-{count}", _ours(setting, name=f"mean-{count}").output
    command = [*DISTAVG, "watch", str(run), "-o", str(output), "--once"]
    *earlier, last = setting.paths[:count]
    steps = (["mkdir", str(run)], ["cp", "-lr", *earlier, str(run)], command, ["cp", "-lr", last, str(run)])
    return Entrant(command, output, is_peer=False, before=" && ".join(map(shlex.join, steps)))


def watch(setting: Setting) -> dict[str, Entrant]:
    theirs = _peer(setting._replace(paths=setting.paths[1:2]), "running_mean")
    first = shlex.join([*theirs.command[:-1], setting.paths[0]])
    return {"distavg": _update(setting, 2), "script": theirs._replace(before=first)}


def hundredth(setting: Setting) -> dict[str, Entrant]:
    return {"100th": _update(setting, 100), "2nd": _update(setting, 2)._replace(output=None, is_peer=True)}


def served(setting: Setting) -> dict[str, Entrant]:
    remote = setting._replace(paths=[f"{setting.url}/{Path(path).name}" for path in setting.paths])
    return {"distavg": _ours(remote), "download, lazy": _peer(remote, "download")}


def calls(name: str) -> Callable[[Setting], dict[str, Entrant]]:
    return lambda s: {
        name: Entrant(_script("calls", name, *s.paths), is_peer=False),
        "load-all": Entrant(_script("calls", "load_all", *s.paths)),
        "bare loop": _bare(s, "-"),
    }


def versus(ours: list[str], name: str, peer: list[str]) -> Callable[[Setting], dict[str, Entrant]]:
    def entrants(setting: Setting) -> dict[str, Entrant]:
        folder = str(Path(setting.paths[0]).parent)
        theirs = _peer(setting, peer[0])._replace(output=None) if len(peer) == 1 else Entrant([PYTHON, *peer])
        return {
            "distavg": Entrant([*DISTAVG, *(a.format(folder) for a in ours)], is_peer=False),
            name: theirs,
        }

    return entrants


def best(setting: Setting) -> dict[str, Entrant]:
    return {
        "distavg": _ours(setting, "--best", "5", "--metric", "val_loss"),
        "lazy": _peer(setting, "best_five"),
    }


TRAINING = Inputs("55M", "float32", "training", 8)
BF16 = Inputs("435M", "bfloat16", "safetensors", 8)
RUN = Inputs("resnet18", "float32", "scored", 100)

CASES = {
    "training": Case(TRAINING, standard),
    "training-cold": Case(TRAINING, standard, cold=True),
    "training-link": Case(TRAINING, remotely, linked=True),
    "training-to-safetensors": Case(TRAINING, converting(".safetensors", "--only", "model")),
    "training-torchrun": Case(TRAINING, ranks(2)),
    "training-http": Case(TRAINING, served, served=True),
    "training-capped": Case(TRAINING, capped),
    "training-average_checkpoints": Case(TRAINING, calls("average_checkpoints")),
    "training-load_average": Case(TRAINING, calls("load_average")),
    "training-search": Case(TRAINING, search, is_new=True),
    "training-watch": Case(TRAINING, watch, is_new=True),
    "bf16": Case(BF16, standard),
    "bf16-cold": Case(BF16, standard, cold=True),
    "bf16-to-torch": Case(BF16, converting(".pt")),
    "bf16-torchrun": Case(BF16, ranks(2)),
    "bf16-http": Case(BF16, served, served=True),
    "bf16-average_checkpoints": Case(BF16, calls("average_checkpoints")),
    "bf16-load_average": Case(BF16, calls("load_average")),
    "bf16-search": Case(BF16, search, is_new=True),
    "bf16-watch": Case(BF16, watch, is_new=True),
    "nodes": Case(Inputs("200M", "bfloat16", "torch", 4), nodes, is_new=True),
    "lora-merge": Case(Inputs("435M", "bfloat16", "lora", 8), lora, is_new=True),
    "fp16": Case(Inputs("435M", "float16", "safetensors", 8), standard),
    "fp32": Case(Inputs("218M", "float32", "safetensors", 8), standard),
    "bf16-torch": Case(Inputs("435M", "bfloat16", "torch", 8), standard),
    "legacy": Case(Inputs("218M", "float32", "legacy", 8), standard),
    "folders": Case(Inputs("435M", "bfloat16", "folder", 8), with_mergekit),
    "dcp": Case(Inputs("218M", "float32", "dcp", 8), standard),
    "strided": Case(Inputs("218M", "float32", "strided", 8), standard),
    "one-tensor": Case(Inputs("one-tensor", "float32", "torch", 3), standard),
    "tiny-tensors": Case(Inputs("tiny-tensors", "float32", "torch", 8), standard),
    "tiny-safetensors": Case(Inputs("tiny-tensors", "float32", "safetensors", 8), standard),
    "resnet18-5": Case(Inputs("resnet18", "float32", "scored", 5), standard),
    "resnet18-100": Case(RUN, standard),
    "best-5-of-100": Case(RUN, best),
    "watch-100th": Case(RUN, hundredth, is_new=True),
    "dry-run": Case(RUN, versus(["{}", "--dry-run"], "import torch", ["-c", "import torch"])),
    "inspect": Case(RUN, versus(["inspect", "{}"], "mapped loop", ["describe"])),
    "help": Case(RUN, versus(["--help"], "empty interpreter", ["-c", "pass"])),
    "sweep-resnet18": Case(Inputs("resnet18", "float32", "scored", 16), sweep),
    "sweep-55M": Case(Inputs("55M", "float32", "torch", 16), sweep),
}
GPU_CASES = {
    "gpu-training": Case(TRAINING, gpu),
    "gpu-2.6B": Case(Inputs("2.6B", "bfloat16", "torch", 8), gpu),
}
HEADLINE = ["training", "bf16"]
