"""One contract for every kind of storage, and what is particular to some."""

import os
import random
import shutil
import tarfile
import threading
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import backends
import fsspec
import pytest
import torch
from helpers import assert_is_average, averaged, files_under, load, save, save_folders, t, values_in
from servers import serving

import distavg
from distavg import storage

ARCHIVES = ["tar", "tar.gz", "zip", "deflated zip"]
WRITABLE = ["local", "memory", "s3", "cached", "onclose", "copying", "ftp"]


def pack(kind, archive):
    if "zip" in kind:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED * (kind != "zip"), compresslevel=1) as target:
            for name in files_under("store"):
                target.write(f"store/{name}", name)
    else:
        with tarfile.open(archive, "w:gz" if kind == "tar.gz" else "w") as target:
            for name in files_under("store"):
                target.add(f"store/{name}", name)


@pytest.fixture
def place(request, tmp_path):
    """`upload` makes the files in store/ appear at `url`. `files` is the test's own way to look."""
    kind, root = request.param, tmp_path / "store"
    root.mkdir()
    place = SimpleNamespace(upload=lambda: None, files=lambda name: files_under(root / name))
    if kind in ARCHIVES:
        archive = f"all.{kind.split()[-1]}"
        place.url = lambda name: f"{'zip' if 'zip' in kind else 'tar'}://{name}::{archive}"
        place.upload = lambda: pack(kind, archive)
        yield place
        return
    if kind == "ftp":
        with backends.ftp_server(root) as url:
            place.url = lambda name: f"{url}/{name}"
            yield place
        return
    base = str(root) if kind == "local" else f"{kind}://{root}"
    if kind in ("memory", "s3", "cached"):
        s3 = request.getfixturevalue("s3") if kind != "memory" else None
        direct, top = (s3.direct, s3.bucket) if s3 else (fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}")
        base = {"memory": "memory:/", "s3": "s3://", "cached": "simplecache::s3://"}[kind] + top
        place.upload = lambda: [direct.pipe_file(f"{top}/{k}", v) for k, v in files_under(root).items()]
        place.files = lambda name: {
            path.removeprefix(f"{top}/{name}").lstrip("/"): direct.cat_file(path)
            for path in direct.find(f"{top}/{name}")
        }
    place.url = lambda name: f"{base}/{name}"
    yield place


@pytest.mark.parametrize("place", [*WRITABLE, *ARCHIVES], indirect=True)
class TestReading:
    def test_listings_and_globs(self, place):
        save_folders([1, 3], "store/run")
        place.upload()
        assert sorted(storage.children(place.url("run"))) == ["checkpoint-1", "checkpoint-2"]
        (found,) = storage.glob(place.url("run/*2/tok*.json"))
        assert (found.path, found.size) == (place.url("run/checkpoint-2/tokenizer.json"), 9)
        assert storage.read_text(found) == '{"of": 2}'
        assert storage.look(place.url("run/checkpoint-3")) is None
        for given in ("run", "run/check*"):
            assert averaged(place.url(given)) == {"a": t(2), "b": t(2)}

    def test_ranges_from_many_threads(self, place):
        rng = random.Random(0)
        contents = {name: rng.randbytes(300_000) for name in "ab"}
        for name, data in contents.items():
            Path("store", name).write_bytes(data)
        place.upload()
        readers = {name: storage.reader(storage.stat(place.url(name))) for name in contents}
        ranges = [(rng.choice("ab"), rng.randrange(200_000), rng.randrange(100_000)) for _ in range(60)]
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda each: readers[each[0]].read(*each[1:]), ranges))
        assert found == [contents[name][start : start + size] for name, start, size in ranges]

    def test_a_file_that_was_written_again_is_read_anew(self, place):
        for value in (1, 2):
            save({"w": t(value)}, "store/a.safetensors")
            place.upload()
            assert averaged(place.url("a.safetensors")) == {"w": t(value)}


@pytest.mark.parametrize("place", WRITABLE, indirect=True)
@pytest.mark.parametrize("name", ["out[1].pt", "new/out.safetensors", "out"])
def test_an_output_is_the_old_one_or_the_whole_new_one(place, name):
    run, url = save_folders([1, 3, 8]), place.url(name)
    assert not distavg.average(run, url).outputs[0].already_done
    assert values_in(place.files(name)) == {4}
    assert distavg.average(run, url).outputs[0].already_done
    before = place.files("")
    with pytest.raises(distavg.OutputError, match="--force"):
        distavg.average(run, url, last=2)
    with pytest.raises(distavg.InputError, match="NaN"):
        distavg.average(save_folders([1, torch.nan], "bad"), url, force=True)
    with pytest.raises(distavg.OutputError, match="never replaced"):
        distavg.average([url], url, force=True)
    assert place.files("") == before
    distavg.average(run, url, last=2, force=True)
    assert values_in(place.files(name)) == {5.5}
    assert place.files("").keys() == before.keys()


@pytest.mark.parametrize("place", WRITABLE, indirect=True)
def test_a_file_and_a_folder_replace_each_other(place):
    folders, file = save_folders([1, 3]), save({"w": t(7)}, "a.pt")
    for inputs, value in ((folders, 2), (file, 7), (folders, 2)):
        distavg.average(inputs, place.url("out"), force=True)
        assert values_in(place.files("out")) == {value}


@pytest.mark.parametrize("place", WRITABLE, indirect=True)
def test_a_folder_that_has_gained_files_is_not_replaced(place):
    distavg.average(save_folders([1, 3]), place.url("out"))
    for name in (".git/HEAD", "checkpoint-500/model.safetensors", "results.csv"):
        Path("store/out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("store/out", name).write_text("mine")
    place.upload()
    before = place.files("")
    with pytest.raises(distavg.OutputError, match=r"has gained .git, checkpoint-500, results.csv"):
        distavg.average("run", place.url("out"), last=1, force=True)
    assert place.files("") == before


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://someone/model/out.pt", "hf upload"),
        ("zip://out.pt::all.zip", "in an archive"),
        ("http://127.0.0.1:9/out.pt", "read-only"),
        ("inplace://{}/out.pt", "cannot replace a file in one step"),
    ],
)
def test_a_place_that_cannot_take_an_output_whole_is_refused_before_any_work(tmp_path, url, words):
    run, read = save_folders([1, 3]), []
    with pytest.raises(distavg.OutputError, match=words):
        distavg.average(run, url.format(tmp_path), progress=lambda done, _: read.append(done))
    assert not any(read)
    assert os.listdir() == ["run"]


@pytest.mark.parametrize("place", ["tar", "zip"], indirect=True)
def test_large_members_of_an_archive(place):
    states = [{f"w{k}": torch.randn(500_000) for k in range(8)} for _ in range(2)]
    for number, state in enumerate(states):
        save(state, f"store/{number}.safetensors")
    place.upload()
    for inputs in ([place.url("0.safetensors"), place.url("1.safetensors")], place.url("*.safetensors")):
        assert_is_average(averaged(inputs), states)


@pytest.mark.parametrize("place", ["tar"], indirect=True)
def test_an_archive_is_an_input_and_its_folder_stays_out_of_the_record(place, tmp_path):
    for value in (1, 3):
        save({"w": t(value)}, f"store/{value}.pt")
    place.upload()
    inputs = f"tar://*.pt::{tmp_path}/all.tar"
    with pytest.raises(distavg.OutputError, match="holds the input"):
        distavg.average(inputs, "all.tar", force=True)
    distavg.average(inputs, "out.pt")
    assert [each["path"] for each in distavg.inspect("out.pt").record["checkpoints"]] == ["1.pt", "3.pt"]


def test_a_back_end_with_a_read_ahead_fetches_no_more_than_is_needed(tmp_path, save_run):
    run = save_run(({"w": torch.randn(3_000_000)} for _ in range(2)), "run/{}.safetensors")
    backends.OnClose.fetched.clear()
    distavg.average([f"onclose://{tmp_path}/{path}" for path in run], "out.pt")
    assert sum(backends.OnClose.fetched) < 1.01 * 2 * 12_000_000


def test_a_cache_stands_in_for_a_server_without_ranges(tmp_path, save_run):
    run = save_run({"w": t(v)} for v in (1, 3))
    with serving(tmp_path) as server:
        server.fault = lambda _: "no ranges"
        assert averaged([f"simplecache::{server.url}/{path}" for path in run]) == {"w": t(2)}


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_request_that_stalls_is_sent_again(tmp_path, save_run, method):
    run, first, over = save_run({"w": t(v)} for v in (1, 3)), threading.Lock(), threading.Event()
    with serving(tmp_path) as server:
        server.fault = lambda request: (
            (request.command == method and first.acquire(False) and over.wait(60)) or None
        )
        distavg.average([f"{server.url}/{path}" for path in run], "out.pt", timeout=5)
        over.set()
    assert first.locked()
    assert load("out.pt") == {"w": t(2)}


def test_urls_that_differ_in_their_query_are_two_files(tmp_path, save_run):
    run = save_run({"w": t(v)} for v in (1, 3))

    def choose(request):
        request.path = "/" + run[int(request.path[-1])]

    with serving(tmp_path) as server:
        server.fault = choose
        assert averaged([f"{server.url}/a.pt?versionId={k}" for k in (0, 1)]) == {"w": t(2)}


def test_a_hard_link_is_the_same_file(save_run):
    run = save_run({"w": t(v)} for v in (1, 3))
    os.link(run[0], "step_7.pt")
    shutil.copy(run[0], "step_8.pt")
    assert len(distavg.plan([*run, "step_7.pt"]).outputs[0].checkpoints) == 2
    assert len(distavg.plan([*run, "step_8.pt"]).outputs[0].checkpoints) == 3


@pytest.mark.parametrize("fault", [503, "drop"])
def test_an_archive_on_a_server_that_fails_each_request_once(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("time.sleep", lambda _: None)
    for value in (1, 3):
        save({"w": t(value)}, f"store/{value}.safetensors")
    pack("zip", "all.zip")
    seen = set()

    def first_time(request):
        key = (request.command, request.headers.get("Range"))
        return None if key in seen or (fault == "drop" and not key[1]) else seen.add(key) or fault

    with serving(tmp_path) as server:
        server.fault = first_time
        assert averaged(f"zip://*.safetensors::{server.url}/all.zip") == {"w": t(2)}


def test_a_tar_of_the_current_folder():
    for value in (1, 3):
        save({"w": t(value)}, f"store/{value}.pt")
    with tarfile.open("all.tar", "w") as archive:
        archive.add("store", ".")
    for given in ("*.pt", "./*.pt", ""):
        assert averaged(f"tar://{given}::all.tar") == {"w": t(2)}
