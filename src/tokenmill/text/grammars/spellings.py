"""Writes fixed text into a grammar. A marker in it may be its token, which no text in a grammar would match."""

import re
from collections.abc import Mapping

from tokenmill.text.grammars.argument_rules import literal


class Spellings:
    def __init__(self, marker_ids: Mapping[str, int], is_reserved: bool = False) -> None:
        """With `is_reserved`, a marker that has a token cannot be spelt out."""
        self._marker_ids = marker_ids
        self._is_reserved = is_reserved
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._markers = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def of(self, text: str) -> str:
        """Return the ways to write a text."""
        pieces = []
        position = 0
        for found in self._markers.finditer(text):
            token = f"<[{self._marker_ids[found[0]]}]>"
            if found.start() > position:
                pieces.append(literal(text[position : found.start()]))
            pieces.append(token if self._is_reserved else f"({literal(found[0])} | {token})")
            position = found.end()
        if text[position:] or not pieces:
            pieces.append(literal(text[position:]))
        return " ".join(pieces)

    def from_token(self, text: str) -> tuple[str, str] | None:
        """Return the text before the first marker, and the ways to go on from that marker's token, if there is one.

        Free text has no end of its own. So the text that ends it must be in the same terminal, which holds no token.
        """
        found = self._markers.search(text)
        if found is None:
            return None
        token = f"<[{self._marker_ids[found[0]]}]>"
        rest = text[found.end() :]
        return text[: found.start()], f"{token} {self.of(rest)}" if rest else token

    def after_tokens(self, text: str) -> tuple[str, str]:
        """Return the ways to write a text up to the end of its last marker, and the text after that."""
        end = max((found.end() for found in self._markers.finditer(text)), default=0)
        return self.of(text[:end]) if end else "", text[end:]
