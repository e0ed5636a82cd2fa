"""The command, sent a signal just before its N-th change to the disk, or sync of it.

interrupted.py SIGNAL N [distavg arguments]

It prints "interrupted" if it got that far. With NO_EXCHANGE set, folders cannot be swapped, as on NFS.
"""

import itertools
import os
import signal
import sys
import time

from distavg.cli import main

CHANGES = {"os.rename", "os.link", "os.remove", "os.rmdir", "os.chmod", "ctypes.dlsym"}
HOW, LAST = signal.Signals[sys.argv.pop(1)], int(sys.argv.pop(1))
steps = itertools.count()


def step():
    if next(steps) == LAST:
        print("interrupted", flush=True)
        os.kill(os.getpid(), HOW)
        time.sleep(0.05)  # The main thread gets to act while this one is at this step.


def hook(event, details):
    if event == "ctypes.dlsym" and details[1] == "renameat2" and os.environ.get("NO_EXCHANGE"):
        raise AttributeError(details[1])
    if event in CHANGES:
        step()


sync = os.fsync
os.fsync = lambda descriptor: step() or sync(descriptor)
sys.addaudithook(hook)
main()
