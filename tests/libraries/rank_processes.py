"""Gloo ranks on loopback that run the functions in trainers/. They stay up, as the imports take long."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from unittest.mock import MagicMock

import torch
from helpers import free_port


def _join(rank, count, port):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(count)}
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(count)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    sys.modules["torchvision._meta_registrations"] = MagicMock()  # As in conftest.py.
    sys.modules["torchaudio._extension"] = MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")


def _call(module, function, arguments, options):
    getattr(importlib.import_module(f"trainers.{module}"), function)(*arguments, **options)


class RankProcesses:
    def __init__(self, count):
        self.count = count
        self.executors = []
        self.processes = []

    def start(self):
        context, port = multiprocessing.get_context("spawn"), free_port()
        others = set(multiprocessing.active_children())
        self.executors = [
            ProcessPoolExecutor(1, context, _join, (rank, self.count, port)) for rank in range(self.count)
        ]
        wait([executor.submit(os.getpid) for executor in self.executors])
        self.processes = set(multiprocessing.active_children()) - others

    def call(self, module, function, *arguments, **options):
        """On every rank. A failure leaves the other ranks waiting, so the next call starts new ones."""
        if not self.executors:
            self.start()
        calls = [executor.submit(_call, module, function, arguments, options) for executor in self.executors]
        try:
            for call in wait(calls, return_when=FIRST_EXCEPTION).done:
                call.result()
        except BaseException:
            for process in self.processes:
                process.kill()
            self.stop()
            raise

    def stop(self):
        for executor in self.executors:
            executor.shutdown()
        self.executors = []
