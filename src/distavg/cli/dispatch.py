"""Choose the command, run it, and turn whatever ends it into a message and an exit status."""

import sys
import traceback
from typing import NoReturn

import click

from distavg.cli import commands, terminal
from distavg.cli.process import Process
from distavg.errors import DistavgError, UsageError, redact


def dispatch(process: Process) -> NoReturn:
    arguments, name, command = sys.argv[1:], "distavg", commands.average
    if arguments and arguments[0] in commands.OTHERS:
        name, command = f"distavg {arguments[0]}", commands.OTHERS[arguments.pop(0)]
    try:
        command.main(arguments, name, standalone_mode=False, obj=process)
        process.exit(0)
    except BaseException as error:
        if process.signalled:  # On its way up, the signal's exception may have caused any other.
            process.interrupted(process.signalled)
        process.fail(*_explain(error, name))


def _explain(error: BaseException, command: str) -> tuple[DistavgError, int]:
    if isinstance(error, DistavgError):
        return error, 2 if isinstance(error, UsageError) else 1
    if isinstance(error, click.ClickException):
        return UsageError(f"{error.format_message()} See `{command} --help`."), error.exit_code
    if isinstance(error, MemoryError):
        return DistavgError(f"Out of memory: {str(error) or 'an allocation failed'}."), 1
    if isinstance(error, SystemExit):  # click's, when nobody reads the help.
        return DistavgError("The standard output is closed."), 1
    if isinstance(error, OSError):
        return DistavgError(f"{error}."), 1
    terminal.say(*redact("".join(traceback.format_exception(error))).rstrip().split("\n"))
    return DistavgError(f"{error!r}. This is a bug in distavg, and no fault of the inputs."), 1
