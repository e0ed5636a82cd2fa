"""The command, with this process's local reads capped as if by a storage link of its own.

capped.py MEGABYTES_A_SECOND [distavg arguments]
"""

import os
import sys
import threading
import time

from distavg.cli import main

RATE = float(sys.argv.pop(1)) * 1e6
_preadv, _lock, _free_at = os.preadv, threading.Lock(), 0.0


def preadv(*arguments: object) -> int:
    global _free_at
    count = _preadv(*arguments)
    with _lock:
        _free_at = done_at = max(_free_at, time.monotonic()) + count / RATE
    time.sleep(max(0, done_at - time.monotonic()))
    return count


os.preadv = preadv
main()
