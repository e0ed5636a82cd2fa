"""The command line: the only part of distavg that prints or exits."""

import gc
import os
import sys
from typing import NoReturn

import click

from distavg.cli import commands
from distavg.cli.process import Process
from distavg.errors import DistavgError, UsageError


def main() -> NoReturn:
    gc.disable()  # Headers are millions of objects and no garbage, and the process is short-lived.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # We use no BLAS, and its threads are slow to start.
    arguments, name, command = sys.argv[1:], "distavg", commands.average
    if arguments and arguments[0] in commands.OTHERS:
        name, command = f"distavg {arguments[0]}", commands.OTHERS[arguments.pop(0)]
    process = Process()
    try:
        command.main(arguments, name, standalone_mode=False, obj=process)
    except click.ClickException as error:
        process.fail(f"{error.format_message()} See `{name} --help`.", error.exit_code)
    except DistavgError as error:
        process.fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except (click.Abort, KeyboardInterrupt):
        process.interrupted("SIGINT")
    except process.Signalled as signalled:
        process.interrupted(str(signalled))
    process.exit(0)
