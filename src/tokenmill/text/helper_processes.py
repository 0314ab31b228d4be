"""Processes for work that can crash or run on for ever, and so must be open to a kill."""

import contextlib
import json
import selectors
import signal
import subprocess
from typing import Any

from tokenmill.core.children import start_python
from tokenmill.core.threads import stop_if_abandoned

_MAX_IDLE = 4
_POLL_S = 0.1


class HelperLostError(Exception):
    def __init__(self, ran_out_of_time: bool) -> None:
        super().__init__()
        self.ran_out_of_time = ran_out_of_time


class HelperProcesses:
    """Any number of threads may ask at once. Each gets a process of its own, and waits only for it.

    The script answers each line of JSON with one, and ends when its input closes. It limits its own time with a
    timer's signal. It is run as a file, which spares it importing the package.
    """

    def __init__(self, script: str) -> None:
        self._script = script
        self._idle: list[subprocess.Popen[str]] = []

    def ask(self, line: str) -> Any:
        try:
            helper = self._idle.pop()
        except IndexError:
            pipe = subprocess.PIPE
            helper = start_python(self._script, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        answer = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                answer = _exchange(helper, line)
        finally:
            if answer and len(self._idle) < _MAX_IDLE:
                self._idle.append(helper)
            else:
                _stop(helper)
        if not answer:
            raise HelperLostError(ran_out_of_time=helper.returncode in (-signal.SIGALRM, -signal.SIGPROF))
        return json.loads(answer)

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _exchange(helper: subprocess.Popen[str], line: str) -> str:
    """Return the answer, or "" if the helper ended before its answer did."""
    assert helper.stdin and helper.stdout
    print(line, file=helper.stdin, flush=True)
    with selectors.DefaultSelector() as selector:
        selector.register(helper.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_S):
            stop_if_abandoned()
    answer = helper.stdout.readline()
    return answer if answer.endswith("\n") else ""


def _stop(helper: subprocess.Popen[str]) -> None:
    helper.kill()
    with contextlib.suppress(BrokenPipeError):
        helper.communicate()
