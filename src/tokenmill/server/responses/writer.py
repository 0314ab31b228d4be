"""Writes a conversation's reply as a response object, or as a stream of numbered events."""

import functools
import itertools
from collections.abc import AsyncIterator

from tokenmill.server.replies.content_blocks import Blocks, Change
from tokenmill.server.responses.output import change_events, output_item
from tokenmill.server.responses.tools import Toolbox
from tokenmill.text.tokens.tokenizer import Tokenizer
from tokenmill.web.encoding import LongArray, LongString
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, event_pieces


class ResponseWriter:
    def __init__(self, head: Json, blocks: Blocks, toolbox: Toolbox) -> None:
        """`head` has the response's id, and the fields that repeat the request."""
        self._blocks = blocks
        self._generation = blocks.generation
        self._toolbox = toolbox
        self._sequence_numbers = itertools.count()
        self._head: Json = head | {
            "object": "response",
            "model": self._generation.model,
            "created_at": self._generation.created,
            "output": [],
            "error": None,
        }

    def without_output(self, status: str) -> Json:
        return self._head | {"status": status}

    def failed(self, error_body: Json) -> Json:
        error = {"code": "server_error", "message": error_body["error"]["message"]}
        return self.without_output("failed") | {"error": error}

    def finished(self, extras: Json) -> Json:
        blocks = self._blocks
        counts = self._generation.usage()
        is_incomplete = blocks.is_cut_short or any(block.is_cut_off for block in blocks.all)
        is_too_long = blocks.finish_reason == "length"  # the protocol has no name for the other reasons
        ending = {
            "status": "incomplete" if is_incomplete else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_too_long else None,
            "output": [output_item(block, self._toolbox) for block in blocks.all],
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._generation.num_reasoning_tokens},
                "total_tokens": counts["total_tokens"],
            },
        }
        return self._head | extras | ending

    def raw_messages(self, tokenizer: Tokenizer) -> Json:
        """Return the prompt and the reply as the model saw them, for `enable_response_messages`."""
        return {
            "input_messages": [_raw_message(self._generation.requests[0].text_token_ids, tokenizer)],
            "output_messages": [_raw_message(self._blocks.token_ids, tokenizer)],
        }

    async def events_until_finished(self) -> AsyncIterator[list[bytes]]:
        """Yield all events but the last."""
        first_status = "queued" if self._head["background"] else "in_progress"
        for name, status in (("created", first_status), ("in_progress", "in_progress")):
            write = functools.partial(self._event, name, {"response": self.without_output(status)})
            yield await off_loop(write, body_bytes.get())
        async for events in self._blocks.written(self._change_events):
            yield events

    def last_event(self, response: Json) -> list[bytes]:
        return self._event(response["status"], {"response": response})

    def _change_events(self, change: Change) -> list[bytes]:
        return [data for name, fields in change_events(change, self._toolbox) for data in self._event(name, fields)]

    def _event(self, name: str, fields: Json) -> list[bytes]:
        event_type = f"response.{name}"
        number = next(self._sequence_numbers)
        return event_pieces({"type": event_type, "sequence_number": number, **fields}, event_type)


def _raw_message(token_ids: list[int], tokenizer: Tokenizer) -> Json:
    text = LongString.of(tokenizer.decode_in_runs(token_ids))
    return {"type": "raw_message_tokens", "message": text, "tokens": LongArray.of(token_ids, run_length=4096)}
