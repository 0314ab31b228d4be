"""What the proxy reads and changes in JSON bodies. Values stay as bytes, so a large prompt is never rebuilt."""

import json

import msgspec

Fields = dict[str, bytes]

TRANSFER = "kv_transfer_params"
HAND_OFF_PATHS = ("/v1/completions", "/v1/chat/completions", "/generate")

_REMOTE = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
_ASK = json.dumps({"do_remote_decode": True, "do_remote_prefill": False} | _REMOTE).encode()
_FOR_PREFILL: dict[str, Fields] = {path: {"max_tokens": b"1", TRANSFER: _ASK} for path in HAND_OFF_PATHS}
_FOR_PREFILL |= {"/v1/messages": {"max_tokens": b"1"}, "/v1/responses": {"max_output_tokens": b"1"}}
# These shape only the output. With one token, they would be refused or be work for nothing.
_OUTPUT_FIELDS = {
    "n", "best_of", "use_beam_search", "length_penalty", "early_stopping", "min_tokens", "max_completion_tokens",
    "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo", "return_token_ids", "stream_options",
    "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "guided_whitespace_pattern",
}  # fmt: skip
_PROMPT_FIELDS = ("tools", "system", "instructions", "prompt_embeds", "prompt", "messages", "input")


def read(body: bytes) -> Fields:
    """Return the fields of a JSON object. Anything else has none, and is for a server to refuse."""
    try:
        return {name: bytes(raw) for name, raw in msgspec.json.decode(body, type=dict[str, msgspec.Raw]).items()}
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:  # servers also accept NaN, lone surrogates and UTF-16, so a field could hide in those
        return {name: json.dumps(value).encode() for name, value in json.loads(body).items()}
    except (ValueError, AttributeError, RecursionError):
        return {}


def write(fields: Fields) -> bytes:
    return b"{%b}" % b",".join(b"%b:%b" % (json.dumps(name).encode(), value) for name, value in fields.items())


def for_prefill(path: str, fields: Fields) -> bytes | None:
    """Return a request that computes the same prompt and one token, if the route generates."""
    if not fields or path not in _FOR_PREFILL:
        return None
    kept = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
    return write(kept | {"stream": b"false"} | _FOR_PREFILL[path])


def prefix(fields: Fields) -> tuple[tuple[bytes | None, ...], bytes]:
    """Return what separates caches, and the prompt as it was written: the proxy has no tokenizer."""
    return (fields.get("model"), fields.get("cache_salt")), b"".join(fields.get(name, b"") for name in _PROMPT_FIELDS)
