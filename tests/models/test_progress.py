"""Where the bar for loading weights is drawn. tqdm reads TQDM_DISABLE on import, so each case has its own process."""

import contextlib
import os
import pty
import subprocess
import sys
import termios

# Our bar appears only after a second, so the first tensor is made to take that long.
LOAD_BOTH_WAYS = """
import sys, time
from support import start
from tokenmill.models.loading.checkpoint import StoredTensor

read = StoredTensor.read

def read_slowly(tensor):
    StoredTensor.read = read
    time.sleep(1.2)
    return read(tensor)

StoredTensor.read = read_slowly
start(sys.argv[1], device="cpu")
print("NEXT", file=sys.stderr)
start(sys.argv[1], device="cpu", model_impl="transformers")
"""


def stderr_of_loading(folder, is_terminal, **variables):
    """Return what the built-in family writes, and what transformers' modules do."""
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(writer, (24, 120))
    env = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    output = b""
    with subprocess.Popen([sys.executable, "-c", LOAD_BOTH_WAYS, folder], env=env, stderr=writer) as process:
        os.close(writer)
        with contextlib.suppress(OSError):  # that is how a terminal's output ends
            while data := os.read(reader, 4096):
                output += data
        os.close(reader)
    assert process.returncode == 0, output
    built_in, through_transformers = output.split(b"NEXT")
    return built_in, through_transformers


def test_a_terminal_shows_the_bar(tiny):
    for output in stderr_of_loading(tiny.folder, is_terminal=True):
        assert b"Loading weights" in output


def test_tqdm_disable_hides_it(tiny):
    for output in stderr_of_loading(tiny.folder, is_terminal=True, TQDM_DISABLE="1"):
        assert b"Loading weights" not in output


def test_a_pipe_gets_no_control_characters(tiny):
    for output in stderr_of_loading(tiny.folder, is_terminal=False):
        assert b"\r" not in output
        assert b"\x1b" not in output
