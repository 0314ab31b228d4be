"""The engine for asyncio programs."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from tokenmill.api.args import EngineArgs
from tokenmill.api.frontend import Frontend
from tokenmill.api.prompts import PromptType
from tokenmill.api.request import Request
from tokenmill.core.errors import EngineDeadError
from tokenmill.core.log import logger
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.sampling_params import SamplingParams

_MAX_INLINE_CHARACTERS = 4096  # other prompts are prepared on a thread, so that they do not stall the event loop


class _Streams:
    """A thread that absorbs the engine's reports, and wakes the streams that they concern, on any event loop."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.lock = threading.RLock()  # guards the frontend and its requests
        self.waiters: dict[Request, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        threading.Thread(target=self._listen, name="tokenmill-streams", daemon=True).start()

    def wake(self, requests: Iterable[Request]) -> None:
        events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for loop, event in filter(None, map(self.waiters.get, requests)):
            events.setdefault(loop, []).append(event)
        for loop, its_events in events.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_set_all, its_events)

    def _listen(self) -> None:
        try:
            while True:
                report = self.frontend.receive()
                with self.lock:
                    self.wake(self.frontend.absorb(report))
        except EngineDeadError:
            pass
        except Exception:
            logger.exception("The engine's reports can no longer be read.")
            self.frontend.shut_down()
        with self.lock:
            self.wake(self.waiters)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class AsyncLLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        self.frontend = Frontend(engine_args, offline=False)
        self._finalizer = weakref.finalize(self, self.frontend.shut_down)
        self._streams = _Streams(self.frontend)

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: object = None,
        trace_headers: Mapping[str, str] | None = None,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream a request's outputs. A slow reader gets fewer, larger ones; one that leaves aborts the request."""
        frontend, streams, has_news = self.frontend, self._streams, asyncio.Event()
        prepare = functools.partial(
            frontend.prepare, request_id, prompt, sampling_params, priority, tokenization_kwargs, lora_request
        )
        is_short = isinstance(prompt, str) and len(prompt) <= _MAX_INLINE_CHARACTERS
        request = prepare() if is_short else await asyncio.to_thread(prepare)
        with streams.lock:
            frontend.submit([request])
            streams.waiters[request] = asyncio.get_running_loop(), has_news
        try:
            finished = False
            while not finished:
                await has_news.wait()
                with streams.lock:
                    has_news.clear()
                    finished = request.finished
                    if not finished:
                        frontend.check_alive()
                    elif request.error:
                        raise request.error
                    output = request.output() if request.has_news else None
                if output:
                    yield output
        finally:
            with streams.lock:
                del streams.waiters[request]
                if not request.finished:
                    frontend.abort([request_id])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests. Their streams close with the finish reason "abort"."""
        with self._streams.lock:
            self._streams.wake(self.frontend.abort([request_id] if isinstance(request_id, str) else request_id))

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has stopped."""
        self.frontend.check_alive()

    async def get_tokenizer(self) -> Any:
        return self.frontend.require_tokenizer().hf

    async def reset_prefix_cache(self) -> bool:
        self.frontend.reset_prefix_cache()
        return True

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open streams raise EngineDeadError."""
        self._finalizer()
