"""One average as parts and a merge, without a scheduler."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    Net,
    assert_is_average,
    averaged,
    command,
    corrupt,
    load,
    notices,
    save,
    t,
    train,
)

import distavg
from distavg.workflows import parts


def in_parts(run, output="parted.pt", count=3, **options):
    split = parts.split(run, output, count, options)
    for index in split.pending:
        parts.run_part(split.folder, index)
    parts.merge(split.folder)
    return load(output)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "ema", "decay": 0.8},
        {"only": "model_ema", "dtype": "float16"},
        {"exclude": "norm.*", "keep_optimizer": True},
    ],
)
def test_parts_give_the_single_process_result(save_run, dtype, options):
    run = save_run(train(7, dtype))
    result = in_parts(run, **options)
    saved = [load(path) for path in run]
    # By hand: e = 0.8 e + 0.2 x, from the first checkpoint on.
    coefficients = [0.8**6, *(0.2 * 0.8**age for age in range(5, -1, -1))] if "decay" in options else None
    found = {options["only"]: result} if "only" in options else {k: result[k] for k in ("model", "model_ema")}
    for section, state in found.items():
        states = [checkpoint[section] for checkpoint in saved]
        if "exclude" in options:
            states = [
                each | {k: v for k, v in states[-1].items() if k.startswith("norm.")} for each in states
            ]
        assert_is_average(state, states, coefficients)
        assert state["head.bias"].dtype == (torch.float16 if "dtype" in options else dtype)
    if "only" not in options:
        assert (result["epoch"], "optimizer" in result) == (7, "keep_optimizer" in options)
        torch.testing.assert_close(
            result.get("optimizer", {}).get("state"),
            saved[-1]["optimizer"]["state"] if "keep_optimizer" in options else None,
        )
    torch.testing.assert_close(result, averaged(run, **options))
    state = result.get("model", result)
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert torch.equal(state["frozen"], load(run[0])["model"]["frozen"].to(state["frozen"].dtype))
    assert sorted(os.listdir()) == ["out.pt", "parted.pt", "run"]
    assert distavg.plan(run, "parted.pt", **options).outputs[0].already_done


def test_parts_of_bare_safetensors_with_a_base(save_run):
    run = save_run(({"head.bias": torch.full((50,), v)} for v in (1.0, 2.0, 6.0)), "run/{}.safetensors")
    result = in_parts(run, "out.safetensors", 9, base=save(Net().state_dict(), "base.pt"))
    Net().load_state_dict(result)
    assert (result["head.bias"] == 3).all()


def test_the_plan_is_fixed_at_the_split(save_run):
    save_run({"w": t(v)} for v in (1, 3))
    assert command("split", "run", "--parts", 2, "-o", "out.pt").stdout == f"{Path.cwd()}/out.pt.parts\n0,1\n"
    save({"w": t(100)}, "run/step_3.pt")
    for step in (["part", "out.pt.parts", 0], ["part", "out.pt.parts", 1], ["merge", "out.pt.parts"]):
        assert command(*step).returncode == 0
    assert load("out.pt") == {"w": t(2)}


def test_finished_parts_are_not_redone(save_run):
    run = save_run(train(5))
    folder = parts.split(run, "out.pt", 3, {}).folder
    parts.run_part(folder, 1)
    assert parts.split(run, "out.pt", 3, {}).pending == [0, 2]
    assert parts.run_part(folder, 1).ranks[0].bytes_read == 0
    assert_is_average(in_parts(run, "out.pt")["model"], [load(path)["model"] for path in run])
    assert parts.split(run, "out.pt", 3, {}).pending is None


def test_mending_one_input_costs_one_part(save_run):
    run = save_run({"w": t(v)} for v in (torch.nan, 2, 6))
    folder = parts.split(run, "out.pt", 3, {}).folder
    for index in range(3):
        parts.run_part(folder, index)
    with pytest.raises(distavg.InputError, match=r"part 0 \(of \S+step_1.pt\): 'w' holds a NaN"):
        parts.merge(folder)
    save({"w": t(1)}, run[0])
    again = parts.split(run, "out.pt", 3, {})
    assert again.pending == [0]
    assert "Finished parts that still fit: 2." in notices(again.plan)
    assert in_parts(run, "out.pt") == {"w": t(3)}


def test_a_damaged_part_is_made_again(save_run):
    run = save_run({"w": torch.full((9000,), v)} for v in (1.0, 3.0))
    folder = parts.split(run, "out.pt", 2, {}).folder
    for index in range(2):
        parts.run_part(folder, index)
    corrupt(f"{folder}/part-0.pt")
    with pytest.raises(distavg.FormatError, match=r"part-0.pt was damaged, and is removed"):
        parts.merge(folder)
    assert parts.split(run, "out.pt", 2, {}).pending == [0]
    assert (in_parts(run, "out.pt", 2)["w"] == 2).all()


def test_another_average_takes_over_a_plan_only_by_force(save_run):
    run = save_run({"w": t(v)} for v in (1, 2, 6))
    parts.run_part(parts.split(run, "out.pt", 2, {}).folder, 0)
    for inputs, options in ((run[1:], {}), (run, {"last": 2})):
        with pytest.raises(distavg.OutputError, match="the plan of another average"):
            parts.split(inputs, "out.pt", 2, options)
    assert in_parts(run, "out.pt", 2, last=2, force=True) == {"w": t(4)}


@pytest.mark.parametrize("name", ["plan.json", "part-7.pt"])
def test_files_of_the_users_in_the_parts_folder_are_never_replaced(save_run, name):
    theirs = Path("out.pt.parts", name)
    theirs.parent.mkdir()
    theirs.write_text('{"mine": 1}')
    with pytest.raises(distavg.OutputError, match="belongs to no plan"):
        parts.split(save_run(train(2)), "out.pt", 2, {"force": True})
    assert theirs.read_text() == '{"mine": 1}'


def test_inputs_in_the_parts_folder_are_never_replaced(save_run):
    folder = parts.split(save_run(train(2)), "out.pt", 2, {}).folder
    inputs = [parts.run_part(folder, index).outputs[0].path for index in range(2)]
    with pytest.raises(distavg.OutputError, match="holds the input"):
        parts.split(inputs, "out.pt", 1, {"force": True})


def test_what_takes_the_outputs_name_after_the_split(save_run):
    save_run({"w": t(v)} for v in (1, 3))
    for output in ("run/step_9.pt", "out.pt"):
        parts.run_part(parts.split(["run"], output, 1, {}).folder, 0)
    for output in ("run/step_9.pt", "out.pt"):
        save({"w": t(9)}, output)
    assert "never replaced" in command("merge", "run/step_9.pt.parts", "--force").stderr
    assert "Pass --force" in command("merge", "out.pt.parts").stderr
    assert load("run/step_9.pt") == load("out.pt") == {"w": t(9)}
    assert command("merge", "out.pt.parts", "--force").returncode == 0
    assert load("out.pt") == {"w": t(2)}


def test_among_ranks_each_does_its_part_and_the_first_does_the_rest(save_run):
    def as_rank(rank, *arguments):
        world = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        return command(*arguments, env=os.environ | world, check=True).stdout

    run = save_run({"w": t(v)} for v in (1, 3))
    assert [bool(as_rank(rank, "split", *run, "--parts=2", "-o", "out.pt")) for rank in (1, 0)] == [
        False,
        True,
    ]
    for rank in (1, 0):
        assert as_rank(rank, "part", "out.pt.parts", rank) == f"out.pt.parts/part-{rank}.pt\n"
    assert [bool(as_rank(rank, "merge", "out.pt.parts")) for rank in (1, 0)] == [False, True]
    assert load("out.pt") == {"w": t(2)}


def test_the_merge_refuses_parts_that_are_missing_doubled_or_foreign(save_run):
    run = save_run(train(4))
    folder, other = (
        parts.split(run, name, 4, options).folder
        for name, options in (("a.pt", {}), ("b.pt", {"method": "wma"}))
    )
    parts.run_part(folder, 0)
    parts.run_part(other, 2)
    shutil.copy(f"{folder}/part-0.pt", f"{folder}/part-1.pt")
    shutil.copy(f"{other}/part-2.pt", folder)
    with pytest.raises(
        distavg.InputError,
        match="1 is a second copy of part 0, part 2 is from another plan, part 3 is missing",
    ):
        parts.merge(folder)
    assert not os.path.exists("a.pt")


def test_an_input_or_a_plan_that_changed_is_refused(save_run):
    run = save_run({"w": t(v)} for v in (1, 3))
    plan = Path(parts.split(run, "out.pt", 2, {}).folder, "plan.json")
    save({"w": t(2), "more": 1}, run[0])
    with pytest.raises(distavg.InputError, match=r"step_1.pt changed after the split"):
        parts.run_part(plan.parent, 0)
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"slices": [[0], [0]]}))
    with pytest.raises(distavg.InputError, match="damaged or was edited"):
        parts.run_part(plan.parent, 1)


@pytest.mark.parametrize("options", [{"last": "1,2"}, {"weights": "-1,2"}, {"missing": "average"}])
def test_what_parts_cannot_do_is_refused_at_the_split(save_run, options):
    with pytest.raises(distavg.UsageError, match="Parts cannot do"):
        parts.split(save_run(train(2)), "out-{last}.pt" if "last" in options else "out.pt", 2, options)
    assert os.listdir() == ["run"]


@pytest.mark.parametrize("options", [{}, {"only": "ema"}])
def test_parts_with_a_wrapper_and_tensors_in_the_envelope(save_run, options):
    run = save_run(
        {"ema": {"initted": t(1), "step": t(v), "ema_model.w": t(v)}, "loss": torch.tensor(float(v))}
        for v in (1, 2, 6)
    )
    whole = {"ema": {"initted": t(1), "step": t(6), "ema_model.w": t(3)}, "loss": 6}
    assert in_parts(run, **options) == ({"w": t(3)} if options else whole)


def test_the_merge_removes_no_part_for_another_files_damage(save_run):
    run = save_run({"model": {"w": t(v)}, "table": torch.full((9000,), 7.0)} for v in (1, 3))
    folder = parts.split(run, "out.pt", 1, {}).folder
    part = parts.run_part(folder, 0).outputs[0].path

    def fail(*_):
        raise distavg.FormatError(f"{part} is fine, and this is about another file.")

    with pytest.raises(distavg.FormatError, match="another file"):
        parts.merge(folder, progress=fail)
    assert os.path.exists(part)
