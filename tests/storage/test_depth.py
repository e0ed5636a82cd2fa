"""Many requests are in flight where the storage is far, and the result is the same wherever it is."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from helpers import assert_is_average, files_under, load

import distavg
from distavg import storage
from distavg.storage import Distance, local_reads

COUNTING = """
import json, os, sys, threading, distavg
most, now = {"headers": 0, "weights": 0}, {"headers": 0, "weights": 0}
lock, read = threading.Lock(), os.preadv
def counted(descriptor, buffers, *rest):
    kind = "weights" if sum(map(len, buffers)) > 500_000 else "headers"
    with lock:
        now[kind] += 1
        most[kind] = max(most[kind], now[kind])
    try:
        return read(descriptor, buffers, *rest)
    finally:
        with lock:
            now[kind] -= 1
os.preadv = counted
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
distavg.average(*sys.argv[1:])
print(json.dumps(most))
"""


def partly_frozen(count, rows=3000):
    table = torch.randn(rows, 700)
    for step in range(count):
        yield {"w": torch.cat([table[:400], table[400:] + step]), "b": torch.randn(700)}


@pytest.mark.slurm
@pytest.mark.parametrize("count", [2, 8])
def test_one_core_fills_a_link_and_gets_the_same_bytes(over_link, save_run, count):
    save_run(partly_frozen(count, 24_000 // count), "shared/run/step_{}.pt")
    launch = [sys.executable, "-c", COUNTING, "shared/run"]
    far = json.loads(subprocess.check_output([over_link, "shared", "20", "0", *launch, "shared/far.pt"]))
    near = json.loads(subprocess.check_output([*launch, "near.pt"]))
    assert far["weights"] >= 12
    assert far["headers"] >= count // 2
    assert near["weights"] == 1
    assert files_under("shared/far.pt") == files_under("near.pt")


def test_a_file_is_far_until_it_is_cached(save_run):
    (path,) = save_run(partly_frozen(1))
    places = [(storage.stat(path), range(1 << 20, 7 << 20))] * 3
    assert storage.distance(places) is Distance.CACHE
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            os.preadv(file.fileno(), [bytearray(1)], 8_000_000, os.RWF_NOWAIT)
        except BlockingIOError:
            assert storage.distance(places) is Distance.DISK
        except OSError:
            pytest.skip("this filesystem does not say what is cached")


@pytest.mark.parametrize("distance", [Distance.DISK, Distance.NETWORK])
def test_reads_at_depth_also_where_direct_ones_are_refused(save_run, monkeypatch, distance):
    """A disk refuses the direct reads that a network filesystem takes, since they are not aligned."""
    states = list(partly_frozen(12, 900))
    run = save_run(states)
    distavg.average(run, "near.pt")
    monkeypatch.setattr(local_reads, "distance", lambda *_: distance)
    distavg.average(run, "far.pt")
    assert_is_average(load("far.pt"), states)
    assert files_under("far.pt") == files_under("near.pt")


def test_a_forked_child_reads_at_depth_too(save_run):
    save_run(partly_frozen(3, 900))
    script = """if True:
        import os, distavg
        from distavg.storage import Distance, local_reads
        local_reads.distance = lambda *_: Distance.DISK
        distavg.average("run", "parent.pt")
        if not os.fork():
            distavg.average("run", "child.pt", timeout=5)
        else:
            os.wait()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert files_under("child.pt") == files_under("parent.pt")


def test_a_filesystem_without_direct_writes(save_run, monkeypatch):
    def refusing(descriptor, command, flags, control=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    states = list(partly_frozen(2))
    run = save_run(states)
    monkeypatch.setattr(fcntl, "fcntl", refusing)
    distavg.average(run, "out.pt")
    assert_is_average(load("out.pt"), states)


def test_work_that_waits_is_spread_over_threads_and_keeps_its_order():
    def wait(number):
        time.sleep(0.01)
        return number, threading.get_ident()

    numbers, threads = zip(*storage.each(wait, range(20)), strict=True)
    assert list(numbers) == list(range(20))
    assert len(set(threads)) > 4
