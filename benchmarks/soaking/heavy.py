"""Sends each heavy request to a fresh server, beside a plain stream, and measures what it costs the server."""

import contextlib
import http.client
import json
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from soaking.heavy_requests import Heavy, heavy_requests
from soaking.setup import COMPLETIONS, cpu_s, engine_of, make_model, serving

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARE_MIB = 64
CAP_MIB = 2048  # beyond what a process holds when idle
_CONTEXT = 1 << 17
_KEY = {"Authorization": "Bearer soak"}
# Steps are small, so that the model's own time on a CPU is no pause. The limits are the default ones.
_SERVER_FLAGS = f"""
--device cpu --max-model-len {_CONTEXT} --max-num-seqs 32 --max-num-batched-tokens 64 --num-gpu-blocks-override 16384
--api-key soak --trust-request-chat-template --tool-call-parser hermes --disable-uvicorn-access-log
"""
_WARM_UP = Heavy("warm-up", {"prompt": "Hi " * 100, "n": 64, "echo": True, "logprobs": 20, "guided_regex": ".*"})


def soak(folder: Path, only: str) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    make_model(folder, tokenizer)
    print(f"{'':52} status  time s  pause s  sent MiB  got MiB  grew MiB")
    faults = []
    for heavy in heavy_requests(len(tokenizer)):
        if re.search(only, heavy.name):
            faults += [f"{heavy.name}: {fault}" for fault in _measure(folder, heavy)]
    return faults


def _measure(folder: Path, heavy: Heavy) -> list[str]:
    body = heavy.body()
    with _deployment(folder, heavy.is_behind_proxy) as (processes, port), ThreadPoolExecutor(128) as threads:
        _send(port, _WARM_UP, _WARM_UP.body())
        _touch_free_memory()
        stream = _PlainStream(port, processes)
        pauses = threads.submit(stream.longest_pause_s)
        idle_mib = sum(map(_cap_and_reset_peak, processes))
        began = time.monotonic()
        try:
            replies = list(threads.map(lambda _: _send(port, heavy, body), range(heavy.num_copies)))
            time.sleep(0.3)  # freeing a request's memory may be a pause too
        finally:
            stream.is_enough.set()
        pause_s = pauses.result()
        grown_mib = sum(_status_mib(process, "VmHWM") for process in processes) - idle_mib
        elapsed_s = time.monotonic() - began
    statuses = sorted({status for status, _ in replies})
    sent_mib = len(body) * heavy.num_copies / 2**20
    got_mib = sum(size for _, size in replies) / 2**20
    shown = "/".join(map(str, statuses))
    figures = f"{elapsed_s:7.1f} {pause_s:8.2f} {sent_mib:9.1f} {got_mib:8.1f} {grown_mib:9.0f}"
    print(f"{heavy.name:51} {shown:>7} {figures}", flush=True)

    faults = []
    if not set(statuses) <= set(heavy.statuses):
        faults.append(f"the status was {shown}.")
    if pause_s > heavy.max_pause_s:
        faults.append(f"a plain stream paused for {pause_s:.2f} s.")
    if grown_mib > heavy.max_memory_ratio * (sent_mib + got_mib) + SPARE_MIB:
        faults.append(f"the server grew by {grown_mib:.0f} MiB.")
    if "Traceback" in (log := (folder / "server.log").read_text()):
        faults.append(f"the server logged an error:\n{log[-3000:]}")
    return faults


@contextlib.contextmanager
def _deployment(folder: Path, has_proxy: bool) -> Iterator[tuple[list[psutil.Process], int]]:
    with serving(["serve", str(folder), *_SERVER_FLAGS.split()], folder / "server.log") as (front, port):
        processes = [front, engine_of(front)]
        if not has_proxy:
            yield processes, port
            return
        with serving(["proxy", "--decode", f"http://127.0.0.1:{port}"], folder / "proxy.log") as (proxy, proxy_port):
            time.sleep(1.5)  # for its first check of the server's health
            yield [*processes, proxy], proxy_port


def _send(port: int, heavy: Heavy, body: bytes) -> tuple[int, int]:
    """Return the reply's status and size."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", heavy.path, body, _KEY if heavy.has_key else {})
        reply = connection.getresponse()
        return reply.status, sum(map(len, iter(lambda: reply.read(1 << 20), b"")))


class _PlainStream:
    def __init__(self, port: int, processes: list[psutil.Process]) -> None:
        self._processes = processes
        self.is_enough = threading.Event()
        body = {"prompt": [5], "max_tokens": _CONTEXT - 1, "ignore_eos": True, "stream": True, "return_token_ids": True}
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self._connection.request("POST", COMPLETIONS, json.dumps(body), _KEY)
        self._reply = self._connection.getresponse()

    def longest_pause_s(self) -> float:
        longest_s = 0.0
        before = list(map(cpu_s, self._processes))
        with contextlib.closing(self._connection):
            while not self.is_enough.is_set():
                data = self._reply.read1(1 << 16)
                assert data and b'"error":' not in data, f"The plain stream ended: {data!r}"
                now = list(map(cpu_s, self._processes))
                longest_s = max(longest_s, *(late - early for early, late in zip(before, now, strict=True)))
                before = now
        return longest_s


def _touch_free_memory() -> None:
    """A virtual machine gets a page from its host on first use, at ten times the cost, which is not the server's."""
    b"x" * (CAP_MIB << 20)


def _cap_and_reset_peak(process: psutil.Process) -> float:
    """Return the MiB that the process holds now."""
    cap = int(_status_mib(process, "VmData") + CAP_MIB) << 20
    process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return _status_mib(process, "VmRSS")


def _status_mib(process: psutil.Process, name: str) -> float:
    [kib] = re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kib) / 1024
