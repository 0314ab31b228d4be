"""What the proxy reads and changes in JSON bodies."""

import json
from typing import NamedTuple

from tokenmill.web.wire import Json, encode

TRANSFER = "kv_transfer_params"
HAND_OFF_PATHS = ("/v1/completions", "/v1/chat/completions", "/generate")

# Asks a prefill server to keep the prompt's blocks for a decode server.
_HAND_OFF_REQUEST = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_PREFILL_OVERRIDES: dict[str, Json] = {
    **{path: {"max_tokens": 1, TRANSFER: _HAND_OFF_REQUEST} for path in HAND_OFF_PATHS},
    "/v1/messages": {"max_tokens": 1},
    "/v1/responses": {"max_output_tokens": 1},
}
# These shape only the output. With one token, they would be refused or be work for nothing.
_OUTPUT_FIELDS = {
    "n", "best_of", "use_beam_search", "length_penalty", "early_stopping", "min_tokens", "max_completion_tokens",
    "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo", "return_token_ids", "stream_options",
    "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "guided_whitespace_pattern",
}  # fmt: skip
_PROMPT_FIELDS = ("tools", "system", "instructions", "prompt_embeds", "prompt", "messages", "input")


class CacheKey(NamedTuple):
    """What decides whether two requests could share a server's cached blocks."""

    namespace: bytes  # the model and the cache salt
    prompt: bytes  # as JSON, since the proxy has no tokenizer


def read(body: str | bytes) -> Json:
    """Return the fields of a JSON object. Anything else has none, and is for a server to refuse."""
    try:
        # The servers' parser. With a stricter one, a field could pass unseen in a body that has a NaN.
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def write(fields: Json) -> bytes:
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def for_prefill(path: str, fields: Json) -> bytes | None:
    """Return a request that computes the same prompt and one token, if the route generates."""
    if not fields or path not in _PREFILL_OVERRIDES:
        return None
    kept = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
    return write(kept | {"stream": False} | _PREFILL_OVERRIDES[path])


def cache_key(fields: Json) -> CacheKey:
    return CacheKey(
        namespace=encode([fields.get("model"), fields.get("cache_salt")]),
        prompt=b"".join(encode(fields[name]) for name in _PROMPT_FIELDS if name in fields),
    )
