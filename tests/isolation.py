"""Runs a test in a network namespace that has only loopback.

Mooncake listens on every interface, and Ray asks cloud metadata addresses even when told not to.
"""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys

import pytest

_INSIDE = "TOKENMILL_TEST_ISOLATED"
_SET_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49


def on_loopback_only(test):
    @functools.wraps(test)
    def wrapper(*args, **fixtures):
        if _INSIDE in os.environ:
            assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
            return test(*args, **fixtures)
        if sys.platform != "linux" or subprocess.run(["unshare", "-rn", "true"]).returncode:
            pytest.skip("needs `unshare -rn`")
        node = f"{test.__code__.co_filename}::{test.__name__}"
        command = [
            "unshare",
            "-rn",
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n0",
            "-p",
            "no:cacheprovider",
            "--tb=short",
            node,
        ]
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        run = subprocess.run(command, env=env | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        assert "1 passed" in run.stdout, run.stdout[-9000:] + run.stderr[-2000:]
        return None

    return wrapper
