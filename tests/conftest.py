import os
import runpy
import signal
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from helpers import save
from servers import serving

# All traffic stays on loopback, and no cloud client goes looking for credentials.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _gpus_for_gpu_tests_only(request, monkeypatch):
    """The ranks that other tests start use gloo on any machine. This process has seen its GPUs by then."""
    if torch.cuda.is_available() and not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def save_run():
    """Save checkpoints as run/step_1.pt, run/step_2.pt and so on, and return their paths."""

    def save_all(checkpoints, name="run/step_{}.pt"):
        return [save(each, name.format(number)) for number, each in enumerate(checkpoints, 1)]

    return save_all


@pytest.fixture
def small_pieces(monkeypatch):
    """Tiny tensors then span pieces and buckets, as real ones do."""
    from distavg.engine import buckets, stream, transposed, tuning

    monkeypatch.setattr(transposed, "_POOL_BYTES", 40_000)  # Some blocks fit, and others go to a file.
    monkeypatch.setattr(buckets, "RANGE_BYTES", 4096)
    monkeypatch.setattr(stream, "tuning_for", lambda **_: tuning.Tuning(8192, 1 << 20, 3, 2))


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_runs(repository, tmp_path_factory):
    """Tiny runs that the real libraries wrote: `run/`, the weights by their own loaders, and truth.json."""
    folder = tmp_path_factory.mktemp("real")
    with tarfile.open(repository / "tests" / "frameworks" / "real-runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "real-runs"


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from rank_pool import started

    with started(8, tmp_path_factory.mktemp("ranks")) as running:
        yield running


@pytest.fixture(scope="session")
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(moto, monkeypatch):
    """`direct` is the test's own way in. The product goes through `server`."""
    bucket = uuid.uuid4().hex
    direct = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{moto}", use_listings_cache=False)
    direct.mkdir(bucket)
    with serving(upstream=moto) as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})

        def put(path):
            direct.pipe_file(f"{bucket}/{path}", Path(path).read_bytes())

        yield SimpleNamespace(server=server, url=f"s3://{bucket}", put=put, direct=direct, bucket=bucket)


@pytest.fixture
def digits(repository):
    return runpy.run_path(str(repository / "examples" / "digits.py"))


@pytest.fixture
def slowly(repository):
    def start(*arguments, rate=100, **kwargs):
        launch = [sys.executable, repository / "benchmarks" / "capped.py", str(rate), *arguments]
        return subprocess.Popen(launch, **{"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL} | kwargs)

    return start


@pytest.fixture(scope="session")
def over_link(repository, tmp_path_factory):
    """The program that shows a folder to a command as a network filesystem, with a cache of its own."""
    program = repository / "benchmarks" / "over-link"
    tried = subprocess.run([program, tmp_path_factory.mktemp("link"), "0", "0", "true"], capture_output=True)
    if tried.returncode:
        pytest.skip("needs root, FUSE, libfuse3-dev and pkg-config")
    return str(program)


@pytest.fixture
def big_run(save_run):
    return save_run({"w": torch.full((4_000_000,), v)} for v in (1.0, 3.0))
