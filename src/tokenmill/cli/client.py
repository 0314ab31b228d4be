"""Talks to a running OpenAI-compatible server, for `chat --url` and `bench serve`.

Import it only when it is needed, since aiohttp would slow the start of every command.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tokenmill.core import checks
from tokenmill.core.errors import ConfigError, RequestFailedError

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
_CONNECT_TIMEOUT_S = 30


class Model(msgspec.Struct):
    id: str
    root: str | None = None  # the folder or id that it was loaded from


class _Models(msgspec.Struct):
    data: list[Model]


# Typed decoding skips the fields that we do not read, which keeps a chunk at about a microsecond.
class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # old servers send flat errors


_chunk_decoder = msgspec.json.Decoder(Chunk)


def root_url(flag: str, url: str) -> str:
    """Check the value of `flag`, and return it without /v1."""
    if "@" in url:  # not echoed, since it may hold a password
        raise ConfigError(f"{flag} takes no user or password. Use --api-key.")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    raise checks.refuse(flag, "a URL such as http://127.0.0.1:8000", url)


def request_headers(api_key: str | None) -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key
    key = key.strip()
    if not key.isprintable():
        raise ConfigError("The API key has a line break or another control character.")
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression holds chunks back
    if key:
        headers["Authorization"] = f"Bearer {key}"
    return headers


def open_session(headers: dict[str, str]) -> aiohttp.ClientSession:
    # Uvicorn closes a connection after five idle seconds, and a request that races with that would fail.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    # A request may wait in the server's queue for any time.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S)
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)


async def find_model(root: str, headers: dict[str, str], name: str | None, url_flag: str, wait_s: float = 0) -> Model:
    """Return the named model, or the server's first. A wrong address or key fails here, once and early."""
    url = f"{root}/v1/models"
    try:
        status, body = await _get_when_ready(url, headers, wait_s)
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise ConfigError(f"{url} cannot be reached ({_cause(error)}). Start the server, or set {url_flag}.") from None
    if status == 401:
        raise ConfigError(f"{url} answered HTTP 401. Set --api-key or OPENAI_API_KEY to the server's key.")
    try:
        models = msgspec.json.decode(body, type=_Models).data
    except (msgspec.DecodeError, UnicodeDecodeError):
        models = []
    if name:  # some servers answer to names that they do not list
        return next((model for model in models if model.id == name), Model(name))
    if not models:
        raise ConfigError(f"{url} lists no model (HTTP {status}). Check {url_flag}, or name one with --model.")
    return models[0]


async def _get_when_ready(url: str, headers: dict[str, str], wait_s: float) -> tuple[int, bytes]:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            status, body = await _get(url, headers)
            if status < 500:
                return status, body
        await asyncio.sleep(0.5)
    return await _get(url, headers)


async def _get(url: str, headers: dict[str, str]) -> tuple[int, bytes]:
    timeout = aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT_S)
    async with aiohttp.request("GET", url, headers=headers, timeout=timeout) as response:
        return response.status, await response.read()


async def post(
    session: aiohttp.ClientSession, url: str, body: bytes, on_event: Callable[[bytes, float], None] | None = None
) -> None:
    """Send a request, and hand over each event of its reply, with the `time.perf_counter` of its arrival."""
    try:
        async with session.post(url, data=body) as response:
            if response.status != 200:
                message = _error_message(await response.read())
                raise RequestFailedError(f"HTTP {response.status}: {message}", is_callers_fault=response.status == 400)
            if on_event:
                await _read_events(response, on_event)
    except aiohttp.ClientError as error:
        raise RequestFailedError(f"The connection failed: {_cause(error)}") from None


async def _read_events(response: aiohttp.ClientResponse, on_event: Callable[[bytes, float], None]) -> None:
    if response.content_type != "text/event-stream":
        raise RequestFailedError(f"Expected an event stream, got {response.content_type}.")
    unfinished_line = b""
    # One wake-up for whatever has arrived costs less than one for each line.
    while data := await response.content.readany():
        now = time.perf_counter()
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = line.removeprefix(b"data:").strip()
                if event:
                    on_event(event, now)


def read_chunk(event: bytes) -> Chunk | None:
    """Return None for the event that ends a stream, and raise for one that reports a failure."""
    if event == b"[DONE]":
        return None
    try:
        chunk = _chunk_decoder.decode(event)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestFailedError(f"An event is not a completion chunk: {error}") from None
    if chunk.error or chunk.message:
        raise RequestFailedError(_error_message(event))
    if chunk.choices and chunk.choices[0].finish_reason in ("abort", "error"):
        raise RequestFailedError(f"The reply ended with the finish reason {chunk.choices[0].finish_reason!r}.")
    return chunk


def _error_message(body: bytes) -> str:
    """Return one line from an error in OpenAI's shape, in vLLM's old flat one, or in any other."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    one_line = " ".join(str(found).split())
    return one_line[:300] or "(no message)"


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__
