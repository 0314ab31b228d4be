"""The replies of `chat --url`, which come from a running server."""

import argparse
import asyncio

import msgspec

from tokenmill.cli import client, replies, shared
from tokenmill.core.errors import ConfigError, InvalidRequestError, RequestFailedError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.text.chat.messages import Message
from tokenmill.text.parsers.parts import Content, Reasoning

_DEFAULT_URL = "http://localhost:8000"


class RemoteModel:
    def __init__(self, args: argparse.Namespace) -> None:
        unused = shared.engine_defaults("model", "seed") | {"chat_template": None}
        shared.refuse_flags(args, unused, "a running server. Give it to the server, or name a MODEL without --url")
        names = (*replies.SAMPLING_FLAGS, "stop", "seed")
        self._sampling = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
        SamplingParams(**self._sampling)  # checked before the first turn
        self._root_url = client.root_url("--url", _DEFAULT_URL if args.url is None else args.url)
        self._headers = client.request_headers(args.api_key)
        self._model = asyncio.run(client.find_model(self._root_url, self._headers, _model_name(args), "--url"))
        self.finish_reason: str | None = None

    def show(self, prompt: list[Message]) -> str:
        """Print the reply as it comes, and return it. Ctrl+C hangs up, which stops the server's work too."""
        body = {"model": self._model.id, "messages": prompt, "stream": True, **self._sampling}
        try:
            encoded = msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise InvalidRequestError("The message is not UTF-8 text. Check the terminal's encoding.") from None
        reply = _PrintedReply()
        try:
            asyncio.run(self._stream(encoded, reply))
        except RequestFailedError as error:
            if error.is_callers_fault:
                raise InvalidRequestError(str(error)) from None
            raise
        if reply.finish_reason is None:
            raise RequestFailedError("The stream ended before the reply did.")
        print()
        self.finish_reason = reply.finish_reason
        return reply.printer.answer

    async def _stream(self, body: bytes, reply: "_PrintedReply") -> None:
        async with client.open_session(self._headers) as session:
            await client.post(session, self._root_url + client.CHAT, body, reply.add_event)


def _model_name(args: argparse.Namespace) -> str | None:
    names = {args.model, args.model_name, args.remote_model} - {None}
    if len(names) > 1:
        raise ConfigError("Name one model, or none for the server's first.")
    return names.pop() if names else args.configured_model


class _PrintedReply:
    def __init__(self) -> None:
        self.printer = replies.Printer()
        self.finish_reason: str | None = None

    def add_event(self, event: bytes, now: float) -> None:
        chunk = client.read_chunk(event)
        if chunk is None or not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta:
            if reasoning := delta.reasoning or delta.reasoning_content:
                self.printer.write(Reasoning(reasoning))
            if delta.content:
                self.printer.write(Content(delta.content))
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            self.printer.end_reasoning()
