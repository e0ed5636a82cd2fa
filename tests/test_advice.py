"""Each way out that an error offers is in its text, and gives the right result when it is taken."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from helpers import load, pack, save, stepped, t, write

import distavg

CASES = {}


def case(function):
    """It returns the inputs, the options, and for each piece of advice the values of the output's weights."""
    CASES[function.__name__] = function
    return function


def files(values, folder="run"):
    """Each is newer than the one before."""
    paths = [
        save(v if isinstance(v, dict) else {"w": t(v)}, f"{folder}/{name}") for name, v in values.items()
    ]
    for time, path in enumerate(paths):
        os.utime(path, (time, time))
    return paths


@case
def two_models():
    files({"D_9.pth": 1, "D_10.pth": 3, "G_9.pth": 10, "G_10.pth": 30})
    return "run", {}, [[2], [20]]


@case
def nemo_with_an_ema():
    names = ("m--val_loss=0.9-epoch=1", "m--val_loss=0.5-epoch=2", "m--val_loss=0.7-epoch=3-last")
    for k, name in enumerate(names, 1):
        files({f"{name}.ckpt": stepped(k, k), f"{name}-EMA.ckpt": stepped(10 * k, k)})
    return "run", {"last": 2}, [[2.5], [25]]


@case
def profiles_in_a_folder_with_an_odd_name():
    files(
        {"0.9.pt": 1, "0.10.pt": 3, "1.9.pt": 10, "1.10.pt": 30, "10.9.pt": 5, "10.10.pt": 7}, "it's [a] run"
    )
    return "it's [a] run", {"last": 1}, [[3], [30], [7]]


@case
def two_seeds_and_two_rates():
    files(
        {f"lr{rate}_step{step}.pt": scale * step for rate, scale in ((0.01, 1), (0.1, 10)) for step in (1, 3)}
    )
    return "run", {}, [[2], [20]]


@case
def one_name_inside_another():
    files({"net_1.pt": 1, "net_3.pt": 3, "net_1_ema.pt": 10, "net_3_ema.pt": 30})
    return "run", {}, [[2], [20]]


@case
def two_runs():
    files({"a/step_1.pt": 1, "a/step_3.pt": 3, "b/weights/step_1.pt": 10, "b/weights/step_3.pt": 30})
    return "run", {}, [[2], [20]]


@case
def a_series_at_the_top_and_one_in_checkpoints():
    files({"a_1.pt": 1, "a_3.pt": 3, "checkpoints/step_1.pt": 10, "checkpoints/step_3.pt": 30})
    return "run", {}, [[2], [20]]


@case
def folds():
    files({"fold_1/final.pt": 1, "fold_2/final.pt": 3})
    return "run", {}, [[2]]


@case
def folders_with_members_and_no_known_steps():
    files({"try_1/a.pt": 1, "try_1/b.pt": 10, "try_2/a.pt": 3, "try_2/b.pt": 30})
    return "run", {}, [[2, 20]]


@case
def members_as_files():
    return files({"step_1/a.pt": 1, "step_1/b.pt": 10, "step_2/a.pt": 3, "step_2/b.pt": 30}), {}, [[2, 20]]


@case
def members_by_a_glob():
    members_as_files()
    return "run/*/*.pt", {}, [[2, 20]]


@case
def a_run_in_an_archive():
    return pack("run.zip", {"step_1.pt": {"w": t(1)}, "step_2.pt": {"w": t(3)}}), {}, [[2]]


@case
def two_runs_over_the_same_steps():
    files({"b/step_1.pt": 10, "b/step_2.pt": 30, "a/step_1.pt": 1, "a/step_2.pt": 3})
    return ["run/a", "run/b"], {"last": 1}, [[3], [30], [30], [3]]


@case
def one_without_a_step():
    return files({"step_1.pt": 1, "step_2.pt": 3, "other.pt": 9})[::-1], {"last": 1}, [[3], [1], [9]]


@case
def in_the_order_of_a_shell():
    return sorted(files({"v_9/w.pt": 1, "v_10/w.pt": 3})), {"last": 1}, [[3], [1], [3]]


@case
def no_steps_at_all():
    files({"warm.pt": 1, "cold.pt": 3})
    return "run", {"last": 1}, [[1], [3]]


@case
def an_order_by_steps_that_are_not_there():
    return files({"warm.pt": 1, "cold.pt": 3}), {"order": "step", "last": 1}, [[3]]


@case
def too_few():
    return files({"1.pt": 1, "2.pt": 3}), {"last": 3}, [[2]]


@case
def no_direction():
    return (
        files({"1.pt": stepped(1, gain=5), "2.pt": stepped(3, gain=2)}),
        {"best": 1, "metric": "gain"},
        [[3], [1]],
    )


@case
def two_metrics():
    run = files({"1.pt": stepped(1, a_loss=1, b_loss=2), "2.pt": stepped(3, a_loss=2, b_loss=1)})
    return run, {"best": 1, "metric": "loss"}, [[1], [3]]


@case
def a_reference_that_is_not_selected():
    run = files({"1.pt": 1, "2.pt": 3, "3.pt": 5})
    return run, {"last": 2, "reference": run[0]}, [[4], [4]]


@case
def coefficients_without_a_sum():
    return files({"1.pt": 1, "2.pt": 3}), {"weights": [-1, 1]}, [[2]]


@case
def a_negative_variance():
    run = files({f"{k}.pt": {"w": t(k), "bn.running_var": t(v)} for k, v in ((1, 9), (2, 1))})
    return run, {"weights": [-1, 2]}, [[1, 3]]


@case
def a_section_that_one_lacks():
    return files({"1.pt": stepped(1), "2.pt": stepped(3, model_ema={"w": t(7)})}), {}, [[2], [2, 7]]


@case
def a_tensor_that_one_lacks():
    return files({"1.pt": 1, "2.pt": {"w": t(3), "b": t(7)}}), {}, [[2, 7]]


@case
def shapes_that_differ():
    return files({"1.pt": {"w": t(1), "h[0]": t(1, 1)}, "2.pt": {"w": t(3), "h[0]": t(7)}}), {}, [[2, 7]]


@case
def a_section_that_is_not_there():
    return files({"1.pt": stepped(1), "2.pt": stepped(3)}), {"only": "modle"}, [[2]]


@case
def no_main_section():
    return files({"1.pt": {"G": {"a.w": t(1)}, "D": {"a.w": t(5)}}, "2.pt": {"a.w": t(3)}}), {}, [[2], [4]]


@case
def two_sections_for_safetensors():
    run = files({f"{k}.pt": stepped(k, model_ema={"w": t(9)}) for k in (1, 3)})
    return run, {"output": "out.safetensors"}, [[2]]


@case
def an_output_of_another_format():
    return files({"1.pt": 1, "2.pt": 3}), {"output": "out.nemo"}, [[2]]


@case
def an_output_in_the_way():
    return files({"1.pt": 1, "2.pt": 3}), {"output": save({"w": t(9)}, "out.pt")}, [[2]]


@case
def a_reference_that_ties_its_head():
    files(
        {
            "own/model.safetensors": {"embed.weight": t(3), "lm_head.weight": t(5)},
            "tied/model.safetensors": {"embed.weight": t(1)},
        }
    )
    write("run/own/config.json", '{"tie_word_embeddings": false}')
    write("run/tied/config.json", "{}")
    return ["run/own", "run/tied"], {}, [[2, 3]]


def weights_under(output):
    def values(tree):
        if torch.is_tensor(tree):
            return tree.tolist()
        return [value for inner in tree.values() for value in values(inner)] if isinstance(tree, dict) else []

    paths = [path for path in Path(output).rglob("*") if path.suffix != ".json"] or [output]
    return sorted(value for path in paths for value in values(load(path)))


@pytest.mark.parametrize("name", CASES)
def test_advice_works(name):
    inputs, options, expected = CASES[name]()
    with pytest.raises(distavg.DistavgError) as refusal:
        distavg.average(inputs, **options)
    error, results = refusal.value, []
    for advice in error.advice:
        report = distavg.average(advice.inputs or inputs, **options | advice.options | {"force": True})
        results.append(weights_under(report.outputs[0].path))
        assert shlex.split(str(advice))[: len(advice.inputs)] == list(advice.inputs)
    assert results == expected
    offered = {
        f"--{option.replace('_', '-')}" for advice in error.advice for option in (*advice.options, *options)
    }
    assert set(re.findall(r"(?<![\w-])--[a-z-]+", str(error))) <= offered
