"""The progress bar of an offline call is for terminals."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
from unittest import mock

import pytest
from support import ENGINE, greedy

LABEL = b"Processed prompts"


@pytest.fixture
def command(tiny, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    options = ENGINE | {"use_tqdm_on_load": False}
    program = f"from tokenmill import LLM; LLM({str(tiny.folder)!r}, **{options}).generate([[3, 4], [5, 6]])"
    return [sys.executable, "-c", program]


def stderr_on_a_terminal(command):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = subprocess.Popen(command, stderr=terminal)
    os.close(terminal)
    written = b""
    with os.fdopen(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # Linux raises at the end
        while chunk := screen.read(4096):
            written += chunk
    assert process.wait() == 0, written
    return written


def test_a_pipe_gets_no_bar(command):
    written = subprocess.run(command, stderr=subprocess.PIPE, check=True).stderr
    assert LABEL not in written
    assert b"\r" not in written
    assert b"\x1b" not in written


def test_a_terminal_gets_the_bar(command):
    written = stderr_on_a_terminal(command)
    assert LABEL in written
    assert b"2/2" in written


def test_tqdm_disable_hides_it_on_a_terminal(command, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert LABEL not in stderr_on_a_terminal(command)


def test_a_callers_bar_is_driven_wherever_stderr_goes(tiny_llm):
    make_bar = mock.Mock()
    tiny_llm.generate([[3, 4], [5, 6]], greedy(2), use_tqdm=make_bar)
    bar = make_bar.return_value
    assert make_bar.call_args.kwargs["total"] == 2
    assert sum(call.args[0] for call in bar.update.call_args_list) == 2
    bar.close.assert_called_once()
