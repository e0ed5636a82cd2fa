"""The SLURM scripts on a real cluster. Run with `make test-slurm`."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from cluster import started
from helpers import assert_is_average, averaged, example_files, examples, load, save, train

import distavg

pytestmark = pytest.mark.slurm
METHODS = {"mean": {}, "ema": {"method": "ema", "decay": 0.8}}
FOLDER = 'it\'s a "run" $(touch pwned) $$ #1'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def run(save_run):
    return save_run(train(7), FOLDER + "/step_{}.pt")


def arguments(method):
    return [
        FOLDER,
        "-o",
        f"{method} out.pt",
        *(f"--{name}={value}" for name, value in METHODS[method].items()),
    ]


def logs():
    return "".join(path.read_text() for path in sorted(Path().glob("slurm-*.out")))


def check(run, method):
    assert os.path.exists(f"{method} out.pt"), logs()
    result = load(f"{method} out.pt")
    torch.testing.assert_close(result, averaged(run, **METHODS[method]), rtol=1e-6, atol=1e-6)
    assert result["model"]["head.weight"].data_ptr() == result["model"]["embed.weight"].data_ptr()
    assert torch.equal(result["model"]["frozen"], load(run[0])["model"]["frozen"])
    assert not os.path.exists("pwned")


@pytest.mark.parametrize("method", METHODS)
def test_a_job_on_two_nodes(cluster, repository, run, method):
    cluster.run(
        "sbatch",
        "--wait",
        "--nodes=2",
        repository / "slurm" / "average.sbatch",
        *arguments(method),
        check=False,
    )
    check(run, method)
    assert logs().count("2 CPU ranks over gloo") == 1


@pytest.mark.parametrize("method", METHODS)
def test_parts(cluster, repository, run, method):
    done = cluster.run(repository / "slurm" / "submit.sh", "--time=5", "--parts", 3, *arguments(method))
    cluster.drain()
    check(run, method)
    assert f"{method} out.pt" in Path(f"slurm-{int(done.stdout)}.out").read_text()
    assert not os.path.exists(f"{method} out.pt.parts")


def test_nodes_and_an_array_that_divide_the_tensors(cluster, repository, save_run):
    save_run(train(3, width=12_000), FOLDER + "/step_{}.pt")
    given = [FOLDER, "--method=ema", "--decay=0.5,0.9", "--parallel=tensors", "-o"]
    cluster.run("sbatch", "--nodes=2", repository / "slurm" / "average.sbatch", *given, "nodes {decay}.pt")
    cluster.run(repository / "slurm" / "submit.sh", "--parts", 4, *given, "array {decay}.pt")
    cluster.drain()
    distavg.average(FOLDER, "one {decay}.pt", method="ema", decay="0.5,0.9")
    for name in ("nodes 0.5.pt", "nodes 0.9.pt", "array 0.5.pt", "array 0.9.pt"):
        assert os.path.exists(name), logs()
        assert Path(name).read_bytes() == Path("one " + name.split()[1]).read_bytes()
    assert len(list(Path().glob("slurm-*_*.out"))) == 4
    assert not list(Path().glob("*.parts"))


def test_jobs(cluster, repository, run):
    lines = [
        "\ufeff# Two averages",
        "",
        *(shlex.join(arguments(method)) + "  # It's one" for method in METHODS),
    ]
    Path("jobs.txt").write_bytes("\r\n".join(lines).encode())
    cluster.run(repository / "slurm" / "submit.sh", "--jobs", "jobs.txt")
    os.remove("jobs.txt")
    cluster.drain()
    for method in METHODS:
        check(run, method)


def test_a_failed_part_leaves_nothing_pending_and_is_the_only_one_redone(cluster, repository, run):
    path = Path(run[0])
    good, stamp = path.read_bytes(), path.stat()

    def rewrite(data):
        path.write_bytes(data)
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    frozen = load(path)["model"]["frozen"].numpy().tobytes()
    rewrite(good.replace(frozen, frozen[::-1]))
    submit = [repository / "slurm" / "submit.sh", "--parts", 3, *arguments("mean")]
    cluster.run(*submit)
    cluster.drain()
    assert "fail their CRC" in logs()
    assert not os.path.exists("mean out.pt")
    assert sorted(os.listdir("mean out.pt.parts")) == ["part-1.pt", "part-2.pt", "plan.json"]
    rewrite(good)
    cluster.run(*submit)
    cluster.drain()
    check(run, "mean")
    assert len(list(Path().glob("slurm-*_*.out"))) == 4
    assert cluster.run(*submit).stdout == ""


@pytest.mark.parametrize("flags", [["--export=DISTAVG_PYTHON"], ["--gpus-per-node=1", "--cpus-per-gpu=2"]])
def test_a_job_under_other_site_settings(cluster, repository, run, flags):
    script = repository / "slurm" / "average.sbatch"
    cluster.run("sbatch", "--wait", *flags, script, *arguments("mean"), check=False)
    check(run, "mean")


def test_more_parts_and_jobs_than_an_array_holds_under_other_site_settings(cluster, repository, run):
    submit = [repository / "slurm" / "submit.sh", "--export=NONE", "--gpus-per-node=1", "--cpus-per-gpu=2"]
    submit = ["env", "DISTAVG_PYTHON=venv-python", f"PATH={Path.cwd()}:{os.environ['PATH']}", *submit]
    Path("venv-python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    Path("venv-python").chmod(0o755)
    cluster.run(*submit, "--parts", 5, *arguments("mean"))
    lines = [shlex.join([FOLDER, "--last", str(count), "-o", f"{count}.pt"]) for count in range(1, 5)]
    Path("jobs.txt").write_text("\n".join(lines))
    assert cluster.run(*submit, "--jobs", "jobs.txt").stdout.strip().isdigit()
    cluster.drain()
    check(run, "mean")
    for count in range(1, 5):
        assert_is_average(load(f"{count}.pt")["model"], [load(path)["model"] for path in run[-count:]])


def test_a_bad_job_is_refused_at_submission(cluster, repository, run):
    Path("jobs.txt").write_text("'unclosed")
    for given, words in (
        (["--parts", 3, FOLDER, "--missing", "average"], "Parts cannot"),
        (["--jobs", "jobs.txt"], "quotation"),
    ):
        done = cluster.run(repository / "slurm" / "submit.sh", *given, check=False)
        assert done.returncode
        assert words in done.stderr
    assert "Usage:" in cluster.run(repository / "slurm" / "submit.sh", "--parts", 3, "--help").stdout
    assert cluster.run("squeue", "--noheader").stdout == ""


def test_the_examples_in_the_docs(cluster, repository):
    example_files(repository)
    for block in examples(repository / "docs" / "clusters.md", "sh"):
        if "slurm/" in block:
            cluster.run("bash", "-ec", block)
    cluster.drain()
    assert {"nodes.pt", "parts.pt", "job.pt"} <= set(os.listdir()), logs()


def test_the_docs_job_with_a_watch_beside_it(cluster, repository):
    (script,) = examples(repository / "docs" / "watch.md", "bash")
    Path("job.sh").write_text(script)
    Path("train.py").write_text("import os\nos.rename('saved', 'run')\n")
    states = [load(save(each, f"saved/step_{step}.pt"))["model"] for step, each in enumerate(train(3))]
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    cluster.run("env", path, "sbatch", "--wait", "job.sh")
    assert_is_average(load("mean.pt")["model"], states)
