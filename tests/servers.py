"""Starts real servers, each on a loopback port that the system picks."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

LOCAL = ["--host", "127.0.0.1", "--port", "0", "--dtype", "float32", "--kv-cache-memory-bytes", "512M"]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""
    key: str | None = None

    def request(self, path, body=None, headers=None, context=None):
        """Return the status, the headers and the bytes. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) if headers is None else headers
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), context=context)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def json(self, path, body=None, status=200):
        got, _, data = self.request(path, body)
        assert got == status, data
        return json.loads(data)

    def events(self, path, body):
        *events, done = self.request(path, body | {"stream": True})[2].decode().removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics")[2].decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def free_ports(count):
    """Return the first of some in a row. They lie below those that the system gives to the ranks."""
    for first in itertools.count(20_000 + os.getpid() % 1000 * 10):
        with contextlib.suppress(OSError), contextlib.ExitStack() as taken:
            for port in range(first, first + count):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    return None


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def serving(*flags, launcher=("tokenmill", "serve"), env=None, key=None, local=LOCAL):
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", *launcher, *map(str, flags), *local]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        server = Server(process, Path(log.name), key=key)

        def announced():
            text = server.log.read_text()
            assert process.poll() is None, text
            return re.search(r"Serving .* on (\S+)\n", text)

        try:
            server.url = wait_until(announced)[1]
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            print(server.log.read_text()[-3000:])
