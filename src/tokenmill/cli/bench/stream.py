"""Sends one streaming request to an OpenAI-compatible server, and notes when its tokens arrive."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from tokenmill.core.errors import RequestFailedError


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


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # old servers send flat errors


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class Reply:
    """What came of one request. Times are on the clock of `time.perf_counter`."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that carried tokens
    num_input_tokens: int = 0
    num_output_tokens: int = 0
    is_finished: bool = False
    error: str | None = None
    _is_last_chunk_empty: bool = False

    def add_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self.is_finished = True
            return
        chunk = _decode_chunk(data)
        if chunk.error or chunk.message:
            raise RequestFailedError(error_message(data))
        if chunk.usage:
            self.num_input_tokens = chunk.usage.prompt_tokens
            self.num_output_tokens = chunk.usage.completion_tokens
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        delta = choice.delta
        text = (delta.content or delta.reasoning or delta.reasoning_content) if delta else choice.text
        if choice.finish_reason:
            if choice.finish_reason in ("abort", "error"):
                raise RequestFailedError(f"The reply ended with the finish reason {choice.finish_reason!r}.")
            self.is_finished = True
        elif delta and delta.role and not text and not self.chunk_times:
            return  # a chat's opening, which may come before the model has run
        # Empty text counts: a token may be special, or part of a character.
        self.chunk_times.append(now)
        self._is_last_chunk_empty = not text

    def close(self) -> None:
        if not self.is_finished:
            raise RequestFailedError("The stream ended before the reply did.")
        if not self.chunk_times:
            raise RequestFailedError("The stream had no tokens.")
        if self.num_output_tokens < 1:
            raise RequestFailedError("The stream had no usage. The server must support stream_options.include_usage.")
        if self._is_last_chunk_empty and len(self.chunk_times) > self.num_output_tokens:
            self.chunk_times.pop()  # some servers send the finish reason in a chunk of its own


async def send(session: aiohttp.ClientSession, url: str, body: bytes) -> Reply:
    """A failure is recorded in the reply, so that the other requests go on."""
    reply = Reply(time.perf_counter())
    try:
        async with session.post(url, data=body) as response:
            if response.status != 200:
                message = error_message(await response.read())
                raise RequestFailedError(f"HTTP {response.status}: {message}")
            if response.content_type != "text/event-stream":
                raise RequestFailedError(f"Expected an event stream, got {response.content_type}.")
            await _read_events(response, reply)
        reply.close()
    except RequestFailedError as error:
        reply.error = str(error)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reply.error = f"An event is not a completion chunk: {error}"
    except (aiohttp.ClientError, OSError) as error:
        reply.error = f"The connection failed: {str(error) or type(error).__name__}"
    return reply


async def _read_events(response: aiohttp.ClientResponse, reply: Reply) -> None:
    unfinished_line = b""
    # One wake-up for whatever has arrived costs less than one for each line.
    while data := await response.content.readany():
        now = time.perf_counter()
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = line.removeprefix(b"data:").strip()
                if event:
                    reply.add_event(event, now)


def error_message(body: bytes) -> str:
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
