"""The envelope that OpenAI's completions and chat completions share."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from tokenmill.server.fields import SamplingFields
from tokenmill.server.service import Generation, Service
from tokenmill.web.wire import DONE, Json, event, stream_response


def envelope(generation: Generation, kind: str) -> Json:
    head = {"id": generation.id, "object": kind, "created": generation.created, "model": generation.model}
    if hand_off := generation.requests[0].hand_off:
        head["kv_transfer_params"] = hand_off
    return head


def stream_chunks(
    service: Service, body: SamplingFields, generation: Generation, kind: str, batches: AsyncIterator[list[Json]]
) -> Response:
    """Stream each chunk in its envelope, with usage as the request asks. A batch of chunks is one write."""
    head = envelope(generation, kind)
    has_usage = body.stream_options.include_usage or service.args.enable_force_include_usage
    is_continuous = has_usage and body.stream_options.continuous_usage_stats

    async def events() -> AsyncIterator[bytes]:
        async for chunks in batches:
            common = head | {"usage": generation.usage()} if is_continuous else head
            if chunks:
                yield b"".join([event(common | chunk) for chunk in chunks])
        if has_usage:
            yield event(head | {"choices": [], "usage": generation.usage()})

    return stream_response(events(), on_error=event, end=DONE)
