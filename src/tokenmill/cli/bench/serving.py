"""Times an OpenAI-compatible server from the outside."""

import argparse
import asyncio
import contextlib
import math
import random
import resource
import sys
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
import uvloop

from tokenmill.cli import client, shared
from tokenmill.cli.bench import flags, stream
from tokenmill.cli.bench.datasets import Request, open_dataset
from tokenmill.cli.bench.stream import Reply
from tokenmill.core import checks
from tokenmill.core.errors import ConfigError, RequestFailedError


class Measurement(NamedTuple):
    model: str
    replies: list[Reply]  # in the order of the requests
    run_s: float
    cpu_s: float  # of this process


@dataclass(frozen=True)
class _Settings:
    root_url: str  # without /v1
    endpoint: str
    headers: dict[str, str]
    model: str | None
    ready_timeout_s: float
    max_concurrency: int
    request_rate: float
    burstiness: float
    num_warmups: int
    profiles: bool
    fields: dict[str, Any]  # of every request

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        endpoint = args.endpoint or (client.CHAT if args.backend == "openai-chat" else client.COMPLETIONS)
        if endpoint not in (client.COMPLETIONS, client.CHAT):
            raise checks.refuse("--endpoint", f"{client.COMPLETIONS} or {client.CHAT}", endpoint)
        if args.model and args.model_name:
            raise ConfigError("Name one model, or none for the server's first.")
        if args.profile not in (None, flags.DEFAULT_TRACE):
            raise ConfigError("--profile takes no file with bench serve, since the server writes the trace.")
        headers = {name.title(): value for name, value in flags.read_pairs("--header", args.header).items()}
        concurrency = sys.maxsize if args.max_concurrency is None else args.max_concurrency
        return cls(
            root_url=_root_url(args),
            endpoint=endpoint,
            headers=client.request_headers(args.api_key) | headers,
            model=args.served_model_name[0] if args.served_model_name else shared.named_model(args),
            ready_timeout_s=checks.number("--ready-check-timeout-sec", args.ready_check_timeout_sec, 0),
            max_concurrency=checks.integer("--max-concurrency", concurrency, 1),
            request_rate=_positive("--request-rate", args.request_rate),
            burstiness=_positive("--burstiness", args.burstiness),
            num_warmups=checks.integer("--num-warmups", args.num_warmups, 0),
            profiles=args.profile is not None,
            fields=_request_fields(args),
        )


def _positive(flag: str, value: float) -> float:
    return value if value == math.inf else checks.number(flag, value, 0, above=True)


def _root_url(args: argparse.Namespace) -> str:
    if args.base_url is None:
        host = (args.host or "127.0.0.1").strip("[]")
        port = checks.integer("--port", 8000 if args.port is None else args.port, 1, 65535)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if args.host is not None or args.port is not None:
        raise ConfigError("Give either --base-url, or --host and --port.")
    return client.root_url("--base-url", args.base_url)


def _request_fields(args: argparse.Namespace) -> dict[str, Any]:
    if not isinstance(args.extra_body, dict | None):
        raise checks.refuse("--extra-body", "a JSON object", args.extra_body)
    fields = {
        "temperature": checks.number("--temperature", args.temperature, 0),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    for name in flags.SAMPLING_FLAGS:
        if (value := getattr(args, name)) is not None:
            checks.number(f"--{name.replace('_', '-')}", value)  # JSON would turn nan into null
            fields[name] = value
    return fields | (args.extra_body or {})


def measure(args: argparse.Namespace) -> Measurement:
    settings = _Settings.from_cli_args(args)
    dataset = open_dataset(args, is_chat=settings.endpoint == client.CHAT)
    model = uvloop.run(
        client.find_model(settings.root_url, settings.headers, settings.model, "--base-url", settings.ready_timeout_s)
    )
    requests = dataset.draw(_model_source(args, model))
    bodies = [_body(settings, model.id, request, dataset.ignores_eos) for request in requests]

    # Each stream takes a file descriptor, and the usual soft limit is 1024.
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    measured = uvloop.run(_measure(settings, model.id, bodies))
    if dataset.ignores_eos and "max_tokens" not in settings.fields:
        _warn_of_short_replies(requests, measured.replies)
    return measured


def _model_source(args: argparse.Namespace, model: client.Model) -> str:
    """Return the model's folder or id, which its name on the server need not be."""
    named = shared.named_model(args)
    if named and named != model.id:  # --served-model-name has given the other
        return named
    return model.root or model.id


def _body(settings: _Settings, model: str, request: Request, ignores_eos: bool) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model, "max_tokens": request.output_len}
    if settings.endpoint == client.CHAT:
        body["messages"] = [{"role": "user", "content": request.prompt}]
    else:
        body["prompt"] = request.prompt
    if ignores_eos:
        body["ignore_eos"] = True
    return body | settings.fields


def _warn_of_short_replies(requests: list[Request], replies: list[Reply]) -> None:
    num_requested = sum(request.output_len for request in requests)
    num_generated = sum(reply.num_output_tokens for reply in replies)
    if num_generated < num_requested and not any(reply.error for reply in replies):
        print(f"Only {num_generated} of {num_requested} tokens came. The server may lack ignore_eos.", file=sys.stderr)


async def _measure(settings: _Settings, model: str, bodies: list[dict[str, Any]]) -> Measurement:
    encoded = [msgspec.json.encode(body) for body in bodies]  # before the clock starts
    async with client.open_session(settings.headers) as session:
        await _warm_up(session, settings, bodies[0])
        async with _profiling(session, settings.root_url) if settings.profiles else contextlib.nullcontext():
            began = time.perf_counter()
            began_cpu = time.process_time()
            replies = await _send_all(session, settings, encoded, settings.request_rate)
            return Measurement(model, replies, time.perf_counter() - began, time.process_time() - began_cpu)


async def _warm_up(session: aiohttp.ClientSession, settings: _Settings, body: dict[str, Any]) -> None:
    # The salt keeps the timed run from finding this prompt in the prefix cache.
    salted = [msgspec.json.encode(body | {"cache_salt": uuid.uuid4().hex}) for _ in range(settings.num_warmups)]
    for reply in await _send_all(session, settings, salted, math.inf):
        if reply.error:
            raise RequestFailedError(f"A request of --num-warmups failed. {reply.error}")


@contextlib.asynccontextmanager
async def _profiling(session: aiohttp.ClientSession, root_url: str) -> AsyncIterator[None]:
    try:
        await client.post(session, f"{root_url}/start_profile", b"")
    except RequestFailedError as error:
        raise ConfigError(f"/start_profile failed ({error}). Start the server with --profiler-config.") from None
    try:
        yield
    finally:
        try:
            await client.post(session, f"{root_url}/stop_profile", b"")
        except RequestFailedError as error:  # the figures are still good
            print(f"/stop_profile failed, so there may be no trace. {error}", file=sys.stderr)


async def _send_all(
    session: aiohttp.ClientSession, settings: _Settings, bodies: list[bytes], rate: float
) -> list[Reply]:
    """A request's clock starts when it is sent, not while it waits for its turn."""
    url = settings.root_url + settings.endpoint
    in_flight = asyncio.Semaphore(settings.max_concurrency)

    async def send(body: bytes) -> Reply:
        arrived_at = time.perf_counter()
        async with in_flight:
            reply = await stream.send(session, url, body)
        reply.queued_s = reply.sent_at - arrived_at
        return reply

    arrival_rng = random.Random(0)
    due = time.perf_counter()
    sending = []
    async with asyncio.TaskGroup() as tasks:
        for body in bodies:
            # Arrivals follow a schedule, so that late wake-ups do not lower the rate.
            await asyncio.sleep(max(0, due - time.perf_counter()))
            sending.append(tasks.create_task(send(body)))
            due += _relative_gap(arrival_rng, settings.burstiness) / rate
    return [task.result() for task in sending]


def _relative_gap(rng: random.Random, burstiness: float) -> float:
    """Draw the time between two arrivals, with a mean of 1."""
    if burstiness == math.inf:
        return 1
    return rng.gammavariate(burstiness, 1 / burstiness)
