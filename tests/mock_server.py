"""An OpenAI-compatible server that records its requests, and fails on demand."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def text(piece, finish_reason=None):
    return {"choices": [{"text": piece, "finish_reason": finish_reason}], "usage": None}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def usage(num_input, num_output):
    return {"choices": [], "usage": {"prompt_tokens": num_input, "completion_tokens": num_output}}


class MockServer:
    """Counts a word as a token, and answers with as many tokens as it is asked for."""

    def __init__(self):
        self.bodies, self.models, self.api_key = [], ["first", "second"], None
        self.faults = {}  # by order of arrival: a response, or the bytes to stream (None drops the connection)
        self.tokens_per_chunk, self.max_tokens, self.reframe = 1, 10**6, lambda data: [data]
        self.barrier, self.num_open, self.max_open = None, 0, 0
        self.headers, self.profiling, self.num_unready = {}, [], 0

    async def profile(self, request):
        self.profiling.append((request.match_info["action"], len(self.bodies)))
        return web.Response()

    async def list_models(self, request):
        if self.num_unready:
            self.num_unready -= 1
            return web.Response(status=503)
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def complete(self, request):
        assert not self.api_key or request.headers["Authorization"] == f"Bearer {self.api_key}"
        body = await request.json()
        self.headers = request.headers
        pieces = self.faults.get(len(self.bodies), self.events(body))
        self.bodies.append(body)
        if isinstance(pieces, web.Response):
            return pieces
        self.num_open += 1
        self.max_open = max(self.max_open, self.num_open)
        if self.barrier:
            await asyncio.wait_for(self.barrier.wait(), 60)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):  # the client hangs up at an error
            for piece in pieces:
                if piece is None:
                    request.transport.close()
                    break
                await response.write(piece)
                await asyncio.sleep(0)
        self.num_open -= 1
        return response

    def events(self, body):
        is_chat, num_output = "messages" in body, min(body.get("max_tokens", 3), self.max_tokens)
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        chunks = [delta(role="assistant", content="")] if is_chat else []
        for start in range(0, num_output, self.tokens_per_chunk):
            piece = "" if start % 3 == 0 else "é"
            reason = "length" if start + self.tokens_per_chunk >= num_output else None
            chunks.append(delta(reason, content=piece) if is_chat else text(piece, reason))
        chunks.append(usage(len(prompt.split() if isinstance(prompt, str) else prompt), num_output))
        for data in [*map(event, chunks), b"data: [DONE]\n\n"]:
            yield from self.reframe(data)


@contextlib.contextmanager
def mock_server():
    mock, app, loop = MockServer(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", mock.list_models)
    app.router.add_post("/v1/completions", mock.complete)
    app.router.add_post("/v1/chat/completions", mock.complete)
    app.router.add_post("/{action}_profile", mock.profile)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    mock.port = runner.addresses[0][1]
    mock.url = f"http://127.0.0.1:{mock.port}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()
