"""POST /generate, the route of vLLM's old demonstration server."""

from collections.abc import AsyncIterator

from starlette.responses import Response

from tokenmill.server.completion import CompletionRequest, start_completion
from tokenmill.server.generation import Piece
from tokenmill.server.routing import TheService, make_router
from tokenmill.web.encoding import LongArray, encode, encode_in_pieces
from tokenmill.web.off_loop import off_loop
from tokenmill.web.wire import json_response, stream_response

router = make_router()

_TOKEN_BYTES = 8


@router.post("/generate")
async def generate(body: CompletionRequest, service: TheService) -> Response:
    """Return each prompt followed by its output. A stream repeats all the text so far."""
    body.echo = False
    generation = await start_completion(service, body)
    requests = generation.requests
    prompt_bytes = generation.usage()["prompt_tokens"] * _TOKEN_BYTES
    prompts = await off_loop(lambda: [request.echo_text() for request in requests], prompt_bytes)
    texts = [prompt for prompt in prompts for _ in range(body.n)]

    def extend(pieces: list[Piece]) -> None:
        for piece in pieces:
            texts[piece.index] += piece.new.text

    async def write_texts() -> LongArray:
        return await off_loop(lambda: LongArray.of(texts, run_length=16), sum(map(len, texts)))

    if not body.stream:
        async for _ in generation.written(extend, shows_prompt=True):
            pass
        return json_response({"text": await write_texts()})
    delimiter = b"\0" if service.args.generate_delimiter == "nul" else b"\n"

    async def states() -> AsyncIterator[list[bytes]]:
        async for _ in generation.written(extend, shows_prompt=True):
            yield [*encode_in_pieces({"text": await write_texts()}), delimiter]

    return stream_response(states(), lambda error: encode(error) + delimiter, media_type="application/octet-stream")
