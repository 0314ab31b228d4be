"""POST /generate, the route of vLLM's old demonstration server."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from tokenmill.server.routes.completions import CompletionRequest, start_completion
from tokenmill.server.routing import make_router
from tokenmill.server.service import TheService
from tokenmill.web.wire import Json, encode, json_response, stream_response

router = make_router()


@router.post("/generate")
async def generate(body: CompletionRequest, service: TheService) -> Response:
    """Return each prompt followed by its output. A stream repeats all the text so far."""
    body.echo = False
    generation = await start_completion(service, body)
    texts = [request.echo_text() for request in generation.requests for _ in range(body.n)]

    async def states() -> AsyncIterator[Json]:
        async for pieces in generation.pieces():
            for piece in pieces:
                texts[piece.index] += piece.new.text
            yield {"text": texts}

    if not body.stream:
        all_states = [state async for state in states()]
        return json_response(all_states[-1])
    delimiter = b"\0" if service.args.generate_delimiter == "nul" else b"\n"

    def write(content: Json) -> bytes:
        return encode(content) + delimiter

    chunks = (write(state) async for state in states())
    return stream_response(chunks, on_error=write, media_type="application/octet-stream")
