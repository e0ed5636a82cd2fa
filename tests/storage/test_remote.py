"""Inputs and outputs at fsspec URLs, against servers on loopback."""

import contextlib
import itertools
import os
import random
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from helpers import assert_is_average, averaged, command, load, peak_megabytes, save, t
from servers import serving

import distavg


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield SimpleNamespace(server=server, url=server.url, put=lambda _: None)


@pytest.fixture(params=["s3", "web"])
def store(request, monkeypatch):
    monkeypatch.setattr("distavg.storage.retries.ATTEMPTS", 3)
    return request.getfixturevalue(request.param)


@pytest.fixture
def states(store, save_run):
    states = [{f"layer{k}.weight": torch.randn(200, 100) for k in range(30)} for _ in range(3)]
    optimizer = {"state": {0: {"exp_avg": torch.randn(1_500_000)}}, "param_groups": []}
    for path in save_run({"model": state, "optimizer": optimizer} for state in states):
        store.put(path)
    return states


def urls(store):
    return [f"{store.url}/run/step_{k}.pt" for k in (1, 2, 3)]


def test_only_the_weights_are_fetched_and_in_few_requests(store, states):
    assert_is_average(averaged(urls(store))["model"], states)
    assert sum(store.server.sent) < 1.02 * 3 * 2_400_000
    assert sum(size > 10_000 for size in store.server.sent) < 30  # For 90 tensors.


def test_folders_globs_and_lists(store, states):
    Path("run/paths.txt").write_text("step_1.pt\nstep_2.pt\nstep_3.pt\n")
    store.put("run/paths.txt")
    for given in ("run/", "run/step_*.pt", "run/paths.txt"):
        assert_is_average(averaged(f"{store.url}/{given}")["model"], states)
    with pytest.raises(distavg.MissingFileError, match="step_9"):
        distavg.plan(f"{store.url}/run/step_9.pt")


@pytest.mark.parametrize("fault", [503, "drop", "short"])
def test_a_passing_fault_is_retried(store, states, fault):
    seen = set()

    def first_time(request):
        key = (request.command, request.path, request.headers.get("Range"))
        is_new = key not in seen and "step_2" in request.path and (fault == 503 or key[2])
        seen.add(key)
        return fault if is_new else None

    store.server.fault = first_time
    assert_is_average(averaged(urls(store))["model"], states)


def is_large(request):
    first, _, last = request.headers.get("Range", "=0-0").partition("=")[2].partition("-")
    return int(last) - int(first) > 100_000


@pytest.mark.parametrize(
    ("fault", "message"), [(403, "could not be read"), ("short", "bytes for a range"), ("no ranges", "Range")]
)
def test_a_lasting_fault_is_a_clean_error(store, states, fault, message):
    store.server.fault = lambda request: fault if fault == "no ranges" or is_large(request) else None
    with pytest.raises(distavg.InputError, match=message):
        distavg.average(urls(store), "out.pt")
    assert os.listdir() == ["run"]


def test_a_busy_server_is_not_taken_for_a_missing_file(web, monkeypatch):
    monkeypatch.setattr("distavg.storage.retries.ATTEMPTS", 2)
    web.server.fault = lambda _: 503
    with pytest.raises(distavg.InputError, match=r"could not be read.*503"):
        distavg.plan(f"{web.url}/a.pt")


def test_an_object_that_is_replaced_in_mid_run(store, save_run):
    run = save_run(({"w": torch.full((2_000_000,), v)} for v in (1.0, 3.0)), "run/{}.safetensors")
    for path in run:
        store.put(path)
    count = itertools.count()

    def replace(request):
        if is_large(request) and next(count) == 3:
            os.replace(save({"w": torch.zeros(2_000_000)}, "new.safetensors"), run[0])
            store.put(run[0])

    store.server.fault = replace
    with pytest.raises(distavg.InputError, match=r"1.safetensors changed"):
        distavg.average([f"{store.url}/{path}" for path in run], "out.pt")
    assert os.listdir() == ["run"]


def unfinished_uploads(s3):
    return s3.direct.call_s3("list_multipart_uploads", Bucket=s3.bucket).get("Uploads", [])


def test_an_upload_is_whole_or_absent(s3, save_run):
    states = [{"w": torch.randn(12_000_000)} for _ in range(2)]
    run, output = save_run(states), f"{s3.url}/out.pt"
    distavg.average(run, output)
    assert distavg.average(run, output).outputs[0].already_done
    states[0]["w"][-1] = torch.nan
    with pytest.raises(distavg.InputError, match="NaN"):
        distavg.average([save(states[0], "bad.pt"), run[1]], output, force=True)
    s3.server.fault = lambda request: 403 if "partNumber=2" in request.path else None
    with pytest.raises(distavg.OutputError, match="could not be written"):
        distavg.average(run, f"{s3.url}/other.pt")
    assert (s3.direct.find(s3.bucket), unfinished_uploads(s3)) == ([f"{s3.bucket}/out.pt"], [])
    s3.direct.get_file(output, "back.pt")
    assert_is_average(load("back.pt"), [load(path) for path in run])


def test_a_folder_in_a_bucket_gets_its_entry_file_last(s3):
    for step in (1, 3):
        shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
        for name, shard in shards.items():
            s3.put(save({name: t(step)}, f"run/checkpoint-{step}/{shard}"))
        for name, text in (
            ("model.safetensors.index.json", f'{{"weight_map": {shards}}}'.replace("'", '"')),
            ("z.txt", "z"),
        ):
            Path(f"run/checkpoint-{step}/{name}").write_text(text)
            s3.put(f"run/checkpoint-{step}/{name}")
    completed = []

    def note(request, refuse=""):
        if request.command == "POST" and "uploadId" in request.path:
            completed.append(request.path.partition("?")[0].rpartition("/")[2])
            return 403 if completed[-1] == refuse else None
        return None

    s3.server.fault = lambda request: note(request, shards["b"])
    with pytest.raises(distavg.OutputError):
        distavg.average(f"{s3.url}/run", f"{s3.url}/out")
    assert (s3.direct.find(f"{s3.bucket}/out"), unfinished_uploads(s3)) == ([], [])
    s3.server.fault = note
    distavg.average(f"{s3.url}/run", f"{s3.url}/out", last=1)
    distavg.average(f"{s3.url}/run", f"{s3.url}/out", force=True)
    assert completed[-1] == "model.safetensors.index.json"
    assert averaged(f"{s3.url}/out") == {"a": t(2), "b": t(2)}


def test_credentials_reach_no_message_and_no_record(web, save_run):
    run = save_run({"w": t(v)} for v in (1, 3))
    secret = [f"{web.url.replace('//', '//user:hunter2@')}/{path}?token=hunter2" for path in run]
    runs = [command(*secret, *more) for more in (["--json"], ["--dry-run"])] + [command("inspect", *secret)]
    runs += [command("split", *secret, "--parts=1", "-o", "p.pt"), command(secret[0].replace("_1", "_9"))]
    web.server.fault = lambda _: 403
    runs.append(command(*secret))
    assert [each.returncode for each in runs] == [0, 0, 0, 2, 1, 1]
    assert not any("hunter2" in each.stdout + each.stderr for each in runs)
    assert b"hunter2" not in Path("averaged.pt").read_bytes()
    assert load("averaged.pt") == {"w": t(2)}


def test_memory_urls_and_brackets(save_run):
    memory, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    for path in save_run(({"w": t(v)} for v in (1, 3)), "run[1]/{}.pt"):
        memory.pipe_file(f"{root}/{path}", Path(path).read_bytes())
    memory.pipe_file(f"{root}/out1.pt", b"kept")
    for _ in range(2):
        distavg.average(f"{root}/run[1]", f"{root}/out[1].pt", force=True)
    assert averaged(f"{root}/out[1].pt") == {"w": t(2)}
    assert memory.cat_file(f"{root}/out1.pt") == b"kept"


def test_a_missing_back_end_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(distavg.InputError, match="pip install gcsfs"):
        distavg.plan("gs://bucket/run")


def test_a_url_without_a_length_is_refused_before_its_end():
    sent = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for _ in range(1000):
                    self.wfile.write(b"#" * 10**6)
                    next(sent)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(distavg.InputError, match="over the limit of 64 MiB"):
                distavg.plan(f"http://127.0.0.1:{server.server_port}/paths.txt")
        finally:
            server.shutdown()
    assert next(sent) < 200


@pytest.mark.parametrize(
    ("count", "numbers", "share"),
    [(24, 8_000_000, 0.3), pytest.param(80, 25_000_000, 0.05, marks=pytest.mark.slow)],
)
def test_requests_that_are_retried_leak_nothing(tmp_path, count, numbers, share):
    """One file under many URLs: 0.8 GB, and 8 GB."""
    save({"w": torch.full((numbers,), 3.0)}, "a.safetensors")
    rng, failed = random.Random(0), set()

    def fault(request):
        key = (request.path, request.headers.get("Range"))
        is_dropped = request.command == "GET" and key not in failed and rng.random() < share
        failed.add(key)
        return "drop" if is_dropped else None

    with serving(tmp_path) as server:
        server.fault = fault
        urls = [f"{server.url}/a.safetensors?copy={k}" for k in range(count)]
        assert peak_megabytes(*urls) < (300 if count < 80 else 450)
    assert load("averaged.safetensors")["w"].unique().tolist() == [3]


@pytest.mark.slow
def test_requests_that_are_retried_while_planning_leak_nothing(tmp_path, monkeypatch):
    """To know that it is already done, the run reads its output, here through a plain server as S3."""
    path = save({"w": torch.ones(200_000_000)}, "a.pt")
    distavg.average([path], "bucket/out.pt")
    failed = set()

    def first_time(request):
        key = request.headers.get("Range")
        return None if key is None or key in failed else failed.add(key) or "drop"

    with serving(tmp_path) as server:
        server.fault = first_time
        monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", server.url)
        assert peak_megabytes(path, "-o", "s3://bucket/out.pt") < 300
    assert len(failed) > 300
