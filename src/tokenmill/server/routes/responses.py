"""/v1/responses: creates, retrieves, cancels and deletes responses."""

import asyncio
from typing import Annotated

import fastapi
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.server.responses.event_log import EventLog
from tokenmill.server.responses.request import ResponsesRequest
from tokenmill.server.responses.run import Run, start_in_background
from tokenmill.server.responses.store import Finished, Key, Running
from tokenmill.server.routing import TheService, make_router
from tokenmill.web.guard import CALLER
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import event, json_response, stream_response

router = make_router()


async def _caller(request: fastapi.Request) -> bytes:
    return request.scope[CALLER]


Caller = Annotated[bytes, fastapi.Depends(_caller)]


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: TheService, caller: Caller) -> Response:
    if body.background:
        run = await start_in_background(service, caller, body)
        if run.event_log:
            return _follow(run.event_log, start=0)
        return await off_loop(lambda: json_response(run.writer.without_output("queued")), body_bytes.get())
    run = await Run.start(service, caller, body)
    if body.stream:
        return stream_response(run.events(), on_error=lambda error: b"".join(run.fail(error)))
    return json_response(await run.whole_response())


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str,
    service: TheService,
    caller: Caller,
    stream: bool = False,
    starting_after: Annotated[int, fastapi.Query(ge=-1)] = -1,
) -> Response:
    found = service.responses.find(Key(caller, response_id), "response_id")
    if not stream:
        return _as_it_stands(found)
    if found.events is None:
        message = "Only a response that was created with background and stream has events to send. Leave stream out."
        raise InvalidRequestError(message, "stream")
    return _follow(found.events, start=starting_after + 1)


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(response_id: str, service: TheService, caller: Caller) -> Response:
    key = Key(caller, response_id)
    found = service.responses.find(key, "response_id")
    if not found.is_background:
        raise InvalidRequestError("Cannot cancel a synchronous response. Close its connection instead.", "response_id")
    if isinstance(found, Running):
        found.task.cancel()
        await asyncio.wait([found.task])
        found = service.responses.find(key, "response_id")
    elif found.status != "cancelled":
        raise InvalidRequestError(f"Cannot cancel a response that has ended as {found.status}.", "response_id")
    return _as_it_stands(found)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, service: TheService, caller: Caller) -> Response:
    key = Key(caller, response_id)
    found = service.responses.find(key, "response_id")
    service.responses.delete(key)
    if isinstance(found, Running) and found.is_background:  # any other still has a client that waits for it
        found.task.cancel()
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _as_it_stands(found: Running | Finished) -> Response:
    if isinstance(found, Running):
        return json_response(found.describe())
    return Response(found.response, media_type="application/json")


def _follow(events: EventLog, start: int) -> Response:
    return stream_response(events.follow(start), on_error=lambda error: event({"type": "error"} | error, "error"))
