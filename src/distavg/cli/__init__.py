"""The command line: the only part of distavg that prints or exits."""

import os


def main() -> None:
    try:
        from distavg.cli.process import Process

        process = Process()
    except KeyboardInterrupt:  # Nothing has been done yet, so there is nothing to say.
        os._exit(130)
    from distavg.cli.dispatch import dispatch

    dispatch(process)
