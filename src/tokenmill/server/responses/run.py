"""One response, from its request to its place in the store."""

import asyncio
import functools
import uuid
from collections.abc import AsyncIterator

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.generation import TOKEN_BYTES
from tokenmill.server.replies.content_blocks import Blocks
from tokenmill.server.replies.timings import metrics_field
from tokenmill.server.responses.event_log import EventLog
from tokenmill.server.responses.fitting import fit_to_context
from tokenmill.server.responses.request import ResponsesRequest, Translation, translate
from tokenmill.server.responses.store import Finished, Key, Running
from tokenmill.server.responses.writer import ResponseWriter
from tokenmill.server.service import Service
from tokenmill.web.encoding import encode
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, error_body


class Run:
    """It generates for as long as the task that started it lives."""

    def __init__(
        self,
        service: Service,
        caller: bytes,
        body: ResponsesRequest,
        translation: Translation,
        blocks: Blocks,
        echo: Json,
    ) -> None:
        self._service = service
        self._body = body
        self._history = translation.history
        self._blocks = blocks
        self._is_stored = body.store and service.responses.is_enabled
        self._key = Key(caller, blocks.generation.id.replace("chatcmpl-", "resp_"))
        if self._key in service.responses:  # the id comes from X-Request-Id, which a client may send twice
            self._key = Key(caller, f"{self._key.id}-{uuid.uuid4().hex}")
        head = echo | {"id": self._key.id, "store": self._is_stored}
        self.writer = ResponseWriter(head, blocks, translation.toolbox)
        self.event_log = EventLog() if body.background and body.stream else None
        task = asyncio.current_task()
        assert task
        self._running = Running(self._describe, task, body.background, self.event_log)
        if self._is_stored:
            service.responses.start(self._key, self._running)

    @classmethod
    async def start(cls, service: Service, caller: bytes, body: ResponsesRequest) -> "Run":
        earlier = None
        if body.previous_response_id:
            earlier = _history_of(service, Key(caller, body.previous_response_id))
            body_bytes.set(body_bytes.get() + len(earlier))  # the work from here on grows with both
        translation = await off_loop(functools.partial(translate, body, earlier), body_bytes.get())
        echo = await off_loop(body.echo, body_bytes.get())
        if body.truncation == "auto":
            await fit_to_context(service, translation.chat)
            # Or a conversation that goes on for ever would also grow for ever.
            num_instructions = 1 if body.instructions else 0
            translation.history.messages = translation.chat.messages[num_instructions:]
        blocks = await Blocks.start(service, translation.chat)
        return cls(service, caller, body, translation, blocks, echo)

    async def whole_response(self) -> Json:
        await self._blocks.wait_until_finished()
        response, stored = await self._ending()
        self._keep(stored)
        return response

    async def events(self) -> AsyncIterator[list[bytes]]:
        async for events in self.writer.events_until_finished():
            yield self._logged(events)
        response, stored = await self._ending()
        last_event = self._logged(self.writer.last_event(response))
        self._keep(stored)  # first, because a client may name the response as soon as it has it
        yield last_event

    def fail(self, error: Json) -> list[bytes]:
        """Return the event that tells of the error."""
        response = self.writer.failed(error)
        last_event = self._logged(self.writer.last_event(response))
        self._keep(self._to_stored(response, history=None))
        return last_event

    async def finish_in_background(self) -> None:
        try:
            if self._body.stream:
                async for _ in self.events():
                    pass
            else:
                await self.whole_response()
        except asyncio.CancelledError:
            self._keep(self._to_stored(self.writer.without_output("cancelled"), history=None))
            raise
        except Exception as error:
            self.fail(error_body(error))
        finally:
            if self.event_log:
                self.event_log.close()

    def _describe(self) -> Json:
        has_begun = self._blocks.generation.requests[0].metrics.first_token_time is not None
        return self.writer.without_output("in_progress" if has_begun else "queued")

    def _logged(self, events: list[bytes]) -> list[bytes]:
        if self.event_log:
            self.event_log.add(events)
        return events

    async def _ending(self) -> tuple[Json, Finished | None]:
        """Return the finished response, and what to store of it."""
        response = await self._blocks.ending(self.writer.finished)
        num_bytes = body_bytes.get() + len(self._blocks.token_ids) * TOKEN_BYTES
        return await off_loop(functools.partial(self._write_ending, response), num_bytes)

    def _write_ending(self, response: Json) -> tuple[Json, Finished | None]:
        response |= metrics_field(self._service, self._blocks.generation)
        if self._body.enable_response_messages:
            response |= self.writer.raw_messages(self._service.frontend.require_tokenizer())
        if not self._is_stored:
            return response, None
        self._history.add_output(response["output"])
        return response, self._to_stored(response, self._history.to_json())

    def _to_stored(self, response: Json, history: bytes | None) -> Finished:
        return Finished(response["status"], encode(response), history, self._body.background, self.event_log)

    def _keep(self, stored: Finished | None) -> None:
        if stored:
            self._service.responses.finish(self._key, self._running, stored)


async def start_in_background(service: Service, caller: bytes, body: ResponsesRequest) -> Run:
    """Return once the request is queued, in a task that goes on after the client has left."""
    if not body.store:
        raise InvalidRequestError("background can only be used when `store` is true. Leave one out.", "background")
    if not service.responses.is_enabled:
        raise InvalidRequestError("background needs a store. Raise --responses-store-bytes from 0.", "background")
    started: asyncio.Future[Run] = asyncio.get_running_loop().create_future()

    async def work() -> None:
        try:
            run = await Run.start(service, caller, body)
        except Exception as error:
            if not started.cancelled():
                started.set_exception(error)
            return
        if not started.cancelled():
            started.set_result(run)
            await run.finish_in_background()

    task = asyncio.create_task(work())
    try:
        return await started
    except asyncio.CancelledError:  # the client will never learn the response's id
        task.cancel()
        raise


def _history_of(service: Service, key: Key) -> bytes:
    previous = service.responses.find(key, "previous_response_id")
    if isinstance(previous, Running):
        raise InvalidRequestError("The previous response is still running. Wait until it ends.", "previous_response_id")
    if previous.history is None:
        message = f"The previous response has the status {previous.status}. Go on from the one before it."
        raise InvalidRequestError(message, "previous_response_id")
    return previous.history
