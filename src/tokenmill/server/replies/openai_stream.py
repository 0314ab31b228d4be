"""The envelope that OpenAI's completions and chat completions share."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import Response

from tokenmill.server.fields import SamplingFields
from tokenmill.server.generation import Generation, Piece
from tokenmill.server.replies.timings import metrics_field
from tokenmill.server.service import Service
from tokenmill.web.encoding import LongArray
from tokenmill.web.wire import DONE, Json, event, event_pieces, stream_response


def envelope(generation: Generation, kind: str) -> Json:
    return {"id": generation.id, "object": kind, "created": generation.created, "model": generation.model}


async def whole_choices(
    body: SamplingFields, generation: Generation, write_choice: Callable[[Piece], Json]
) -> LongArray:
    def write(pieces: list[Piece]) -> dict[int, LongArray]:
        return {piece.index: LongArray.of([write_choice(piece)]) for piece in pieces}

    choices: dict[int, LongArray] = {}
    async for written in generation.written(write, body.shows_prompt()):
        choices |= written
    return LongArray.joined(choices[index] for index in sorted(choices))


async def whole_reply(
    service: Service, body: SamplingFields, generation: Generation, kind: str, write_choice: Callable[[Piece], Json]
) -> Json:
    return envelope(generation, kind) | {
        "choices": await whole_choices(body, generation, write_choice),
        "usage": generation.usage(),
        "kv_transfer_params": generation.requests[0].hand_off,
        "service_tier": None,
        "system_fingerprint": None,
        **metrics_field(service, generation),
    }


def streamed_reply(
    service: Service, body: SamplingFields, generation: Generation, head: Json, chunks_of: Callable[[Piece], list[Json]]
) -> Response:
    """Stream each chunk after the fields of `head`, with usage as the request asks."""
    if hand_off := generation.requests[0].hand_off:
        head = head | {"kv_transfer_params": hand_off}
    is_forced = service.args.enable_force_include_usage
    has_usage = is_forced or body.stream_options.include_usage
    is_continuous = is_forced or (has_usage and body.stream_options.continuous_usage_stats)
    first_content_time: float | None = None

    def write(pieces: list[Piece]) -> list[bytes]:
        nonlocal first_content_time
        chunks = [chunk for piece in pieces for chunk in chunks_of(piece)]
        if first_content_time is None and any(_delta_of(chunk).get("content") for chunk in chunks):
            times = pieces[0].request.metrics
            first_content_time = times.first_token_time if pieces[0].is_first else times.last_token_time
        if is_continuous:
            usage = generation.usage()
            for chunk in chunks:
                chunk["usage"] = _before_any_token(usage) if "role" in _delta_of(chunk) else usage
        return [data for chunk in chunks for data in event_pieces(head | chunk)]

    async def events() -> AsyncIterator[list[bytes]]:
        async for written in generation.written(write, body.shows_prompt()):
            yield written
        if has_usage:
            metrics = metrics_field(service, generation, first_content_time)
            if figures := metrics.get("metrics"):  # vLLM's streams leave out what was not measured
                metrics = {"metrics": {name: value for name, value in figures.items() if value is not None}}
            yield event_pieces(head | {"choices": [], "usage": generation.usage()} | metrics)

    return stream_response(events(), on_error=event, end=DONE)


def _delta_of(chunk: Json) -> Json:
    """Return what a chunk adds to its choice, in a chat's terms."""
    [choice] = chunk["choices"]
    return choice["delta"] if "delta" in choice else {"content": choice.get("text")}


def _before_any_token(usage: Json) -> Json:
    """The role is sent together with the first token, but does not hold it."""
    of_prompt = {name: value for name, value in usage.items() if name.startswith("prompt_")}
    return of_prompt | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
