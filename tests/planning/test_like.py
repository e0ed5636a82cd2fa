"""--like: the average in the form of another checkpoint."""

import json
import os

import pytest
import torch
from helpers import Net, assert_is_average, files_under, load, save, stepped, t, write

import distavg

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_pipeline_whose_unet_is_the_averaged_ema(real_runs):
    import diffusers

    run = real_runs / "diffusers-finished" / "run"
    unet = diffusers.UNet2DModel.from_pretrained(run / "unet")
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
    unet.half().save_pretrained("pipeline/unet", variant="fp16")
    other = save({"decoder.weight": t(7)}, "pipeline/vae/diffusion_pytorch_model.safetensors")
    distavg.average(run, "out", only="unet_ema", like="pipeline")
    emas = [load(path) for path in run.glob("checkpoint-*/unet_ema/*.safetensors")]
    assert_is_average(diffusers.DDPMPipeline.from_pretrained("out").unet.state_dict(), emas)
    half = load("out/unet/diffusion_pytorch_model.fp16.safetensors")
    assert_is_average(half, emas)
    assert {tensor.dtype for tensor in half.values()} == {torch.float16}
    assert files_under("out").keys() == {*files_under("pipeline"), "distavg.json"}
    assert files_under("out/vae") == files_under(os.path.dirname(other))


def test_a_torch_file_gives_its_wrappers_dtypes_ties_and_envelope_and_no_weight(save_run):
    nets = [Net() for _ in range(3)]
    for count, net in enumerate(nets):
        net.norm.num_batches_tracked += count
    untied = [{name: value.clone() for name, value in net.state_dict().items()} for net in nets[:2]]
    like = {"state_dict": nets[2].half().state_dict(prefix="module."), "noise": t(4, 2), "epoch": 9}
    save(like | {"optimizer": {"state": {0: t(1)}, "param_groups": []}}, "like.ckpt")
    distavg.average(save_run(untied, "run/{}.safetensors"), like="like.ckpt")
    result = load("averaged.ckpt")
    state = {name.removeprefix("module."): value for name, value in result.pop("state_dict").items()}
    assert_is_average(state, untied)
    assert state["embed.weight"].dtype == torch.float16
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    assert (result["noise"].tolist(), result["epoch"], len(result)) == ([4, 2], 9, 2)


def test_a_mismatch_lists_both_sides_names(save_run):
    run = save_run({"net.a": t(k), "b": t(k, k), "c": t(k)} for k in (1, 3))
    like = save({"model.a": t(0), "b": t(0), "c": t(0)}, "like.safetensors")
    expected = r"Only it has model.a\. Only the average has net.a\. In the average, b is \[2\], not \[1\]"
    with pytest.raises(distavg.MismatchError, match=expected):
        distavg.plan(run, like=like)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_head_that_was_saved_once_more_is_dropped_only_if_it_is_the_embedding(save_run, is_tied):
    embeddings = [torch.randn(4, 3) for _ in range(2)]
    run = save_run({"embed.weight": w, "lm_head.weight": w + (0 if is_tied else 1)} for w in embeddings)
    save({"embed.weight": torch.zeros(4, 3)}, "like/model.safetensors")
    write("like/config.json", json.dumps({"tie_word_embeddings": True}))
    if is_tied:
        distavg.average(run, "out", like="like")
        assert_is_average(load("out/model.safetensors"), [{"embed.weight": w} for w in embeddings])
    else:
        with pytest.raises(distavg.MismatchError, match=r"Only the average has lm_head.weight"):
            distavg.plan(run, like="like")


def test_what_like_does_not_go_with(save_run):
    run, like = save_run([stepped(1), stepped(3)]), save({"w": t(0)}, "like.pt")
    with pytest.raises(distavg.OutputError, match="never replaced"):
        distavg.average(run, like, like=like, force=True)
    with pytest.raises(distavg.UsageError, match="keep-optimizer"):
        distavg.plan(run, like=like, keep_optimizer=True)
    with pytest.raises(distavg.UsageError, match="needs an output path"):
        distavg.average_checkpoints(run, like=like)
    with pytest.raises(distavg.UsageError, match="such as 5GB"):
        distavg.plan(run, like=like, max_shard_size="large")
    assert distavg.average_checkpoints(run, "out.pt", like=like) == {"w": t(2)}


def language_model(value, prefix="", layer="model.layers.{}.mlp.weight"):
    names = ["model.embed_tokens.weight", *map(layer.format, range(3)), "lm_head.weight"]
    return {prefix + name: torch.full((5, 4), float(value)) for name in names}


@pytest.mark.parametrize(
    ("names", "config", "message"),
    [
        ({}, {"num_hidden_layers": 4}, "4 layers, and the average has 3 in model.layers"),
        ({}, {"num_hidden_layers": 1}, "1 layers"),
        ({}, {"hidden_size": 8}, "width of 8"),
        ({"layer": "decoder.layers.{}.self_attention.linear_qkv.weight"}, {}, "are Megatron's"),
        ({"prefix": "base_model.model."}, {}, "with adapters"),
        ({"prefix": "net."}, {}, "lies under 'net'"),
    ],
)
def test_a_config_alone_refuses_a_model_that_it_cannot_describe(save_run, names, config, message):
    write(
        "like/config.json", json.dumps({"vocab_size": 5, "hidden_size": 4, "num_hidden_layers": 3} | config)
    )
    run = save_run([{"state_dict": language_model(value, **names)} for value in (1, 3)])
    with pytest.raises(distavg.MismatchError, match=message) as refusal:
        distavg.plan(run, like="like")
    for advice in refusal.value.advice:
        report = distavg.average(run, "out", like="like", **advice.options)
        torch.testing.assert_close(load("out/model.safetensors"), language_model(2))
        assert "no weights to compare names with" in " ".join(report.notices)
