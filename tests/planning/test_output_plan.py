"""A plan is data: another process can take it, lay it out and fill it."""

import argparse
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Net, files_under, load, pack, save, save_folders, t, train

import distavg
from distavg.formats import members, registry
from distavg.options import resolve
from distavg.run import Run

FILL = """
import pickle, sys
from distavg.run import start

plan = pickle.load(sys.stdin.buffer)
with start(plan.selection.choices[0].options) as run:
    run.fill(plan.selection, run.lay_out(plan))
"""


def rich(checkpoint):
    cycle = argparse.Namespace(array=np.zeros(1_100_000, np.uint8), by_tensor={t(7): 1})
    cycle.me = cycle
    return checkpoint | {"args": cycle, "module": Net(), "history": [t(1, 2)]}


def torch_files(**how):
    return [save(rich(each), f"run/{each['epoch']}.pt", **how) for each in train(3)]


def safetensors_files():
    return [
        save({"w": t(v), "n": torch.tensor(v)}, f"run/{v}.safetensors", metadata={"a": "b"}) for v in (1, 3)
    ]


def dcp_folders():
    for each in train(2):
        state = {"model": each["model"], "step": each["epoch"], "train_state": {"table": t(1, 2)}}
        dcp.save(state, checkpoint_id=f"run/step-{each['epoch']}")
    return "run"


def bin_folders():
    for each in train(2):
        save(each["model"], f"run/checkpoint-{each['epoch']}/pytorch_model.bin")
        Path(f"run/checkpoint-{each['epoch']}/config.json").write_text('{"dtype": "float32"}')
    return "run"


def member_folders():
    for each in train(2):
        save(each, f"run/step_{each['epoch']}/net.pt")
        dcp.save(
            {"model": each["model"], "step": each["epoch"]}, checkpoint_id=f"run/step_{each['epoch']}/critic"
        )
    return "run"


def archives(suffix):
    return [pack(f"{k}{suffix}", {"policy.pth": {"w": t(k)}, "data": b"{}"}) for k in (1, 3)]


CASES = {
    "folder": [(member_folders, "out", {})],
    "tar archive": [(lambda: archives(".nemo"), "out.nemo", {})],
    "zip archive": [(lambda: archives(".zip"), "out.zip", {})],
    "torch": [
        (torch_files, "out.pt", {"keep_optimizer": True}),
        (torch_files, "{last}.pt", {"last": [2, 3]}),
    ],
    "torch (legacy)": [(lambda: torch_files(_use_new_zipfile_serialization=False), "out", {})],
    "safetensors": [(safetensors_files, "out.safetensors", {})],
    "DCP folder": [(dcp_folders, "out", {})],
    "DCP": [(dcp_folders, "out", {"only": "model"})],
    "Hugging Face folder": [
        (lambda: save_folders([1, 3]), "out", {}),
        (bin_folders, "out", {"dtype": "float16"}),
    ],
}


def test_every_format_has_a_case():
    assert set(CASES) == {
        known.name for known in (*registry.FILE_FORMATS, *registry.FOLDER_FORMATS, members.DCP)
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "make", "output", "options"), [(name, *case) for name, cases in CASES.items() for case in cases]
)
def test_a_plan_that_was_pickled_into_another_process_gives_the_same_bytes(name, make, output, options):
    inputs, run = make(), Run.for_headers(resolve(options))
    plan = run.plan(run.find_and_select(inputs, f"there/{output}"))
    assert plan.outputs[0].contents.form.format == name
    subprocess.run([sys.executable, "-c", FILL], input=pickle.dumps(plan), check=True)
    distavg.average(inputs, f"here/{output}", **options)
    assert files_under("there") == files_under("here") != {}


@pytest.mark.parametrize("output", ["out", "out.pt", "out.safetensors"])
def test_laying_a_plan_out_changes_nothing_in_it(output):
    run = Run.for_headers(resolve({}))
    plan = run.plan(run.find_and_select(bin_folders(), output))
    before = pickle.dumps(plan)
    run.lay_out(plan)
    assert pickle.dumps(plan) == before


def test_a_tensor_that_is_a_key_is_copied():
    distavg.average(torch_files(), "out.pt")
    assert list(load("out.pt", weights_only=False)["args"].by_tensor) == [t(7)]
