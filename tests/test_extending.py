"""The architecture page's three extensions work as shown, in a copy of the package."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import command, examples, load, save, t


@pytest.fixture
def extended(repository):
    """Each `py` block goes at the end of the file that its first line names, and each `diff` is applied."""
    package, page = Path("copy/distavg"), repository / "docs" / "architecture.md"
    shutil.copytree(repository / "src" / "distavg", package)
    for block in examples(page, "py"):
        with open(package / block.splitlines()[0].removeprefix("# "), "a") as file:
            file.write(block)
    for block in examples(page, "diff"):
        name, *lines = block.splitlines()
        path = package / name.removeprefix("# ")
        for old, new in zip(lines[::2], lines[1::2], strict=True):
            assert old[1:] in path.read_text()
            path.write_text(path.read_text().replace(old[1:], new[1:]))
    return lambda *arguments: command(*arguments, env=os.environ | {"PYTHONPATH": "copy"}, check=True)


def test_a_framework(extended):
    for name, seen, value in (("a", 30, 5), ("b", 10, 1), ("c", 20, 3)):
        save({"student": {"w": t(value)}, "clock": {"batches": seen}}, f"run/{name}.pt")
    extended("run", "--last", 2, "-o", "out.pt")
    assert load("out.pt") == {"student": {"w": t(4)}, "clock": {"batches": 30}}


def test_a_method(extended, save_run):
    extended(*save_run({"w": t(v)} for v in (10, 5)), "--method", "squares", "-o", "out.pt")
    assert load("out.pt") == {"w": t((10 + 4 * 5) / 5)}


def test_a_format(extended):
    os.mkdir("run")
    for step in (1, 3):
        np.save(f"run/step_{step}.npy", np.full((2, 3), step, np.float32))
    extended("run")
    assert np.load("averaged.npy").tolist() == [[2] * 3] * 2
    extended("run", "-o", "out.safetensors")
    assert load("out.safetensors")["array"].tolist() == [[2] * 3] * 2
