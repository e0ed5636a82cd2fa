"""Time distavg on the checkpoints of sharded trainers. Run it with the Python of .venv-frameworks.

zero3, fsdp: 8 checkpoints of a 200M Llama on 2 ranks, to a Hugging Face folder. The peer converts each with
zero_to_fp32.py or verl's merger, and then runs the lazy loop. The optimizer is SGD, which has no state.
dcp-N: 2 DCP checkpoints of N ranks and 290 small tensors, to a safetensors file and to a DCP folder.

Whatever needs torch runs in a process of its own, since a child's peak memory starts at its parent's.
"""

import argparse
import io
import os
import pickle
import resource
import runpy
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

from cases import DISTAVG, HERE, PYTHON, Entrant, _torchrun
from run import beside, measure, set_cache

CASES = ["zero3", "fsdp", "dcp-128", "dcp-512"]
STEPS = range(1, 9)


def llama():
    import torch
    import transformers

    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=16000,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=13,
        num_attention_heads=16,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def loss(model):
    import torch

    tokens = torch.randint(16000, (1, 8))
    return model(tokens, labels=tokens).loss


def make_like(folder):
    llama().bfloat16().save_pretrained(folder)


def make_zero3(folder):
    import deepspeed
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # It is for inference, and needs compiling.
    )
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
        "zero_allow_untested_optimizer": True,
    }
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in STEPS:
        engine.backward(loss(engine))
        engine.step()
        engine.save_checkpoint(folder)


def make_fsdp(folder):
    import tokenizers
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import fully_shard
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    dist.init_process_group("gloo")
    model, mesh = llama(), dist.init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))  # The merger needs a tokenizer.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?", pad_token="?")
    manager = FSDPCheckpointManager(model, optimizer, processing_class=tokenizer)
    for step in STEPS:
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        manager.save_checkpoint(f"{folder}/global_step_{step}/actor", global_step=step)
    Path(folder, "latest_checkpointed_iteration.txt").write_text(str(STEPS[-1]))
    dist.destroy_process_group()


def dcp_weights(step, ranks):
    import torch

    torch.manual_seed(step)
    return {f"model.layers.{layer}.weight": torch.randn(2 * ranks, 8) for layer in range(290)}


def make_dcp(folder, ranks):
    """What FileSystemWriter leaves of tensors that are cut by rows, without starting that many ranks."""
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

    for step in (1, 2):
        checkpoint, weights = Path(folder, f"step_{step}"), dcp_weights(step, int(ranks))
        checkpoint.mkdir(parents=True)
        properties, storage = dcp.TensorProperties(torch.float32), {}
        entries = {name: dcp.TensorStorageMetadata(properties, w.shape, []) for name, w in weights.items()}
        for rank in range(int(ranks)):
            file_name, file = f"__{rank}_0.distcp", io.BytesIO()
            for name, whole in weights.items():
                chunk, start = whole[2 * rank : 2 * rank + 2].clone(), file.tell()
                offsets = torch.Size((2 * rank, 0))
                torch.save(chunk, file)
                entries[name].chunks.append(dcp.ChunkStorageMetadata(offsets, chunk.shape))
                index = dcp.MetadataIndex(name, offsets, rank)
                storage[index] = _StorageInfo(file_name, start, file.tell() - start)
            (checkpoint / file_name).write_bytes(file.getvalue())
        paths = {name: tuple(name.split(".", 1)) for name in weights}
        metadata = dcp.Metadata(entries, paths, storage, dcp.StorageMeta(), CURRENT_DCP_VERSION)
        (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))


def convert(case, run, folder, *steps):
    """The framework's own command line, once for each step."""
    for step in steps:
        if case == "zero3":
            sys.argv[1:] = [run, f"{folder}/{step}", "--tag", f"global_step{step}", "--safe_serialization"]
            runpy.run_path(f"{run}/zero_to_fp32.py", run_name="__main__")
        else:
            sys.argv[1:] = ["merge", "--backend", "fsdp", "--local_dir", f"{run}/global_step_{step}/actor"]
            sys.argv += ["--target_dir", f"{folder}/{step}"]
            runpy.run_module("verl.model_merger", run_name="__main__")


def agree(output, other):
    """Within bfloat16's rounding, which verl's merger applies to each checkpoint."""
    import peers
    import torch

    found, expected = ({n: w.float() for n, w in peers.load(path).items()} for path in (output, other))
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2e-4)


def is_dcp_mean(output, ranks):
    import peers
    import torch

    first, second = (dcp_weights(step, int(ranks)) for step in (1, 2))
    found = {f"model.{name.removeprefix('model.')}": w for name, w in peers.load(output).items()}
    torch.testing.assert_close(found, {name: (first[name] + second[name]) / 2 for name in first})


def child(function, *arguments):
    """The command that calls a function of this file."""
    return [PYTHON, __file__, "--call", function.__name__, *map(str, arguments)]


def cached(folder, function, *arguments, ranks=1):
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        command = child(function, partial, *arguments)
        measure(_torchrun(ranks, command) if ranks > 1 else command, on_gpu=False)
        partial.rename(folder)
    return folder


def peer(case, run, output, batches):
    """Each batch of steps is converted by one process."""
    converted = output.with_name("converted")
    commands = [child(convert, case, run, converted, *steps) for steps in batches]
    commands.append([PYTHON, f"{HERE}/peers.py", "lazy", str(output), *(f"{converted}/{k}" for k in STEPS)])
    return Entrant(["sh", "-c", " && ".join(map(shlex.join, commands))], str(output))


def ours(run, output, *options):
    return Entrant([*DISTAVG, str(run), *options, "-o", str(output)], str(output), is_peer=False)


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report(label, entrant, run, repeats):
    """Print the medians, with the inputs in the page cache. The last turn's output stays."""
    output, turns = Path(entrant.output), []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        output.unlink(missing_ok=True)
        set_cache(run, cold=False)
        before = cpu_seconds()
        cost = measure(entrant.command, on_gpu=False)
        turns.append((cost.seconds, cpu_seconds() - before, cost.megabytes))
        shutil.rmtree(output.with_name("converted"), ignore_errors=True)
    seconds, cpu, megabytes = map(statistics.median, zip(*turns, strict=True))
    print(f"| {label} | {seconds:.2f} s | {cpu:.2f} s of CPU | {megabytes:,.0f} MB |", flush=True)
    return seconds


def time_llama(case, root, repeats):
    like = cached(root / "like", make_like)
    run = cached(root / case, make_zero3 if case == "zero3" else make_fsdp, ranks=2)
    entrant = ours(run, root / "outputs" / "distavg", "--like", str(like))
    seconds = report(f"{case}, distavg", entrant, run, repeats)
    for label, batches in {"a process each": [[step] for step in STEPS], "one process": [STEPS]}.items():
        rival = peer(case, run, root / "outputs" / "peer", batches)
        ratio = report(f"{case}, convert in {label}, lazy", rival, run, repeats) / seconds
        subprocess.run(child(agree, entrant.output, rival.output), check=True)
        print(f"| {case}, speed against {label} | {ratio:.1f}x |", flush=True)


def time_dcp(case, root, repeats, revision):
    ranks = case.removeprefix("dcp-")
    run = cached(root / case, make_dcp, ranks)
    for label, name in {"to safetensors": "mean.safetensors", "to DCP": "mean"}.items():
        entrants = {"distavg": ours(run, root / "outputs" / name)}
        if revision:
            earlier = beside(entrants["distavg"], revision, run)
            entrants[revision] = earlier._replace(output=earlier.command[-1])
        for version, entrant in entrants.items():
            report(f"{case} {label}, {version}", entrant, run, repeats)
            subprocess.run(child(is_dcp_mean, entrant.output, ranks), check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the inputs are kept (14 GB, and 8 GB while it runs)")
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="timed turns; the median counts")
    parser.add_argument("--against", metavar="REVISION", help="also time the DCP cases at this git revision")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
    os.environ["PYTHONWARNINGS"] = "ignore::UserWarning"
    root = arguments.folder.absolute()
    for case in arguments.cases:
        (root / "outputs").mkdir(parents=True, exist_ok=True)
        if case.startswith("dcp"):
            time_dcp(case, root, arguments.repeats, arguments.against)
        else:
            time_llama(case, root, arguments.repeats)
        shutil.rmtree(root / "outputs")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        # PyPI's torchvision and torchaudio are CUDA builds, whose operators do not load beside a CPU torch.
        sys.modules["torchvision._meta_registrations"] = MagicMock()
        sys.modules["torchaudio._extension"] = MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False)
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
