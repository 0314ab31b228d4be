"""Keeps the text of a message from being tokenized as the special tokens that it spells."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tokenmill.text.tokens.tokenizer import Tokenizer

# A token's text, or as much of it as ends a text. A template may trim that text, and write the next right after it.
_TOKEN_LIKE = re.compile(r"(<\|?)([^<>\s]{0,40}+(?:>|\s*\Z))")


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._beginnings = {text[:length] for text in tokens for length in range(1, len(text) + 1)}

    @classmethod
    def of_all_special_tokens(cls, tokenizer: Tokenizer) -> "Escaper":
        # Other added tokens, such as Gemma's tags of HTML, are the way in which the model reads that text.
        added = tokenizer.added_tokens
        return cls(text for token_id, text in added.items() if token_id in tokenizer.special_ids or "|" in text)

    def escape(self, value: Any, add_seam: Callable[[], str], kept: Collection[str] = ()) -> Any:
        """Return a copy with a seam inside each such token, in strings and keys at any depth, unless it is `kept`."""

        def with_seam(found: re.Match[str]) -> str:
            text = found[0]
            if text.rstrip() not in self._beginnings or text in kept:
                return text
            # The words of gpt-oss's tokenizer end at both places anyway, so the seam changes no other token.
            return found[1] + add_seam() + found[2] if text.endswith(">") else text + add_seam()

        def escaped(value: Any) -> Any:
            if isinstance(value, str):
                return _TOKEN_LIKE.sub(with_seam, value)
            if isinstance(value, Mapping):
                return {escaped(key): escaped(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [escaped(item) for item in value]
            return value

        return escaped(value)
