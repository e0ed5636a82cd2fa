"""Runs that real sharded trainers wrote, given as a folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_is_sum, command, files_under, load, load_anything, notices, torchrun, watched

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")
WITH_LIKE = ["accelerate-fsdp", "dcp-hf-shards", "deepspeed-zero2", "deepspeed-zero3", "fsdp-ranks"]
JOINED = [*WITH_LIKE, "dcp-no-collectives", "lightning-dcp", "megatron-dist"]
IN_BFLOAT16 = ("megatron-dist", "megatron-ranks")  # Their models are roundings of the truth.


def truths(folder):
    return [load(path) for path in sorted((folder / "truth").iterdir())]


def assert_is_mean(found, folder, names=None):
    states = truths(folder)
    for name in names or states[0]:
        inputs = [state[name].bfloat16() if folder.name in IN_BFLOAT16 else state[name] for state in states]
        assert_is_sum(found[name], inputs)


def dcp_tensors(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(e.size, dtype=e.properties.dtype)
        for name, e in entries.items()
        if hasattr(e, "size")
    }
    dcp.load(state, checkpoint_id=folder)
    return state


def without(prefix, state):
    return {name.removeprefix(prefix): value for name, value in state.items()}


def safetensors_in(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load(path).items()}


def shards_in(folder, pattern):
    ranks = [load(path, weights_only=False) for path in sorted(Path(folder).glob(pattern))]
    return {name: torch.cat([rank[name]._local_tensor for rank in ranks]) for name in ranks[0]}


def megatron_ranks(folder):
    files = {path.parent.name: load(path, weights_only=False) for path in Path(folder).glob("*/*.pt")}
    return {f"{rank}/{name}": value for rank, file in files.items() for name, value in file["model"].items()}


OWN_LAYOUTS = {
    "accelerate-fsdp": lambda out: without("model.", dcp_tensors(f"{out}/pytorch_model_fsdp_0")),
    "dcp-hf-shards": safetensors_in,
    "dcp-no-collectives": lambda out: without("model.", dcp_tensors(out)),
    "deepspeed-zero2": safetensors_in,
    "deepspeed-zero3": safetensors_in,
    "fsdp-ranks": lambda out: shards_in(out, "actor/model_*.pt"),
    "lightning-dcp": lambda out: without("state_dict.", dcp_tensors(out)),
    "megatron-dist": dcp_tensors,
    "megatron-ranks": megatron_ranks,
}


@pytest.mark.parametrize("name", OWN_LAYOUTS)
def test_a_watch_of_a_run_that_keeps_one(real_runs, name):
    watched(real_runs / name / "run", "out")
    assert_is_mean(OWN_LAYOUTS[name]("out"), real_runs / name)


@pytest.mark.parametrize("name", OWN_LAYOUTS)
def test_the_folder_alone_gives_the_mean_without_an_optimizer(real_runs, name):
    report = distavg.average(real_runs / name / "run", "out")
    truth = json.loads((real_runs / name / "truth.json").read_text())["checkpoints"]
    assert [each.step for each in report.outputs[0].checkpoints] == [row["step"] for row in truth]
    found = OWN_LAYOUTS[name]("out")
    assert_is_mean(found, real_runs / name)
    assert not [
        key for key in (*found, *files_under("out")) if "optim" in key and "model_optim_rng" not in key
    ]
    assert distavg.average(real_runs / name / "run", "out").outputs[0].already_done


@pytest.mark.parametrize("name", JOINED)
def test_one_file_has_the_whole_model(real_runs, name):
    report = distavg.average(real_runs / name / "run", "out.safetensors")
    assert load("out.safetensors").keys() == truths(real_runs / name)[0].keys()
    assert_is_mean(load("out.safetensors"), real_runs / name)
    assert name == "dcp-hf-shards" or report.ranks[0].bytes_verified == report.ranks[0].bytes_read


@pytest.mark.parametrize("name", WITH_LIKE)
@pytest.mark.parametrize("has_weights", [True, False])
def test_like_gives_a_folder_that_transformers_loads(real_runs, name, has_weights):
    import transformers

    like = shutil.copytree(
        real_runs / name / "like", "like", ignore=None if has_weights else shutil.ignore_patterns("model*")
    )
    distavg.average(real_runs / name / "run", "out", like=like, max_shard_size="2kB")
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        "out", dtype="auto", output_loading_info=True
    )
    assert not any(problems.values())
    assert_is_mean(model.state_dict(), real_runs / name)
    assert {tensor.dtype for tensor in safetensors_in("out").values()} == {model.dtype}
    if has_weights:
        assert set(os.listdir("out")) == {*os.listdir(like), "distavg.json"}
    else:
        assert "model-00001-of-0000" in " ".join(os.listdir("out"))


@pytest.mark.parametrize(
    ("name", "members"), [("megatron-dist", ["common.pt", "metadata.json"]), ("lightning-dcp", ["meta.pt"])]
)
def test_a_dcp_folder_keeps_the_files_that_its_loader_needs(real_runs, name, members):
    reference = distavg.average(real_runs / name / "run", "out").outputs[0].reference
    assert [files_under("out")[member] for member in members] == [files_under(reference)[m] for m in members]


@pytest.mark.parametrize(
    ("name", "metric"), [("lightning-dcp", "val_loss"), ("deepspeed-zero3", "eval_loss")]
)
def test_their_scores_are_read(real_runs, name, metric):
    truth = json.loads((real_runs / name / "truth.json").read_text())["checkpoints"]
    plan = distavg.plan(real_runs / name / "run", best=3, metric=metric)
    assert [each.score for each in plan.outputs[0].checkpoints] == [row["scores"][metric] for row in truth]


def test_lightnings_ckpt_stays_a_folder_and_one_file_has_its_envelope(real_runs):
    for output in ("out.ckpt", "out.pt"):
        distavg.average(real_runs / "lightning-dcp" / "run", output)
    assert "meta.pt" in os.listdir("out.ckpt")
    assert (load("out.pt")["global_step"], load("out.pt")["pytorch-lightning_version"]) == (12, "2.6.6")
    assert_is_mean(load("out.pt")["state_dict"], real_runs / "lightning-dcp")


def tensors_under(tree, path=""):
    if torch.is_tensor(tree):
        return {path: getattr(tree, "_local_tensor", tree)}
    children = (
        tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    )
    return {
        name: value
        for key, child in children
        for name, value in tensors_under(child, f"{path}/{key}").items()
    }


def all_tensors(folder):
    """By path, the checkpoint's own step aside."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        name = "/".join(part for part in path.relative_to(folder).parts if not part.startswith("global_step"))
        if path.name == ".metadata":
            found |= tensors_under(dcp_tensors(path.parent), name)
        elif path.suffix in (".pt", ".safetensors"):
            found |= tensors_under(
                load(path) if path.suffix != ".pt" else load_anything(path.read_bytes()), name
            )
    return found


@pytest.mark.parametrize(
    ("name", "masters"),
    [
        ("deepspeed-zero2", "single_partition_of_fp32_groups"),
        ("deepspeed-zero3", "fp32_flat_groups"),
        ("megatron-dist", "fp32_param"),
        ("megatron-ranks", "fp32_from_fp16_params"),
        ("fsdp-ranks", "model_world_size"),
        ("accelerate-fsdp", "pytorch_model_fsdp"),
    ],
)
@pytest.mark.parametrize("how", ["one process", "parts"])
def test_to_resume_the_masters_are_averaged_and_the_moments_are_the_references(real_runs, name, masters, how):
    run = real_runs / name / "run"
    chosen = [each.path for each in distavg.plan(run).outputs[0].checkpoints]
    if how == "parts":
        from distavg.workflows import parts

        split = parts.split([str(run)], "out", 2, {"keep_optimizer": True})
        for index in split.pending:
            parts.run_part(split.folder, index)
        parts.merge(split.folder)
    else:
        distavg.average(run, "out", keep_optimizer=True)
    found, inputs = all_tensors("out"), list(map(all_tensors, chosen))
    assert found.keys() == inputs[-1].keys()
    averaged, moments = [key for key in found if masters in key], [key for key in found if "_avg" in key]
    assert averaged
    assert moments
    for key in averaged:
        torch.testing.assert_close(found[key], sum(each[key] for each in inputs) / 3)
    assert all(torch.equal(found[key], inputs[-1][key]) for key in moments)


def test_both_copies_of_a_zero_2_model_are_the_mean_of_the_masters(real_runs):
    (output,) = distavg.average(real_runs / "deepspeed-zero2" / "run", "out").outputs
    assert [entry.entry for entry in output.entries if entry.action == "averaged"] == ["weights"]
    module = load_anything(Path("out/global_step12/mp_rank_00_model_states.pt").read_bytes())["module"]
    assert {tensor.dtype for tensor in module.values()} == {torch.bfloat16}
    torch.testing.assert_close(dict(module), load("out/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["deepspeed-zero2", "deepspeed-zero3"])
@pytest.mark.parametrize(
    ("folder", "tag"),
    [("epoch=0-step={}.ckpt", "checkpoint"), ("model-{}.ckpt", "tag"), ("save_{}", "model")],
)
def test_deepspeeds_files_under_any_tag_in_a_folder_for_each_step(real_runs, name, folder, tag):
    for step in (8, 10, 12):
        own = f"run/{folder.format(step)}"
        shutil.copytree(real_runs / name / f"run/checkpoint-{step}/global_step{step}", f"{own}/{tag}")
        Path(own, "latest").write_text(tag)
    distavg.average("run", "out.safetensors")
    assert_is_mean(load("out.safetensors"), real_runs / name)
    distavg.average("run", "resume", keep_optimizer=True)
    assert files_under("resume").keys() == {*files_under(own), "distavg.json"}
    distavg.average("run", "out")
    assert ("model.safetensors" if name.endswith("3") else tag) in os.listdir("out")


def test_one_file_of_each_step_is_no_way_to_resume_or_no_model(real_runs):
    models = sorted((real_runs / "deepspeed-zero2").rglob("*_model_states.pt"))
    assert "keeps nothing" in notices(distavg.plan(models, keep_optimizer=True))
    with pytest.raises(distavg.InputError, match="one rank's chunks"):
        distavg.plan(sorted((real_runs / "lightning-dcp").rglob("__0_0.distcp")))


def test_a_missing_optimizer_file_matters_only_for_resuming(real_runs):
    shutil.copytree(real_runs / "fsdp-ranks" / "run", "run")
    Path("run/global_step_12/actor/optim_world_size_2_rank_1.pt").unlink()
    assert len(distavg.plan("run").outputs[0].checkpoints) == 3
    with pytest.raises(distavg.FormatError, match=r"lacks actor/optim_world_size_2_rank_1\.pt"):
        distavg.plan("run", keep_optimizer=True)


def test_of_zero_3_only_the_masters_are_read(real_runs):
    report = distavg.average(real_runs / "deepspeed-zero3" / "run", "out")
    assert report.ranks[0].bytes_read == 3 * sum(
        v.nbytes for v in truths(real_runs / "deepspeed-zero3")[0].values()
    )


def test_zero_2_zero_3_and_dcp_are_one_kind_of_input(real_runs):
    names = ["deepspeed-zero2", "deepspeed-zero3", "dcp-hf-shards"]
    inputs = [distavg.plan(real_runs / name / "run").outputs[0].reference for name in names]
    distavg.average(inputs, "out.safetensors")
    states = [load(real_runs / name / "truth" / "12.safetensors") for name in names]
    for key, tensor in load("out.safetensors").items():
        assert_is_sum(tensor, [state[key] for state in states])


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("deepspeed-zero2", "checkpoint-10/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("deepspeed-zero3", "checkpoint-8/global_step8/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("deepspeed-zero3", "checkpoint-12/global_step12/zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("fsdp-ranks", "global_step_10/actor/model_world_size_2_rank_1.pt"),
        ("fsdp-ranks", "global_step_12/actor/model_world_size_2_rank_0.pt"),
        ("dcp-no-collectives", "step-10/__1.metadata"),
        ("dcp-no-collectives", "step-10/__1_0.distcp"),
        ("megatron-dist", "iter_0000008/__1_0.distcp"),
        ("megatron-ranks", "iter_0000010/mp_rank_01"),
        ("megatron-ranks", "iter_0000012/mp_rank_00"),
        ("dcp-hf-shards", "step-10/shard-00001-model-00001-of-00001.safetensors"),
        ("dcp-hf-shards", "step-12/shard-00002-model-00001-of-00001.safetensors"),
    ],
)
def test_a_missing_rank_is_named_before_any_work(real_runs, name, lost):
    path = Path(shutil.copytree(real_runs / name / "run", "run"), lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(
        distavg.InputError, match=path.name.partition("-model")[0] + "|lacks the others"
    ) as refusal:
        distavg.plan("run")
    assert not refusal.value.advice


@pytest.mark.parametrize("options", [{"output": "x.pt"}, {"output": "x.safetensors"}, {"like": "like"}])
def test_megatrons_rank_files_are_not_joined(real_runs, options):
    shutil.copytree(real_runs / "fsdp-ranks" / "like", "like")
    with pytest.raises(distavg.DistavgError, match=r"tools/checkpoint/convert\.py"):
        distavg.plan(real_runs / "megatron-ranks" / "run", **options)
    assert "latest_checkpointed_iteration.txt" in notices(distavg.plan(real_runs / "megatron-ranks" / "run"))


def test_a_damaged_master_fails_its_crc(real_runs):
    path = next(Path(shutil.copytree(real_runs / "deepspeed-zero3" / "run", "run")).rglob("*rank_1*optim*"))
    master = load_anything(path.read_bytes())["optimizer_state_dict"]["fp32_flat_groups"][0]
    data = bytearray(path.read_bytes())
    data[data.index(master.detach().numpy().tobytes()) + 40] ^= 1
    path.write_bytes(data)
    with pytest.raises(distavg.FormatError, match="fail their CRC"):
        distavg.average("run", "out")


@pytest.mark.parametrize("name", ["deepspeed-zero3", "fsdp-ranks"])
def test_like_on_ranks_in_parts_and_from_s3(real_runs, ranks, s3, name):
    for folder in ("run", "like"):
        for path in Path(shutil.copytree(real_runs / name / folder, folder)).rglob("*"):
            if path.is_file():
                s3.put(path)
    assert ranks.call(3, distavg.average, "run", "on ranks", like="like")[0].backend == "gloo"
    distavg.average(f"{s3.url}/run", "from s3", like=f"{s3.url}/like")
    split = ["split", "run", "--like", "like", "--parts", 2, "-o", "parted"]
    for step in (split, ["part", "parted.parts", 0], ["part", "parted.parts", 1], ["merge", "parted.parts"]):
        command(*step, check=True)
    for output in ("on ranks", "from s3", "parted"):
        torch.testing.assert_close(safetensors_in(output), safetensors_in("from s3"))
    assert_is_mean(safetensors_in("from s3"), real_runs / name)


def test_under_torchrun(real_runs):
    done = torchrun(
        2, real_runs / "deepspeed-zero2" / "run", "--keep-optimizer", "--max-shard-size", "1GB", "-o", "out"
    )
    assert done.returncode == 0, done.stderr
    assert_is_mean(safetensors_in("out"), real_runs / "deepspeed-zero2")
