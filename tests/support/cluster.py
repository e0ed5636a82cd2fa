"""A real SLURM cluster of two nodes, in network, mount and PID namespaces of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROGRAMS = ("unshare", "nsenter", "ip", "munged", "slurmctld", "slurmd", "sbatch")
START = """
set -e
ip link set lo up
ip address add 127.0.0.9/8 dev lo  # With 127.0.0.1 alone, SLURM's name look-ups find no address family.
mount --bind hosts /etc/hosts
munged --force --key-file="$PWD/key" --socket="$PWD/munge" --pid-file="$PWD/munged.pid" \\
    --log-file="$PWD/munged.log" --seed-file="$PWD/seed"
slurmctld -D &
slurmd -D -N node0 &
slurmd -D -N node1 &
echo started
wait
"""


def _configuration(state, host):
    settings = {
        "ClusterName": "distavg",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={state}/munge",
        "StateSaveLocation": state / "controller",
        "SlurmctldPidFile": state / "controller.pid",
        "SlurmdSpoolDir": state / "%n",
        "SlurmdPidFile": state / "%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "GresTypes": "gpu",
        "MaxArraySize": 3,
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    }
    nodes = [
        f"NodeName=node{k} NodeHostname={host} NodeAddr=127.0.0.1 Port={18100 + k} CPUs=8 Gres=gpu:1"
        for k in (0, 1)
    ]
    lines = [f"{key}={value}" for key, value in settings.items()]
    return "\n".join([*lines, *nodes, "PartitionName=all Nodes=ALL Default=YES", ""])


class Cluster:
    def __init__(self, pid, environment):
        self._pid, self._environment = pid, environment

    def run(self, *arguments, check=True):
        enter = ["nsenter", f"--target={self._pid}", "--net", "--mount", "--pid", f"--wd={os.getcwd()}"]
        done = subprocess.run(
            [*enter, *map(str, arguments)], env=self._environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done

    def wait_for(self, expected, *query):
        for _ in range(400):
            if self.run(*query, check=False).stdout.strip() == expected:
                return True
            time.sleep(0.25)
        return False

    def drain(self):
        assert self.wait_for("", "squeue", "--noheader"), self.run("squeue").stdout


@contextlib.contextmanager
def started(state):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    isolate = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces (root)")
    host = socket.gethostname()
    for folder in ("controller", "node0", "node1"):
        (state / folder).mkdir()
    (state / "key").touch(0o600)
    (state / "key").write_bytes(os.urandom(256))
    (state / "hosts").write_text(f"127.0.0.1 localhost {host} {host.split('.')[0]} node0 node1\n")
    (state / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # Enough for SLURM to hand one out.
    (state / "slurm.conf").write_text(_configuration(state, host.split(".")[0]))
    environment = os.environ | {"SLURM_CONF": str(state / "slurm.conf"), "DISTAVG_PYTHON": sys.executable}
    with (
        open(state / "log", "w") as log,
        subprocess.Popen(
            [*isolate, "bash", "-c", START], cwd=state, env=environment, stdout=subprocess.PIPE, stderr=log
        ) as holder,
    ):
        try:
            assert holder.stdout.readline(), (state / "log").read_text()
            cluster = Cluster(
                int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()), environment
            )
            assert cluster.wait_for("2", "sinfo", "-h", "-t", "idle", "-o", "%D"), (state / "log").read_text()
            yield cluster
        finally:
            holder.kill()
