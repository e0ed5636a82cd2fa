"""Have the importable distavg write what users store: outputs, plans, scores and a watch's state.

Run it with a release on PYTHONPATH, in a new folder beside this file that is named for that release.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

import distavg

HERE = "/proc/self/cwd"  # A plan has absolute paths. This one is right wherever a test unpacks it.
MTIME_NS = 10**18
# Each evaluation scores one more than the last. The third fails.
SCORER = "echo >> calls; n=$(wc -l < calls); test $n -ne 3 && echo $n\n"
SEARCH = ["search", f"{HERE}/run", "--eval", "sh score.sh {}", "--goal=min", "-o", "best.pt"]
WATCH = ["watch", f"{HERE}/live", "-o", "mean.pt", "--once"]


def run(*arguments, check=True):
    subprocess.run([sys.executable, "-m", "distavg", *arguments], check=check)


def main():
    for step, value in enumerate((1.0, 2.0, 6.0), 1):
        state = {"w": torch.tensor([value, -value]), "n": torch.tensor(step)}
        Path(f"folders/checkpoint-{step}").mkdir(parents=True)
        Path(f"folders/checkpoint-{step}/config.json").write_text('{"width": 2}\n')
        safetensors.torch.save_file(state, f"folders/checkpoint-{step}/model.safetensors")
        Path("run").mkdir(exist_ok=True)
        torch.save({"model": state, "epoch": step}, f"run/step_{step}.pt")
    for path in Path().rglob("*"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS))
    for inputs, output in (("run", "out.pt"), ("run", "out.safetensors"), ("folders", "out")):
        distavg.average(inputs, output)
    plans = [("run", "parted.pt"), ("folders", "parted"), ("run", "shared.pt", "--parallel=tensors")]
    for inputs, output, *options in plans:
        run("split", f"{HERE}/{inputs}", "-o", f"{HERE}/{output}", "--parts=2", *options)
        run("part", f"{output}.parts", "0")
    Path("score.sh").write_text(SCORER)
    run(*SEARCH, check=False)
    os.remove("calls")
    shutil.copytree("run", "live", ignore=shutil.ignore_patterns("step_3.pt"))
    run(*WATCH)
    shutil.rmtree("live")


if __name__ == "__main__":
    main()
