"""The envelope that OpenAI's completions and chat completions share."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import Response

from tokenmill.server.fields import SamplingFields
from tokenmill.server.generation import Generation, Piece
from tokenmill.server.service import Service
from tokenmill.web.encoding import LongArray
from tokenmill.web.wire import DONE, Json, event, event_pieces, stream_response


def envelope(generation: Generation, kind: str) -> Json:
    return {"id": generation.id, "object": kind, "created": generation.created, "model": generation.model}


async def whole_reply(
    body: SamplingFields, generation: Generation, kind: str, write_choice: Callable[[Piece], Json]
) -> Json:
    def write(pieces: list[Piece]) -> dict[int, LongArray]:
        return {piece.index: LongArray.of([write_choice(piece)]) for piece in pieces}

    choices: dict[int, LongArray] = {}
    async for written in generation.written(write, body.shows_prompt()):
        choices |= written
    return envelope(generation, kind) | {
        "choices": LongArray.joined(choices[index] for index in sorted(choices)),
        "usage": generation.usage(),
        "kv_transfer_params": generation.requests[0].hand_off,
        "service_tier": None,
        "system_fingerprint": None,
    }


def streamed_reply(
    service: Service, body: SamplingFields, generation: Generation, kind: str, chunks_of: Callable[[Piece], list[Json]]
) -> Response:
    """Stream each chunk in its envelope, with usage as the request asks."""
    head = envelope(generation, kind)
    if hand_off := generation.requests[0].hand_off:
        head["kv_transfer_params"] = hand_off
    has_usage = body.stream_options.include_usage or service.args.enable_force_include_usage
    is_continuous = has_usage and body.stream_options.continuous_usage_stats

    def write(pieces: list[Piece]) -> list[bytes]:
        chunks = [chunk for piece in pieces for chunk in chunks_of(piece)]
        common = head | {"usage": generation.usage()} if is_continuous else head
        return [data for chunk in chunks for data in event_pieces(common | chunk)]

    async def events() -> AsyncIterator[list[bytes]]:
        async for written in generation.written(write, body.shows_prompt()):
            yield written
        if has_usage:
            yield event_pieces(head | {"choices": [], "usage": generation.usage()})

    return stream_response(events(), on_error=event, end=DONE)
