"""Reads a request's prompt without a tokenizer, in such a way that a conversation's next turn starts with this one.

Only the texts count. Clients change the rest between turns: the order of keys, white space and escapes, a string that
becomes a list of parts, and the marks that say what to cache.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenmill.proxy import bodies
from tokenmill.proxy.prefixes import Prompt
from tokenmill.web.billing_header import without_billing_header

_PROMPT_FIELDS = ("tools", "system", "instructions", "prompt_embeds", "prompt", "token_ids", "messages", "input")
_UNREAD_KEYS = {"type", "role", "id", "status", "cache_control"}
_TOKEN_IDS = re.compile(rb"[\[\s]+\d")


def read_prompt(fields: bodies.Fields) -> Prompt:
    """Requests can share cached blocks only if they have the same model and cache salt."""
    namespace = tuple(_flatten(name, fields.get(name, b"null")) for name in ("model", "cache_salt"))
    if token_ids := bodies.read(fields.get(bodies.TRANSFER, b"").decode()).get("prompt_token_ids"):
        return Prompt(namespace, _flatten("token_ids", token_ids))
    return Prompt(namespace, b"".join(_flatten(name, fields[name]) for name in _PROMPT_FIELDS if name in fields))


def _flatten(name: str, value: bytes) -> bytes:
    if _TOKEN_IDS.match(value):  # there may be millions, so they are not parsed
        return value.translate(None, b"[] \t\r\n") + b","
    # A message must match in full, but a plain prompt may go on in the middle of a word.
    ending = "" if name == "prompt" else "\0"
    texts = map(without_billing_header, _texts(bodies.without_numbers(value)))  # as the servers see them
    return b"".join((text + ending).encode(errors="surrogatepass") for text in texts if text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _UNREAD_KEYS):
            yield from _texts(value[key])
