import os
from pathlib import Path

import pytest
import torch
from helpers import save

# All traffic stays on loopback, and no cloud client goes looking for credentials.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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
    from distavg.engine import buckets, stream

    monkeypatch.setattr(stream, "tuning_for", lambda *_: buckets.Tuning(4096, 1 << 20, 3, 2))


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from ranks import started

    with started(8, tmp_path_factory.mktemp("ranks")) as running:
        yield running
