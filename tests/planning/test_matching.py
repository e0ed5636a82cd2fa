"""Names, heads and tokenizers that differ between the checkpoints."""

import json

import pytest
import torch
from helpers import assert_is_average, averaged, load, notices, save, t, write
from torch import nn

import distavg


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", [1, -1])
def test_the_old_and_the_new_names_of_weight_norm_match(save_run, order):
    old, new = nn.utils.weight_norm(nn.Linear(3, 2)), nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    states = [old.state_dict(), new.state_dict()]
    old_as_new = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    old_as_new.load_state_dict(states[0])
    found = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    found.load_state_dict(averaged(save_run(states[::order])))
    assert_is_average(found.state_dict(), [old_as_new.state_dict(), states[1]])


@pytest.mark.parametrize(
    ("wrapper", "only"), [("", "state_dict.net"), ("_orig_mod.", "state_dict.net"), (None, "net")]
)
def test_only_goes_on_into_a_section(save_run, wrapper, only):
    nets = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2)]
    wholes = [nn.ModuleDict({"net": net, "network": nn.Linear(1, k)}) for k, net in enumerate(nets, 1)]
    states = [whole.state_dict(prefix=wrapper or "") for whole in wholes]
    result = averaged(save_run(states if wrapper is None else ({"state_dict": s} for s in states)), only=only)
    assert_is_average(result, [net.state_dict() for net in nets])
    assert result._metadata["1"] == {"version": 2}


@pytest.mark.filterwarnings("ignore")
def test_a_head_that_one_folder_ties_is_its_embedding():
    import transformers

    for folder, embedding, head in (("tied", 1, None), ("own", 3, 5)):
        config = transformers.GPT2Config(
            vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, tie_word_embeddings=not head
        )
        model = transformers.GPT2LMHeadModel(config)
        model.lm_head.weight.data.fill_(head or 0)
        model.transformer.wte.weight.data.fill_(embedding)
        model.save_pretrained(folder)
    for options in ({}, {"missing": "average"}):
        distavg.average(["tied", "own"], "out", force=True, **options)
        model = transformers.GPT2LMHeadModel.from_pretrained("out")
        assert (model.transformer.wte.weight.unique().item(), model.lm_head.weight.unique().item()) == (2, 3)
        with pytest.raises(distavg.MismatchError, match="--reference own"):
            distavg.plan(["own", "tied"], **options)
    with pytest.raises(distavg.MismatchError, match="If it is tied") as refusal:
        distavg.plan(["tied/model.safetensors", "own/model.safetensors"])
    assert "--missing" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content", "difference"),
    [
        ("added_tokens.json", lambda word: {word: 7}, "token 7 is '<tool>', not '<think>'"),
        (
            "tokenizer.json",
            lambda word: {"added_tokens": [{"id": 7, "content": word}]},
            "token 7 is '<tool>'",
        ),
        ("tokenizer.json", lambda word: {"model": {"vocab": [["a", 0], [word, 0]]}}, "token 1 is '<tool>'"),
        ("tokenizer_config.json", lambda word: {"added_tokens_decoder": {"7": {"content": word}}}, "token 7"),
        ("tokenizer_config.json", lambda word: {"chat_template": word}, "chat template"),
        ("chat_template.jinja", lambda word: word, "chat template"),
        ("tokenizer.model", lambda word: word, "tokenizer.model is another"),
        ("tokenizer_config.json", lambda word: {"name_or_path": word}, None),
    ],
)
def test_tokenizers_that_differ_are_named(name, content, difference):
    for folder, word in (("a", "<tool>"), ("b", "<think>")):
        save({"w": t(len(word))}, f"{folder}/model.safetensors")
        write(f"{folder}/{name}", json.dumps(content(word)))
    found = notices(distavg.plan(["a", "b"]))
    assert difference in found if difference else not found


def test_what_is_no_weight_gets_no_notice(save_run):
    envelope = {"loss_history": t(3, 2), "lr_scheduler": {"base": t(1, 2)}}
    ema = {"initted": torch.tensor(1.0), "step": torch.tensor(5.0), "ema_model.w": t(1)}
    report = distavg.average(
        save_run({"model": {"w": t(k)}, "ema": ema} | envelope for k in (1, 3)), "out.pt"
    )
    assert not report.notices
    assert load("out.pt")["model"] == {"w": t(2)}
