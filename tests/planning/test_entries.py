"""What happens to each entry, and the faults that users of other averagers report."""

import io
import zipfile
from collections import OrderedDict

import pytest
import torch
from helpers import Net, assert_is_average, averaged, load, notices, save, t, train
from torch import nn

import distavg
from distavg import InputError, MismatchError

INF, NAN = float("inf"), float("nan")


def test_tied_tensors_are_averaged_once_and_stay_tied(save_run):
    run = save_run({"a": w, "b": w} for w in (t(1), t(3)))
    result = averaged(run)
    assert result["a"].item() == result["b"].item() == 2
    assert result["a"].data_ptr() == result["b"].data_ptr()
    assert distavg.plan(run).bytes_to_read == 8


def test_ties_are_written_under_each_name_in_safetensors(save_run, small_pieces):
    run = save_run({"a": w, "between": w + 1, "b": w} for w in torch.randn(3, 9000).clone().unbind())
    result = averaged(run, "out.safetensors")
    assert_is_average(result, [load(path) for path in run])
    assert torch.equal(result["a"], result["b"])


@pytest.mark.parametrize("tied_last", [True, False])
def test_names_that_any_input_keeps_apart_are_averaged_apart(save_run, tied_last):
    w = t(1)
    states = [{"a": t(3), "b": t(5)}, {"a": w, "b": w}]
    result = averaged(save_run(states if tied_last else states[::-1]))
    assert (result["a"].item(), result["b"].item()) == (2, 3)


def test_one_dict_as_two_sections_is_split_when_another_input_splits_it(save_run):
    shared = {"w": t(1)}
    run = save_run([{"model": {"w": t(3)}, "model_ema": {"w": t(5)}}, {"model": shared, "model_ema": shared}])
    assert averaged(run) == {"model": {"w": t(2)}, "model_ema": {"w": t(3)}}


def test_a_tie_that_safetensors_omits_is_found_under_its_other_name():
    w = t(3)
    run = [save({"a": t(1)}, "1.safetensors"), save({"a": w, "b": w}, "2.pt")]
    assert averaged(run) == {"a": t(2), "b": t(2)}
    assert averaged(run[::-1], order="listed") == {"a": t(2)}


def test_integers_and_masks_are_the_references(save_run):
    run = save_run(
        {"w": t(v), "n": torch.tensor(v), "position_ids": torch.arange(3000), "mask": t(1, 0).bool()}
        for v in (10, 21)
    )
    result = averaged(run, dtype="float16")
    assert (result["n"].item(), result["n"].dtype) == (21, torch.int64)
    assert torch.equal(result["position_ids"], torch.arange(3000))
    assert result["mask"].tolist() == [True, False]
    assert (result["w"].item(), result["w"].dtype) == (15.5, torch.float16)


def test_an_integer_tensor_that_differs_gets_a_notice(save_run):
    run = save_run(
        {"w": t(v), "ids": torch.tensor([v]), "same": torch.arange(2), "n": torch.tensor(v)} for v in (1, 2)
    )
    report = distavg.average(run, "out.pt")
    assert [notice.split(": ")[-1] for notice in report.notices] == ["'ids'."]
    assert load("out.pt")["ids"].tolist() == [2]


def test_float_position_ids_stay_whole(save_run):
    run = save_run({"position_ids": torch.arange(77.0), "w": t(v)} for v in (1, 2))
    assert torch.equal(averaged(run, weights=[0.05, 0.95])["position_ids"], torch.arange(77.0))


def test_large_halves_do_not_overflow(save_run):
    assert averaged(save_run({"w": t(60000, v).half()} for v in (1, 3)))["w"].tolist() == [60000, 2]


def test_a_sum_beyond_float32_is_still_right(save_run):
    assert averaged(save_run({"w": t(v * 2.0**126)} for v in (2, 3, 3, 2)))["w"].item() == 2.5 * 2.0**126


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("float8_e4m3fn", 500), ("bfloat16", 3.4e38)])
@pytest.mark.parametrize("other", [1, 1.0001])
def test_a_cast_that_overflows_is_an_error(save_run, tmp_path, dtype, value, other):
    run = save_run({"w": t(value * v)} for v in (1, other))
    with pytest.raises(InputError, match=f"'w' comes to .* overflows {dtype}"):
        distavg.average(run, "out.pt", dtype=dtype)
    assert not (tmp_path / "out.pt").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("others", [(1, 1, 1), (1, 2, 3)])
def test_shared_masks_are_unchanged(save_run, dtype, others):
    least = torch.finfo(dtype).min
    result = averaged(save_run({"mask": t(-INF, least, v, NAN, dtype=dtype)} for v in others))["mask"]
    assert result[:3].tolist() == [-INF, least, others[1]]
    assert result[3].isnan()


@pytest.mark.parametrize(("bad", "word"), [(NAN, "a NaN"), (INF, "an infinity")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_value_that_is_not_finite_is_traced(save_run, small_pieces, tmp_path, bad, word, dtype):
    states = [{"model": {"a": torch.randn(9).to(dtype), "b": torch.randn(9000).to(dtype)}} for _ in range(3)]
    states[1]["model"]["b"][7777] = bad
    with pytest.raises(InputError, match=f"step_2.pt: 'model.b' holds {word}"):
        distavg.average(save_run(states), "out.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_long_ema_in_bfloat16_is_rounded_once(save_run):
    run = save_run({"w": t(v, dtype=torch.bfloat16)} for v in [1] + [2] * 1000)
    assert averaged(run, method="ema", decay=0.999, dtype="float32")["w"].item() == pytest.approx(
        1.632305, abs=2e-5
    )
    assert averaged(run, method="ema", decay=0.999)["w"] == t(1.632305).bfloat16()


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module.", "module._orig_mod."])
def test_keys_match_across_wrappers(save_run, wrapper):
    assert averaged(save_run([{"w": t(1)}, {wrapper + "w": t(3)}])) == {wrapper + "w": t(2)}


def test_a_real_submodule_named_module_is_no_wrapper(save_run):
    run = save_run([{"module.w": t(1), "module.module.w": t(10)}, {"w": t(3), "module.w": t(30)}])
    assert averaged(run) == {"w": t(2), "module.w": t(20)}


@pytest.mark.parametrize(("one", "other"), [((4,), (1,)), ((32000, 8), (32002, 8))])
def test_shapes_never_broadcast(save_run, one, other):
    run = save_run({"w": torch.ones(shape), "b": t(v)} for shape, v in ((one, 1), (other, 3)))
    with pytest.raises(MismatchError) as error:
        distavg.average(run, "out.pt")
    assert all(text in str(error.value) for text in (*run, str(list(one)), str(list(other)), "--exclude w"))
    result = averaged(run, exclude="w")
    assert (result["w"].shape, result["b"].item()) == (other, 2)


def test_a_missing_key_is_refused_or_averaged_over_those_that_have_it(save_run):
    run = save_run([{"a": t(1), "b": t(2)}, {"a": t(2)}, {"a": t(3), "b": t(4)}])
    with pytest.raises(MismatchError, match=r"step_2.pt lacks 'b', which .*step_3.pt has"):
        distavg.average(run, "out.pt")
    assert averaged(run, missing="average") == {"a": t(2), "b": t(3)}
    assert averaged(run, missing="average", weights=[1, 4, 3])["b"].item() == 3.5
    with pytest.raises(MismatchError, match=r"step_2.pt lacks 'b'"):
        distavg.average(run[:2], "other.pt")


def test_a_missing_section_likewise(save_run):
    run = save_run(
        [{"model": {"w": t(1)}, "model_ema": None}, {"model": {"w": t(3)}, "model_ema": {"w": t(7)}}]
    )
    with pytest.raises(MismatchError, match="lacks the section 'model_ema'"):
        distavg.average(run, "out.pt")
    assert averaged(run, missing="average") == {"model": {"w": t(2)}, "model_ema": {"w": t(7)}}
    assert averaged(run, only="model") == {"w": t(2)}


def test_a_bare_state_dict_matches_the_main_section():
    run = [save({"w": t(1)}, "a.pt"), save({"model": {"w": t(3)}, "epoch": 2}, "b.pt")]
    assert averaged(run) == {"model": {"w": t(2)}, "epoch": 2}
    assert averaged(run[::-1]) == averaged(run[::-1], only="model") == {"w": t(2)}


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_unit_vectors_are_the_references(save_run, wrap):
    states = [wrap(nn.Linear(4, 4)).state_dict() for _ in range(2)]
    report = distavg.average(save_run(states), "out.pt")
    vectors = [name for name in states[0] if name.endswith(("_u", "_v"))]
    assert len(vectors) == 2
    assert all(
        torch.equal(load("out.pt")[name], states[1][name]) and name in notices(report) for name in vectors
    )
    assert not torch.equal(load("out.pt")["bias"], states[1]["bias"])


def test_pruning_masks_are_the_references(save_run):
    run = save_run(
        [{"weight_orig": t(1, 1), "weight_mask": t(1, 0)}, {"weight_orig": t(3, 3), "weight_mask": t(0, 1)}]
    )
    assert {name: v.tolist() for name, v in averaged(run).items()} == {
        "weight_orig": [2, 2],
        "weight_mask": [0, 1],
    }


def test_only_unwraps_an_averaged_model(save_run):
    emas = [torch.optim.swa_utils.AveragedModel(Net()) for _ in range(2)]
    run = save_run({"model": Net().state_dict(), "model_ema": ema.state_dict()} for ema in emas)
    result = averaged(run, only="model_ema")
    Net().load_state_dict(result, strict=True)
    assert_is_average(result, [ema.module.state_dict() for ema in emas])
    assert result._metadata["norm"] == {"version": 2}


def test_an_ema_wrappers_step_is_no_weight(save_run):
    run = save_run(
        {"ema": {"initted": t(1), "step": t(v * 1e5), "ema_model.w": t(v), "online_model.w": t(0)}}
        for v in (1, 3)
    )
    assert averaged(run, dtype="float16")["ema"]["step"].item() == 3e5
    assert averaged(run, only="ema") == {"w": t(2)}


@pytest.mark.parametrize("location", ["cuda:0", "mps"])
def test_storages_from_other_devices_come_out_on_the_cpu(save_run, monkeypatch, location):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: location)
        run = save_run({"w": t(v)} for v in (1, 3))
    assert location.encode() in zipfile.ZipFile(run[0]).read("step_1/data.pkl")
    result = averaged(run)["w"]
    assert (result.item(), result.device.type) == (2, "cpu")


def test_mixed_formats_and_dtypes():
    frozen = t(0.1, 0.7).bfloat16()
    run = [
        save({"w": t(1).bfloat16(), "f": frozen}, "1.safetensors"),
        save({"w": t(2).double(), "f": frozen.double()}, "2.pt", _use_new_zipfile_serialization=False),
        save({"f": frozen.float(), "w": t(6)}, "3.pt"),
    ]
    report = distavg.average(run, "out.pt")
    assert "bfloat16, float32, float64" in notices(report)
    assert load("out.pt")["w"].dtype == torch.float32
    assert load("out.pt")["w"].item() == 3
    assert torch.equal(load("out.pt")["f"], frozen.float())


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_strides_that_differ(save_run, small_pieces, output):
    def state(number):
        conv, matrix = torch.randn(40, 30, 3, 3), torch.randn(130, 170)
        return {
            "conv": conv.to(memory_format=torch.channels_last) if number % 2 else conv,
            "matrix": matrix.T.contiguous().T if number % 2 else matrix,
            "expanded": torch.randn(1, 50).expand(90, 50) if number else torch.randn(90, 50),
            "sliced": torch.randn(9000)[::3] if number else torch.randn(3000),
        }

    states = [state(number) for number in range(4)]
    result = averaged(save_run(states), output)
    assert_is_average(result, states)
    assert result["matrix"].is_contiguous() == (output == "out.safetensors")


def test_permuted_records_are_verified_too(save_run, small_pieces):
    conv, matrix = torch.randn(40, 30, 3, 3), torch.randn(130, 170)
    permuted = {"conv": conv.to(memory_format=torch.channels_last), "matrix": matrix.T.contiguous().T}
    (rank,) = distavg.average(save_run([permuted, {"conv": conv, "matrix": matrix}]), "out.pt").ranks
    assert rank.bytes_verified == rank.bytes_read == 2 * (conv.nbytes + matrix.nbytes)


def test_views_of_one_flat_storage(save_run, small_pieces):
    states = [
        {"b": flat[3000:].view(20, 100), "a": flat[:3000]} for flat in (torch.randn(5000), torch.randn(5000))
    ]
    run = save_run(states)
    assert distavg.average(run, "out.pt").ranks[0].bytes_verified == 40_000
    assert_is_average(load("out.pt"), states)


def test_a_record_that_is_read_in_part_is_not_called_verified(save_run):
    run = save_run({"a": torch.randn(5000)[:3000]} for _ in range(2))
    (rank,) = distavg.average(run, "out.pt").ranks
    assert (rank.bytes_read, rank.bytes_verified) == (24_000, 0)


def test_float64_complex_scalars_and_empty_tensors(save_run):
    def state(number):
        z = torch.randn(5, dtype=torch.complex64)
        return {
            "double": 1 + 1e-12 * torch.randn(5, dtype=torch.float64),
            "complex": z.conj() if number else z,
            "negated": torch._neg_view(torch.randn(4)),
            "scalar": torch.randn(()),
            "empty": torch.empty(0, 3),
            "unsigned": torch.tensor([number]).to(torch.uint16),
        }

    states = [state(number) for number in range(3)]
    assert_is_average(averaged(save_run(states)), states)


def test_base_completes_trainable_only_checkpoints(save_run):
    base = Net().state_dict()
    run = save_run({"model": {"embed.weight": torch.full((50, 24), v)}, "epoch": 1} for v in (1.0, 3.0))
    result = averaged(run, base=save(base, "base.pt"))["model"]
    Net().load_state_dict(result, strict=True)
    assert list(result) == list(base)
    assert (result["embed.weight"] == 2).all()
    assert (result["head.weight"] == 2).all()  # Tied in the base, so it follows.
    assert torch.equal(result["head.bias"], base["head.bias"])


def test_keep_optimizer_copies_the_references(save_run):
    run = save_run(train(3))
    torch.testing.assert_close(
        averaged(run, keep_optimizer=True, dtype="bfloat16")["optimizer"], load(run[-1])["optimizer"]
    )


def test_unknown_entries(save_run):
    run = save_run(
        {
            "nets": {"G_ema": {"fc.weight": t(v)}},
            "fixed_z": t(v),
            "centers": {"c": t(v)},
            "ema": {"shadow_params": [t(v)]},
        }
        for v in (1, 3)
    )
    report = distavg.average(run, "out.pt")
    assert load("out.pt") == {
        "nets": {"G_ema": {"fc.weight": t(2)}},
        "fixed_z": t(3),
        "centers": {"c": t(3)},
        "ema": {"shadow_params": [t(2)]},
    }
    assert "'fixed_z', 'centers.c'" in notices(report)
    result = averaged(run, section=["centers", "fixed_z"])
    assert (result["centers"]["c"].item(), result["fixed_z"].item()) == (2, 2)
    assert averaged(run, only="nets.G_ema") == {"fc.weight": t(2)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "ema"}, "It has model, model_ema"),
        ({"section": "x"}, "no tensors under 'x'"),
        ({"exclude": "haed*"}, "matches no tensor"),
    ],
)
def test_a_name_that_names_nothing_is_an_error(save_run, options, message):
    with pytest.raises(InputError, match=message):
        distavg.plan(save_run(train(2)), **options)


def test_extra_state_is_the_references_whatever_its_length(save_run):
    run = save_run(
        OrderedDict(
            {
                "w": t(v),
                "a._extra_state": torch.ones(v, dtype=torch.uint8),
                "b._extra_state": io.BytesIO(b"x" * v),
                "c._extra_state": None,
            }
        )
        for v in (1, 3)
    )
    distavg.average(run, "out.pt")
    result = load("out.pt", weights_only=False)
    assert (result["w"].item(), len(result["a._extra_state"]), result["b._extra_state"].getvalue()) == (
        2,
        3,
        b"xxx",
    )


def test_safetensors_takes_one_section_and_keeps_metadata(save_run):
    with pytest.raises(distavg.OutputError, match="--only model"):
        distavg.average(save_run(train(2)), "out.safetensors")
    metadata = {"author": "someone", "sshs_model_hash": "stale", "modelspec.hash_sha256": "stale"}
    distavg.average([save({"w": t(1)}, "a.safetensors", metadata=metadata)], "out.safetensors")
    import safetensors

    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata().keys() == {"format", "author", "distavg"}


def quantized(value):
    return torch.quantize_per_tensor(t(value), 0.5, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda v: {"q": quantized(v)},
        lambda v: {"q": torch.quantize_per_tensor(t(v), v, 0, torch.qint8)},  # Only the scale differs.
        lambda v: {"fc._packed_params._packed_params": (quantized(v), t(0))},
        lambda v: {"fc.qweight": t(v, dtype=torch.int32)},
        lambda v: {"fc.weight": t(v).to(torch.float8_e4m3fn), "fc.weight_scale": t(1)},
        lambda v: {"sparse": t(v, 0).to_sparse()},
    ],
)
def test_quantized_weights_pass_only_if_they_are_the_same(save_run, make):
    with pytest.raises(InputError, match="quantized"):
        distavg.average(save_run({"w": t(1)} | make(v) for v in (1, 2)), "out.pt")
    result = averaged(save_run({"w": t(v)} | make(2) for v in (1, 3)))
    assert result.pop("w").item() == 2
    assert repr(result) == repr(make(2))


def test_a_variance_may_not_come_out_negative(save_run):
    run = save_run({"bn.running_var": t(v), "w": t(-v)} for v in (5, 1))
    with pytest.raises(InputError, match=r"'bn\.running_var' comes to -3"):
        distavg.average(run, "out.pt", weights=[-1, 2])
    assert averaged(run, weights=[-1, 2], exclude="*running_var") == {"bn.running_var": t(1), "w": t(3)}


@pytest.mark.parametrize(
    ("checkpoint", "name", "message"),
    [
        (
            {"module": {"a.weight": torch.empty(0), "b.weight": torch.empty(0)}},
            "a.pt",
            "_optim_states.pt",
        ),
        ({"module": {"a.weight": t(1)}}, "mp_rank_01_model_states.pt", "one rank's shard"),
        (
            {"module": {"a.weight": t(1)}, "mp_world_size": 2},
            "mp_rank_00_model_states.pt",
            "one rank's shard",
        ),
        ({"_flat_param": t(1)}, "a.pt", "one rank's shard"),
        ({"model": {"w": torch.empty(3, device="meta"), "b": t(1)}}, "a.pt", "meta tensor"),
        ({"epoch": 3}, "a.pt", "no model tensors"),
        ({}, "a.pt", "no model tensors"),
    ],
)
def test_what_is_no_whole_model_is_refused(checkpoint, name, message):
    with pytest.raises(InputError, match=message):
        distavg.average([save(checkpoint, name)], "out.pt")


def test_tensors_beside_sections_stay_envelope_and_an_upscaler_is_no_scaler(save_run):
    run = save_run(
        {
            "model": {"w": t(v)},
            "upscaler": {"fc.weight": t(v)},
            "weight": t(v),
            "loss": torch.tensor(float(v)),
        }
        for v in (1, 3)
    )
    expected = {"model": {"w": t(2)}, "upscaler": {"fc.weight": t(2)}, "weight": t(3), "loss": 3}
    assert averaged(run) == averaged(run, section=["model", "upscaler"]) == expected


def test_only_drops_a_hand_written_ema_wrapper(save_run):
    assert averaged(save_run({"ema": {"module": {"w": t(v)}, "updates": v}} for v in (1, 3)), only="ema") == {
        "w": t(2)
    }


def test_base_leaves_another_model_alone(save_run):
    run = save_run({"model": {"a.weight": t(v)}, "disc": {"d.weight": t(v)}} for v in (1, 3))
    result = averaged(run, base=save({"a.weight": t(0), "b.weight": t(7)}, "base.pt"))
    assert result == {"model": {"a.weight": t(2), "b.weight": t(7)}, "disc": {"d.weight": t(2)}}


def test_of_several_sections_each_matches_its_nested_self_and_nothing_else(save_run):
    def two(first, second, value):
        return {first: {"a.w": t(value)}, second: {"a.w": t(10 * value)}}

    run = save_run([{"app": two("model", "ema", 1)}, two("model", "ema", 3), two("model_ema", "net", 5)])
    assert averaged(run[:2]) == two("model", "ema", 2)
    with pytest.raises(MismatchError, match="none of the sections"):
        distavg.plan(run, missing="average")
