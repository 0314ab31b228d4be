"""Tells a marker's token from the same characters in ordinary tokens, which a model writes when it quotes one."""

from collections.abc import Container

# Every reserved marker starts with "<". No decoded text holds half a character, so one can stand in for the others.
_MASK = "\udc3c"


def mask_spelt(text: str, start: int, marker_starts: Container[int]) -> str:
    """Leave only the real markers for a parser to find. `start` is the text's offset in its reply."""
    masked, *pieces = text.split("<")
    for piece in pieces:
        is_marker = start + len(masked) in marker_starts
        masked += ("<" if is_marker else _MASK) + piece
    return masked


def unmask(text: str) -> str:
    return text.replace(_MASK, "<")
