"""What many tests need. Expected values come from torch, in float64."""

import contextlib
import io
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import types
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import distavg


def t(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def save(checkpoint, path, **kwargs):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".safetensors"):
        safetensors.torch.save_file(checkpoint, path, **kwargs)
    else:
        torch.save(checkpoint, path, **kwargs)
    return str(path)


def load(path, **kwargs):
    if str(path).endswith(".safetensors"):
        return safetensors.torch.load_file(path)
    return torch.load(path, **{"weights_only": True} | kwargs)


class _Tolerant(pickle.Unpickler):
    def find_class(self, module, name):
        if name == "getattr":  # mmengine's logs refer to their own methods.
            return lambda owner, attribute: None
        if module.split(".")[0] not in ("ultralytics", "mmengine", "deepspeed", "megatron"):
            return super().find_class(module, name)
        methods = {"__init__": lambda *_: None, "__setstate__": lambda self, state: vars(self).update(state)}
        return type(name, (nn.Module,), methods)


def load_anything(data):
    """The bytes of a torch file. Classes of libraries that are not installed load as plain modules."""
    tolerant = types.SimpleNamespace(Unpickler=_Tolerant, __name__="pickle")
    return torch.load(io.BytesIO(data), weights_only=False, pickle_module=tolerant)


def pack(path, members, compression=zipfile.ZIP_STORED):
    """A zip, or else a tar. A member that is not bytes is saved by torch."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    is_zip = str(path).endswith(".zip")
    with zipfile.ZipFile(path, "w", compression) if is_zip else tarfile.open(path, "w") as archive:
        for name, content in members.items():
            buffer = io.BytesIO()
            buffer.write(content) if isinstance(content, bytes) else torch.save(content, buffer)
            if is_zip:
                archive.writestr(name, buffer.getvalue())
            else:
                info = tarfile.TarInfo(f"./{name}")
                info.size = buffer.tell()
                archive.addfile(info, io.BytesIO(buffer.getvalue()))
    return str(path)


def unpacked(path):
    """The bytes of the files in an archive or a folder, by the standard library."""
    if str(path).endswith((".nemo", ".tar")) and not str(path).endswith(".pth.tar"):
        with tarfile.open(path) as archive:
            return {os.path.normpath(m.name): archive.extractfile(m).read() for m in archive if m.isfile()}
    if str(path).endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    return files_under(path)


def corrupt(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


def averaged(inputs, output="out.pt", **options):
    distavg.average(inputs, output, force=True, **options)
    return load(output)


def watched(inputs, output, **options):
    """Let a run's checkpoints appear one by one in `live/`, each taking the place of the one before."""
    for checkpoint in distavg.plan(inputs).outputs[0].checkpoints:
        shutil.rmtree("live", ignore_errors=True)
        copy = Path("live", Path(checkpoint.path).relative_to(inputs))
        copy.parent.mkdir(parents=True)
        (shutil.copytree if os.path.isdir(checkpoint.path) else shutil.copy)(checkpoint.path, copy)
        report = distavg.update("live", output, **options)
    return report


def chosen(inputs, **options):
    """The names of the checkpoints that would be averaged."""
    return [os.path.basename(each.path) for each in distavg.plan(inputs, **options).outputs[0].checkpoints]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def stepped(value, step=None, **envelope):
    """A checkpoint with one weight."""
    return {"model": {"w": t(value)}, **({} if step is None else {"step": step}), **envelope}


def notices(report):
    return "\n".join(report.notices)


def assert_is_sum(found, tensors, coefficients=None):
    """Within the error of a float32 sum, plus the one rounding to the output's dtype."""
    coefficients = coefficients or [1 / len(tensors)] * len(tensors)
    wide = torch.complex128 if found.is_complex() else torch.float64
    terms = [c * tensor.cpu().to(wide) for c, tensor in zip(coefficients, tensors, strict=True)]
    exact, magnitude = sum(terms), sum(term.abs() for term in terms)
    info = torch.finfo(found.dtype)
    unit = 2**-53 if all(tensor.dtype == wide for tensor in tensors) else 2**-24
    bound = (len(terms) + 2) * unit * magnitude + info.eps / 2 * (exact.abs() + info.tiny) * 1.001
    assert found.shape == exact.shape
    assert ((found.cpu().to(wide) - exact).abs() <= bound).all()


def assert_is_average(found, states, coefficients=None):
    """Floats are summed; anything else is the last state's."""
    assert found.keys() == states[-1].keys()
    for name, tensor in found.items():
        if tensor.is_floating_point() or tensor.is_complex():
            assert_is_sum(tensor, [state[name] for state in states], coefficients)
        else:
            assert torch.equal(tensor, states[-1][name])


class Net(nn.Module):
    """Tied weights, a counter, running statistics and a frozen table."""

    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("frozen", torch.linspace(0.1, 7.3, 999))

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def train(count, dtype=torch.float32, width=24):
    """The checkpoints of a short real run, as torchvision's scripts save them."""
    model = Net(width)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(1, count + 1):
        tokens = torch.randint(50, (16,))
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        live, ema = Net(width), Net(width)
        live.load_state_dict(model.state_dict())
        ema.load_state_dict(model.state_dict())
        ema.embed.weight.data *= 0.5
        yield {
            "model": live.to(dtype).state_dict(),
            "model_ema": ema.to(dtype).state_dict(),
            "optimizer": optimizer.state_dict(),
            "epoch": epoch,
        }


def command(*arguments, **kwargs):
    launch = [sys.executable, "-m", "distavg", *map(str, arguments)]
    return subprocess.run(launch, capture_output=True, text=True, timeout=120, **kwargs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_prefix(ranks):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *address, f"--nproc_per_node={ranks}"]


def torchrun(ranks, *arguments, **kwargs):
    launch = [*torchrun_prefix(ranks), "-m", "distavg", *map(str, arguments)]
    return subprocess.run(launch, capture_output=True, text=True, timeout=200, **kwargs)


@contextlib.contextmanager
def nodes(count, *arguments, hosts=None):
    """Ranks without torchrun, which ends all when one ends. NCCL takes each for a host of its own."""
    world = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | world | {"RANK": str(rank), "NCCL_HOSTID": host},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(hosts or map(str, range(count)))
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def leftovers(folder="."):
    return [name for name in os.listdir(folder) if "distavg-" in name]


def peak_megabytes(*arguments, status=0):
    """Measured from a small parent: a child's peak starts at that of the process it was forked from."""
    measure = (
        f"import resource, subprocess, sys; assert subprocess.run(sys.argv[1:]).returncode == {status};"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    launch = [sys.executable, "-c", measure, sys.executable, "-m", "distavg", *arguments]
    return int(subprocess.check_output(launch, text=True).split()[-1]) * 1024 / 1e6


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def example_files(repository):
    """What the docs' examples refer to."""
    for folder in ("launch", "slurm"):
        os.symlink(repository / folder, folder)
    for k, checkpoint in enumerate(train(10), 1):
        save(checkpoint | {"val_loss": 1 / k}, f"run/step_{100 * k}.pt")
        save(checkpoint, f"detector/train_epoch_{k}_of_10.pt")
        save({"w": t(k)}, f"snapshots/checkpoint-{1000 * k}.safetensors")
        Path(save({"w": t(k)}, f"exp/{k}.pt")).with_suffix(".yaml").write_text(
            f"epoch: {k}\ncv_loss: {1 / k}\n"
        )
    for name in ("lora-a", "lora-b"):
        factors = {"lora_A": torch.randn(2, 6), "lora_B": torch.randn(5, 2)}
        state = {f"base_model.model.layer.{side}.weight": factor for side, factor in factors.items()}
        save(state, f"{name}/adapter_model.safetensors")
        write(f"{name}/adapter_config.json", '{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    save({"layer.weight": torch.randn(5, 6)}, "pretrained/model.safetensors")
    for name in ("0.10", "0.20", "1.10", "1.20"):
        save({"w": torch.randn(3)}, f"emas/{name}.pt")
    write("eval.py", "import sys, zlib\nprint(zlib.crc32(open(sys.argv[1], 'rb').read()))\n")
    write("base-model/config.json", '{"model_type": "net"}')
    Path("paths.txt").write_text("run/step_100.pt\nrun/step_200.pt\n")
    Path("jobs.txt").write_text("run/ --last 2 -o job.pt\n")


class Spotter(nn.Linear):
    """One affine layer, in the text form of Kaldi's nnet1."""

    def __init__(self):
        super().__init__(3, 2)

    def to_kaldi_net(self):
        rows = [" ".join(map(repr, row)) for row in (*self.weight.tolist(), self.bias.tolist())]
        matrix = "\n".join(rows[:-1])
        return f"<Nnet>\n<AffineTransform> 2 3\n<LearnRateCoef> 1\n[ {matrix} ]\n[ {rows[-1]} ]\n</Nnet>\n"

    def to_pytorch_net(self, path):
        weight, bias = (
            t(*map(float, part.partition("]")[0].split())) for part in Path(path).read_text().split("[")[1:]
        )
        self.load_state_dict({"weight": weight.view(2, 3), "bias": bias})


SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


def save_folders(values, run="run", size=1):
    """Sharded Hugging Face folders, in each of which all weights have one value."""
    for step, value in enumerate(values, 1):
        folder = Path(run, f"checkpoint-{step}")
        for name, shard in SHARDS.items():
            save({name: torch.full((size,), float(value))}, folder / shard)
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))
        (folder / "tokenizer.json").write_text(f'{{"of": {step}}}')
    return run


def files_under(path):
    """The bytes of a file under "", or of a folder's files under their names in it."""
    if Path(path).is_file():
        return {"": Path(path).read_bytes()}
    return {
        str(each.relative_to(path)): each.read_bytes() for each in Path(path).rglob("*") if each.is_file()
    }


def values_in(files):
    """All the values of the weights in such files, or None if a loader would find no model there."""
    if "" not in files and INDEX not in files:
        return None
    assert "" in files or "tokenizer.json" in files
    shards = [files[""]] if "" in files else [files[name] for name in SHARDS.values()]
    states = [torch.load(io.BytesIO(d)) if d[:2] == b"PK" else safetensors.torch.load(d) for d in shards]
    return {value for state in states for tensor in state.values() for value in tensor.unique().tolist()}
