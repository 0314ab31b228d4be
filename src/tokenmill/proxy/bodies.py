"""What the proxy reads and changes in JSON bodies. Values stay as written, so a large prompt is never rebuilt."""

import json
import re
from collections.abc import Iterator
from typing import Any

Fields = dict[str, bytes]  # each value as JSON

TRANSFER = "kv_transfer_params"
HAND_OFF_PATHS = ("/v1/completions", "/v1/chat/completions", "/generate", "/inference/v1/generate")

# Asks a prefill server to keep the prompt's blocks for a decode server.
_HAND_OFF_REQUEST = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_ENCODED_HAND_OFF_REQUEST = json.dumps(_HAND_OFF_REQUEST).encode()
_PREFILL_OVERRIDES: dict[str, Fields] = {
    "/v1/completions": {"max_tokens": b"1"},
    "/v1/chat/completions": {"max_tokens": b"1"},
    "/generate": {"max_tokens": b"1"},
    "/inference/v1/generate": {"sampling_params": b'{"max_tokens": 1}'},
    "/v1/messages": {"max_tokens": b"1"},
    "/v1/responses": {"max_output_tokens": b"1", "store": b"false", "background": b"false"},
}
# These shape only the output. With one token, they would be refused or be work for nothing.
_OUTPUT_FIELDS = {
    "n", "best_of", "use_beam_search", "length_penalty", "early_stopping", "min_tokens", "max_completion_tokens",
    "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo", "return_token_ids", "stream_options",
    "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "guided_whitespace_pattern", "include", "enable_response_messages", "parse_context",
}  # fmt: skip

# The servers' parser: with a stricter one, a field could pass unseen in a body that has a NaN. It only has to find
# where values end, so it converts no numbers. Other threads can run while it is in these functions.
_DECODER = json.JSONDecoder(parse_float=lambda _: None, parse_int=lambda _: None)
_PUNCTUATION = re.compile(r"[ \t\r\n]*([{:,])[ \t\r\n]*")
_END_OF_OBJECT = re.compile(r"[ \t\r\n]*}[ \t\r\n]*")


def read(text: str) -> Fields:
    """Return the fields of a JSON object. Anything else has none, and is for a server to refuse."""
    try:
        return dict(_fields(text))
    except (ValueError, RecursionError):
        return {}


def write(fields: Fields) -> bytes:
    members = [json.dumps(name).encode() + b":" + value for name, value in fields.items()]
    return b"{%b}" % b",".join(members)


def without_peers(fields: Fields) -> Fields:
    """A client must not tell a server where to connect, so of its kv_transfer_params only the prompt's ids stay."""
    token_ids = read(fields[TRANSFER].decode()).get("prompt_token_ids")
    others = {name: value for name, value in fields.items() if name != TRANSFER}
    return others | {TRANSFER: write({"prompt_token_ids": token_ids})} if token_ids else others


def with_transfer(fields: Fields, transfer: bytes) -> Fields:
    """Add a JSON object's members to the request's kv_transfer_params."""
    members = [each.strip()[1:-1].strip() for each in (transfer, fields.get(TRANSFER, b"{}"))]
    return fields | {TRANSFER: b"{%b}" % b",".join(filter(None, members))}


def for_prefill(path: str, fields: Fields) -> bytes | None:
    """Return a request that computes the same prompt and one token, if the route generates."""
    if not fields or path not in _PREFILL_OVERRIDES:
        return None
    kept = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
    if path in HAND_OFF_PATHS:
        kept = with_transfer(kept, _ENCODED_HAND_OFF_REQUEST)
    return write(kept | {"stream": b"false"} | _PREFILL_OVERRIDES[path])


def without_numbers(value: bytes) -> Any:
    """Parse one of the fields, with None for each number."""
    return _DECODER.decode(value.decode())


def _fields(text: str) -> Iterator[tuple[str, bytes]]:
    position = _skip("{", text, 0)
    while text.startswith('"', position):
        name, position = _DECODER.raw_decode(text, position)
        start = _skip(":", text, position)
        _, end = _DECODER.raw_decode(text, start)
        yield name, text[start:end].encode()
        if _END_OF_OBJECT.fullmatch(text, end):
            return
        position = _skip(",", text, end)
    raise ValueError("expected a field's name")


def _skip(mark: str, text: str, position: int) -> int:
    """Return the position after `mark` and the white space around it."""
    found = _PUNCTUATION.match(text, position)
    if not found or found[1] != mark:
        raise ValueError(f"expected {mark}")
    return found.end()
