"""Finds where each token of a prompt stands in its text."""

from tokenmill.text.tokens.detokenizer import Detokenizer
from tokenmill.text.tokens.tokenizer import Tokenizer

_MAX_SKIP = 16  # characters that a tokenizer may have dropped or rewritten before a token


def text_offsets(tokenizer: Tokenizer, token_ids: list[int], text: str) -> list[int]:
    """A token that cannot be found, because the tokenizer has normalised its text, takes no room."""
    detokenizer = Detokenizer(tokenizer, frozenset(), spaces_between_special_tokens=True)
    offsets = []
    position = 0
    for token_id in token_ids:
        piece = detokenizer.add(token_id)
        start = position
        if not text.startswith(piece, position):
            piece = piece.lstrip()  # many tokenizers put a space before a text, or after a special token
            start = text.find(piece, position, position + _MAX_SKIP + len(piece))
        if start < 0:
            offsets.append(position)
        else:
            offsets.append(start)
            position = start + len(piece)
    return offsets
