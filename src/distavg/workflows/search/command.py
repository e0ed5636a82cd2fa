"""Score a candidate with the user's own command."""

import contextlib
import hashlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO

from distavg import storage
from distavg.errors import EvaluationError, UsageError

_GRACE_SECONDS = 5
_TAIL_BYTES, _TAIL_LINES = 16 << 10, 15
_SHELL_SYNTAX = re.compile(r"[|&;<>]+|\d?>\S+")
# Its stdin ends when this process does, also by SIGKILL. It then ends the process group "$1".
_GUARD = f'read _; kill -TERM "-$1" && sleep {_GRACE_SECONDS} && kill -KILL "-$1"'


class Command:
    """It is split as a shell would split it, but no shell runs. `{}` stands for the candidate's path."""

    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        try:
            self.words = shlex.split(text.replace("\\\n", ""))
        except ValueError as error:
            raise UsageError(f"--eval cannot be split into words: {error}.") from None
        if not any("{}" in word for word in self.words):
            raise UsageError("--eval needs {} where the candidate's path goes, as in 'python eval.py {}'.")
        self._environment = environment

    def scripts(self) -> list[str]:
        """A hash of each Python or shell script that it names. What those import is not seen."""
        named = [word for word in self.words if word.endswith((".py", ".sh")) and os.path.isfile(word)]
        return [hashlib.sha256(storage.read_bytes(storage.stat(path))).hexdigest() for path in named]

    def __call__(self, path: str) -> float:
        """Its score is the last line of its stdout."""
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            status = self._run([word.replace("{}", path) for word in self.words], stdout, stderr)
            printed, complaints = _last_lines(stdout), _last_lines(stderr)
        if status:
            how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
            raise self._failure(how, printed + complaints)
        try:
            return float(printed[-1] if printed else "")
        except ValueError:
            raise self._failure(
                "did not print a number alone as its last line", complaints + printed
            ) from None

    def _run(self, words: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> int:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=self._environment,
                start_new_session=True,  # So that all it starts can be ended with it.
            )
        except OSError as error:
            raise self._failure(f"could not be started ({words[0]}: {error.strerror})", []) from None
        with _ended_with_us(process):
            return process.wait()

    def _failure(self, what: str, lines: list[str]) -> EvaluationError:
        message = f"The --eval command {what}."
        if "=" in self.words[0] or any(map(_SHELL_SYNTAX.fullmatch, self.words)):
            message += " No shell runs it, so put pipes and variables into a script."
        return EvaluationError(f"{message} It ended with:" if lines else message, lines)


@contextlib.contextmanager
def _ended_with_us(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    guard = None
    try:
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        yield
    finally:
        with contextlib.suppress(OSError):  # Nothing of it is left.
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
        if guard:
            guard.kill()
            guard.communicate()


def _last_lines(file: IO[bytes]) -> list[str]:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-_TAIL_LINES:]
