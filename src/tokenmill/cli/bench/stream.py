"""Sends one streaming request to an OpenAI-compatible server, and notes when its tokens arrive."""

import time
from dataclasses import dataclass, field

import aiohttp

from tokenmill.cli import client
from tokenmill.core.errors import RequestFailedError


@dataclass(slots=True)
class Reply:
    """What came of one request. Times are on the clock of `time.perf_counter`."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that carried tokens
    num_input_tokens: int = 0
    num_output_tokens: int = 0
    is_finished: bool = False
    error: str | None = None
    queued_s: float = 0  # before it was sent, for --max-concurrency
    texts: list[str] = field(default_factory=list)  # of the same chunks

    def add_event(self, event: bytes, now: float) -> None:
        chunk = client.read_chunk(event)
        if chunk is None:
            self.is_finished = True
            return
        if chunk.usage:
            self.num_input_tokens = chunk.usage.prompt_tokens
            self.num_output_tokens = chunk.usage.completion_tokens
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        delta = choice.delta
        text = (delta.content or delta.reasoning or delta.reasoning_content) if delta else choice.text
        if choice.finish_reason:
            self.is_finished = True
        elif delta and delta.role and not text and not self.chunk_times:
            return  # a chat's opening, which may come before the model has run
        # Empty text counts: a token may be special, or part of a character.
        self.chunk_times.append(now)
        self.texts.append(text or "")

    def close(self) -> None:
        if not self.is_finished:
            raise RequestFailedError("The stream ended before the reply did.")
        if not self.chunk_times:
            raise RequestFailedError("The stream had no tokens.")
        if self.num_output_tokens < 1:
            raise RequestFailedError("The stream had no usage. The server must support stream_options.include_usage.")
        # Some servers send the finish reason in a chunk of its own.
        if not self.texts[-1] and len(self.chunk_times) > self.num_output_tokens:
            self.chunk_times.pop()
            self.texts.pop()


async def send(session: aiohttp.ClientSession, url: str, body: bytes) -> Reply:
    """A failure is recorded in the reply, so that the other requests go on."""
    reply = Reply(time.perf_counter())
    try:
        await client.post(session, url, body, reply.add_event)
        reply.close()
    except RequestFailedError as error:
        reply.error = str(error)
    except OSError as error:
        reply.error = f"The connection failed: {error!r}"
    return reply
