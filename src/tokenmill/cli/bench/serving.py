"""Times an OpenAI-compatible server from the outside."""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import random
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
import numpy as np
import uvloop

from tokenmill.cli.bench import stream
from tokenmill.cli.bench.stream import Reply
from tokenmill.cli.bench.workload import WORDS, Workload
from tokenmill.core import checks
from tokenmill.core.errors import ConfigError

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
_CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class _Settings:
    root_url: str  # without /v1
    endpoint: str
    api_key: str
    model: str | None
    max_concurrency: int
    request_rate: float
    vocab_size: int | None  # None sends words
    seed: int | None

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        endpoint = args.endpoint or (_CHAT if args.backend == "openai-chat" else _COMPLETIONS)
        if endpoint not in (_COMPLETIONS, _CHAT):
            raise checks.refuse("--endpoint", f"{_COMPLETIONS} or {_CHAT}", endpoint)
        if args.token_ids and endpoint == _CHAT:
            raise ConfigError(f"--token-ids needs {_COMPLETIONS}, since a chat takes only text.")
        if args.vocab_size is not None and not args.token_ids:
            raise ConfigError("--vocab-size needs --token-ids.")
        if args.model and args.model_name:
            raise ConfigError("Name one model, or none for the server's first.")
        api_key = _api_key(args)
        concurrency = sys.maxsize if args.max_concurrency is None else args.max_concurrency
        rate = math.inf if args.request_rate is None else args.request_rate
        vocab_size = 32000 if args.vocab_size is None else args.vocab_size
        return cls(
            root_url=_root_url(args),
            endpoint=endpoint,
            api_key=api_key,
            model=args.served_model_name[0] if args.served_model_name else args.model or args.model_name,
            max_concurrency=checks.integer("--max-concurrency", concurrency, 1),
            request_rate=rate if rate == math.inf else checks.number("--request-rate", rate, 0, above=True),
            vocab_size=checks.integer("--vocab-size", vocab_size, 1, 2**31) if args.token_ids else None,
            seed=args.seed,
        )


def _api_key(args: argparse.Namespace) -> str:
    key = os.environ.get("OPENAI_API_KEY", "") if args.api_key is None else args.api_key
    key = key.strip()
    if not key.isprintable():
        raise ConfigError("The API key has a line break or another control character.")
    return key


def _root_url(args: argparse.Namespace) -> str:
    url = args.base_url
    if url is None:
        host = (args.host or "127.0.0.1").strip("[]")
        port = checks.integer("--port", 8000 if args.port is None else args.port, 1, 65535)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if args.host is not None or args.port is not None:
        raise ConfigError("Give either --base-url, or --host and --port.")
    if "@" in url:  # not echoed, since it may hold a password
        raise ConfigError("--base-url takes no user or password. Use --api-key.")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    raise checks.refuse("--base-url", "a URL such as http://127.0.0.1:8000", url)


def measure(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    settings = _Settings.from_cli_args(args)
    # Each stream takes a file descriptor, and the usual soft limit is 1024.
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return uvloop.run(_measure(settings, workload))


async def _measure(settings: _Settings, workload: Workload) -> dict[str, Any]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression holds chunks back
    if settings.api_key:
        headers["Authorization"] = f"Bearer {settings.api_key}"
    # Uvicorn closes a connection after five idle seconds, and a request that races with that would fail.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    # A request may wait in the server's queue for any time.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        model = await _find_model(session, settings)
        bodies, num_requested = _encode_requests(settings, workload, model)
        began = time.perf_counter()
        began_cpu = time.process_time()
        replies = await _send_all(session, settings, bodies)
        run_s = time.perf_counter() - began
        cpu_s = time.process_time() - began_cpu

    figures = {"model": model, **summarize(replies, run_s), "client_cpu_share": round(cpu_s / run_s, 3)}
    num_generated = figures["num_output_tokens"]
    if not figures["num_failed"] and num_generated < num_requested:
        print(f"Only {num_generated} of {num_requested} tokens came. The server may lack ignore_eos.", file=sys.stderr)
    return figures


async def _find_model(session: aiohttp.ClientSession, settings: _Settings) -> str:
    """Ask even when the model is named, so that a wrong address or key fails once and early."""
    url = f"{settings.root_url}/v1/models"
    try:
        async with session.get(url, timeout=aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT_S)) as response:
            status = response.status
            body = await response.read()
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        cause = str(error) or type(error).__name__
        raise ConfigError(f"{url} cannot be reached ({cause}). Start the server, or set --base-url.") from None
    if status == 401:
        raise ConfigError(f"{url} answered HTTP 401. Set --api-key or OPENAI_API_KEY to the server's key.")
    if settings.model:
        return settings.model
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["data"][0]["id"])
    raise ConfigError(f"{url} lists no model (HTTP {status}). Check --base-url, or name one with --model.")


def _encode_requests(settings: _Settings, workload: Workload, model: str) -> tuple[list[bytes], int]:
    """Return the bodies, made before the clock starts, and the number of tokens that they ask for."""
    token_rng = random.Random(settings.seed)  # without a seed, a rerun finds nothing in the server's prefix cache
    vocabulary: Sequence[Any] = range(settings.vocab_size) if settings.vocab_size else WORDS
    requests = workload.draw(vocabulary, token_rng)
    common = {
        "model": model,
        "temperature": workload.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    bodies = []
    for request in requests:
        prompt = request.prompt if settings.vocab_size else " ".join(request.prompt)
        body = dict(common)
        if settings.endpoint == _CHAT:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        body["max_tokens"] = request.output_len
        bodies.append(msgspec.json.encode(body))
    return bodies, sum(request.output_len for request in requests)


async def _send_all(session: aiohttp.ClientSession, settings: _Settings, bodies: list[bytes]) -> list[Reply]:
    """Return the replies in the order in which they ended. A request's clock starts when it is sent."""
    url = settings.root_url + settings.endpoint
    in_flight = asyncio.Semaphore(settings.max_concurrency)
    replies: list[Reply] = []

    async def send(body: bytes) -> None:
        async with in_flight:
            reply = await stream.send(session, url, body)
        replies.append(reply)

    arrival_rng = random.Random(0)
    due = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for body in bodies:
            # Arrivals follow a schedule, so that late wake-ups do not lower the rate.
            await asyncio.sleep(max(0, due - time.perf_counter()))
            tasks.create_task(send(body))
            due += arrival_rng.expovariate(settings.request_rate)
    return replies


def summarize(replies: list[Reply], run_s: float) -> dict[str, Any]:
    """Count only the requests that succeeded. A figure with no samples is None."""
    errors = [reply.error for reply in replies if reply.error]
    done = [reply for reply in replies if not reply.error]
    num_input = sum(reply.num_input_tokens for reply in done)
    num_output = sum(reply.num_output_tokens for reply in done)
    figures: dict[str, Any] = {
        "num_completed": len(done),
        "num_failed": len(errors),
        "first_error": errors[0] if errors else None,
        "num_input_tokens": num_input,
        "num_output_tokens": num_output,
        "run_s": run_s,
        "requests_per_s": len(done) / run_s,
        "output_tokens_per_s": num_output / run_s,
        "total_tokens_per_s": (num_input + num_output) / run_s,
    }
    samples_s = {
        "time_to_first_token": [reply.chunk_times[0] - reply.sent_at for reply in done],
        "time_per_output_token": [
            (reply.chunk_times[-1] - reply.chunk_times[0]) / (reply.num_output_tokens - 1)
            for reply in done
            if reply.num_output_tokens > 1
        ],
        # The pauses that a reader sees. They exceed the time per token when chunks carry several tokens.
        "inter_token_latency": [
            later - earlier for reply in done for earlier, later in itertools.pairwise(reply.chunk_times)
        ],
    }
    for name, samples in samples_s.items():
        figures[f"{name}_ms"] = _percentile_ms(samples, 50)
        figures[f"{name}_p99_ms"] = _percentile_ms(samples, 99)
    num_chunks = sum(len(reply.chunk_times) for reply in done)
    figures["tokens_per_chunk"] = num_output / num_chunks if done else None
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}


def _percentile_ms(samples_s: list[float], percent: int) -> float | None:
    if not samples_s:
        return None
    return float(np.percentile(samples_s, percent)) * 1000
