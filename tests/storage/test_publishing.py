"""Whatever ends a commit, and whenever: nothing is lost, and nothing partial loads."""

import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import backends
import pytest
from helpers import command, files_under, leftovers, load, save, save_folders, t, values_in
from servers import serving

import distavg
from distavg import OutputError

OLD, NEW = {8}, {2}
# What is asked for, and the outputs that it makes.
JOBS = {
    "file": (["-o", "out.pt"], ["out.pt"]),
    "folder": (["-o", "out"], ["out"]),
    "sweep": (["-o", "out-{last}", "--last", "2,3"], ["out-2", "out-3"]),
}


@pytest.fixture(autouse=True)
def _runs(_own_folder):
    save_folders([2, 1, 3])
    save_folders([8], "old")


def interrupt_at_each_step(how, job, force, environment=None):
    """Returns how many signals were sent."""
    arguments, outputs = JOBS[job]
    for number in itertools.count():
        for output in outputs:
            shutil.rmtree(output) if os.path.isdir(output) else Path(output).unlink(missing_ok=True)
            if force:
                distavg.average("old", output)
        launch = [
            sys.executable,
            Path(__file__).parent.parent / "support" / "interrupted.py",
            how.name,
            str(number),
        ]
        done = subprocess.run(
            [*launch, "run", *arguments, *["--force"] * force],
            capture_output=True,
            text=True,
            env=os.environ | (environment or {}),
        )
        assert "Traceback" not in done.stderr
        if "interrupted" not in done.stdout:
            break
        for output in outputs:
            if (
                how == signal.SIGKILL and environment
            ):  # The next run puts an old folder back, even if it fails.
                with pytest.raises(distavg.InputError, match="NaN"):
                    distavg.average(save_folders([1, float("nan")], "bad"), output, force=True)
            assert values_in(files_under(output)) in (NEW, OLD if force else None), (number, done.stderr)
            assert os.path.exists(output) == bool(values_in(files_under(output)))
        assert how == signal.SIGKILL or not leftovers()
        for output in outputs:
            distavg.average("run", output, force=True)
        assert not leftovers()
    return number


@pytest.mark.faults
@pytest.mark.parametrize(
    ("how", "environment"),
    [(signal.SIGTERM, {}), (signal.SIGKILL, {}), (signal.SIGKILL, {"NO_EXCHANGE": "1"})],
)
def test_a_signal_at_each_step_of_replacing_a_folder(how, environment):
    assert interrupt_at_each_step(how, "folder", True, environment) > 10


def s3_files(s3, name):
    top = f"{s3.bucket}/{name}"
    return {path.removeprefix(top).lstrip("/"): s3.direct.cat_file(path) for path in s3.direct.find(top)}


def is_commit(request):
    return request.command == "DELETE" or "uploadId" in request.path or request.path.endswith("distavg.json")


def reset_on_s3(s3, outputs, force):
    s3.server.fault = lambda _: None
    for path in s3.direct.find(s3.bucket):
        s3.direct.rm_file(path)
    for output in outputs * force:
        distavg.average("old", f"{s3.url}/{output}")


def check_on_s3(s3, outputs, force):
    """What loads is whole, and once the old output is gone the job can be finished without --force."""
    s3.server.fault = lambda _: None
    for output in outputs:
        found = values_in(files := s3_files(s3, output))
        assert found in (NEW, OLD if force else None, None)
        assert found or "" not in files
        assert found or "." not in output or not force
        last = output.partition("-")[2] or None
        distavg.average("run", f"{s3.url}/{output}", last=last, force=found == OLD)
        assert values_in(s3_files(s3, output)) == NEW


@pytest.mark.faults
@pytest.mark.parametrize("lasting", [False, True])
def test_requests_that_fail_from_each_step_of_a_commit_to_s3(s3, monkeypatch, lasting):
    """Failures that last leave what a kill would. One that passes is tried again."""
    monkeypatch.setattr("distavg.storage.retries.ATTEMPTS", 1 if lasting else 2)
    for number in itertools.count():
        reset_on_s3(s3, ["out"], True)
        count = itertools.count()

        def fault(request, count=count, number=number):
            if request.command in ("GET", "HEAD") or not is_commit(request) or "partNumber" in request.path:
                return None
            at = next(count)
            return 403 if at == number or (lasting and at > number) else None

        s3.server.fault = fault
        try:
            distavg.average("run", f"{s3.url}/out", force=True)
        except OutputError:
            assert lasting
        else:
            assert values_in(s3_files(s3, "out")) == NEW
        if next(count) <= number:
            break
        check_on_s3(s3, ["out"], True)
    assert number > 10


def test_a_folder_that_was_not_finished_is_no_input(s3, monkeypatch):
    monkeypatch.setattr("distavg.storage.retries.ATTEMPTS", 1)
    distavg.average("old", f"{s3.url}/out")
    before = s3_files(s3, "out")
    s3.server.fault = lambda request: 403 if request.command == "DELETE" else None
    with pytest.raises(OutputError):
        distavg.average("run", f"{s3.url}/out", force=True)
    assert s3_files(s3, "out") == before
    s3.server.fault = lambda request: 403 if request.command == "DELETE" and "-of-" in request.path else None
    with pytest.raises(OutputError):
        distavg.average("run", f"{s3.url}/out", force=True)
    with pytest.raises(distavg.InputError, match="not finished"):
        distavg.plan(f"{s3.url}/out")


def interrupt_at_each_request(s3, how, job, force):
    (option, output, *rest), outputs = JOBS[job]
    launch = [
        sys.executable,
        "-m",
        "distavg",
        "run",
        option,
        f"{s3.url}/{output}",
        *rest,
        *["--force"] * force,
    ]
    for number in itertools.count():
        reset_on_s3(s3, outputs, force)
        count, sent = itertools.count(), threading.Event()
        environment = os.environ | {"FSSPEC_S3_ENDPOINT_URL": s3.server.url}
        process = subprocess.Popen(launch, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

        def fault(request, count=count, number=number, process=process, sent=sent):
            if request.command not in ("GET", "HEAD") and is_commit(request) and next(count) == number:
                sent.set()
                process.send_signal(how)
                time.sleep(0.05)

        s3.server.fault = fault
        assert b"Traceback" not in process.communicate()[1]
        if not sent.is_set():
            break
        time.sleep(0.1)  # The request that was held up arrives.
        if how != signal.SIGKILL:  # Then a commit that has begun is completed.
            assert all(values_in(s3_files(s3, each)) in (NEW, OLD if force else None) for each in outputs)
            assert force or all(values_in(files) or not files for files in (s3_files(s3, o) for o in outputs))
        check_on_s3(s3, outputs, force)
    return number


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_every_signal_at_each_step_of_every_commit(request, record_property, where, how, job, force):
    if where == "disk":
        count = interrupt_at_each_step(how, job, force)
    else:
        count = interrupt_at_each_request(request.getfixturevalue("s3"), how, job, force)
    record_property("signals", count)
    assert count > 1


def test_outputs_whose_names_start_alike_keep_their_drafts(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As if no draft had taken its lock yet.
    decays = [f"0.{k:02}" for k in range(1, 33)]
    distavg.average("run", "x" * 60 + "-{decay}.pt", method="ema", decay=decays, last=2)
    for decay in decays:
        assert load("x" * 60 + f"-{decay}.pt")["a"].item() == pytest.approx(3 - 2 * float(decay))


def test_a_draft_that_is_swept_away_before_it_has_its_lock_starts_again(monkeypatch):
    make, swept = os.open, []

    def open_after_another_run(path, *rest, **named):
        if str(path).endswith("/lock") and not swept:
            swept.append(command("old", "-o", "out.pt", check=True))
        return make(path, *rest, **named)

    monkeypatch.setattr(os, "open", open_after_another_run)
    distavg.average("run", "out.pt", force=True)
    assert swept
    assert values_in(files_under("out.pt")) == NEW


@pytest.mark.parametrize("earlier", [True, False])
def test_files_that_appear_in_the_output_during_the_run_are_kept(earlier):
    if earlier:
        distavg.average("old", "out")
    with pytest.raises(OutputError, match="did not write"):
        distavg.average("run", "out", force=True, progress=lambda *_: save({"w": t(1)}, "out/mine.pt"))
    assert load("out/mine.pt") == {"w": t(1)}
    assert values_in(files_under("out")) == (OLD if earlier else None)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_what_is_replaced_keeps_its_permissions():
    for output in ("out.pt", "out"):
        distavg.average("old", output)
    for path, bits in (("out.pt", 0o600), ("out", 0o750), ("out/tokenizer.json", 0o640)):
        os.chmod(path, bits)
    Path("run/checkpoint-3/vocabulary.txt").write_text("new")
    for output in ("out.pt", "out"):
        distavg.average("run", output, force=True)
    found = [mode(path) for path in ("out.pt", "out", "out/tokenizer.json", "out/vocabulary.txt")]
    assert found == [0o600, 0o750, 0o640, 0o640]


@pytest.mark.parametrize("name", ["out.pt", "out"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_written(name, exists):
    os.mkdir("disk")
    if exists:
        distavg.average("old", f"disk/{name}")
    os.symlink(f"disk/{name}", name)
    distavg.average("run", name, force=exists)
    assert os.readlink(name) == f"disk/{name}"
    assert values_in(files_under(f"disk/{name}")) == NEW


@pytest.mark.parametrize("step", [1, 3], ids=["passed over", "chosen"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("output", ["blob.safetensors", "out"])
def test_a_member_that_is_a_link_to_the_output_is_not_overwritten(link, step, output):
    member = Path(f"run/checkpoint-{step}/model-00001-of-00002.safetensors")
    distavg.average("old", "out")
    target = Path("out", member.name) if output == "out" else Path(output)
    member.replace(target)
    link(target.absolute(), member)
    before = target.read_bytes()
    with pytest.raises(OutputError, match="would destroy the input"):
        distavg.average("run", output, last=2, force=True)
    assert target.read_bytes() == before


def test_an_input_behind_a_bind_mount_is_not_overwritten():
    save({"w": t(1)}, "files/a.pt")
    os.mkdir("mount")
    script = 'mount --bind files mount && exec "$0" -m distavg files/a.pt -o mount/a.pt --force'
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces (root)")
    before = files_under("files")
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script, sys.executable], capture_output=True)
    assert b"never replaced" in done.stderr
    assert files_under("files") == before


@pytest.mark.parametrize(
    ("given", "output"),
    [
        ("s3a://{}/a.pt", "s3://{}/a.pt"),
        ("simplecache::s3://{}/a.pt", "s3://{}/a.pt"),
        ("s3://{}/a.pt", "filecache::s3a://{}/a.pt"),
        ("dir://a.pt::s3://{}", "s3://{}/a.pt"),
        ("{web}/{}/a.pt", "s3://{}/a.pt"),
        ("simplecache::file://{here}/a.pt", "a.pt"),
    ],
)
def test_an_input_at_another_url_is_not_overwritten(s3, given, output):
    s3.put(save({"w": t(1)}, "a.pt"))
    s3.direct.chmod(f"{s3.bucket}/a.pt", "public-read")
    given, output = (each.format(s3.bucket, web=s3.server.url, here=os.getcwd()) for each in (given, output))
    before = Path("a.pt").read_bytes()
    with pytest.raises(OutputError, match="input"):
        distavg.average([given], output, force=True)
    assert s3.direct.cat_file(f"{s3.bucket}/a.pt") == Path("a.pt").read_bytes() == before


def test_a_link_that_is_named_as_an_average_does_not_expose_a_checkpoint():
    os.symlink(save({"w": t(1)}, "run/keep/best.pt"), "averaged.pt")
    with pytest.raises(OutputError, match="never replaced"):
        distavg.average("run", "averaged.pt", force=True)
    os.symlink("run/keep/best.pt", "plot.png")
    command("inspect", "run", "--plot", "plot.png", check=True)
    assert load("run/keep/best.pt") == {"w": t(1)}


def test_links_that_lead_two_outputs_to_one_file_or_lead_nowhere():
    for name, target in (("2.pt", "one.pt"), ("3.pt", "one.pt"), ("loop.pt", "loop.pt")):
        os.symlink(target, name)
    with pytest.raises(distavg.UsageError, match="need 2 names"):
        distavg.average("run", "{last}.pt", last=[2, 3], force=True)
    with pytest.raises(OutputError, match="levels of symbolic links"):
        distavg.average("run", "loop.pt", force=True)


def test_an_input_that_a_server_shows_under_another_name_is_not_overwritten(tmp_path):
    member = save({"w": t(1)}, "model/model.safetensors")
    os.symlink(member, "best.safetensors")
    with serving(tmp_path) as web, backends.ftp_server(tmp_path) as ftp:
        for given, output in ((f"{web.url}/model/", member), (f"{ftp}/best.safetensors", f"{ftp}/{member}")):
            with pytest.raises(OutputError, match="would destroy the input"):
                distavg.average([given], output, force=True, dtype="float16")
    assert load(member)["w"].dtype == t(1).dtype


def test_a_commit_to_ftp_survives_a_dropped_connection_and_clears_leftovers(tmp_path, monkeypatch):
    from pyftpdlib.handlers import FTPHandler

    rename, dropped = FTPHandler.ftp_RNTO, []

    def drop_once(handler, path):
        if path.endswith("tokenizer.json") and not dropped:
            return dropped.append(handler.close())
        return rename(handler, path)

    with backends.ftp_server(tmp_path) as ftp:
        distavg.average("old", f"{ftp}/in/out")
        Path("in/.out.distavg-0123").write_text("left by a run that was killed")
        monkeypatch.setattr(FTPHandler, "ftp_RNTO", drop_once)
        distavg.average("run", f"{ftp}/in/out", force=True)
    assert (len(dropped), os.listdir("in"), values_in(files_under("in/out"))) == (1, ["out"], NEW)
