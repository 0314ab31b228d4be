"""Turns a stream of tokens into a stream of text."""

import copy
from typing import Self

from tokenmill.text.tokens.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_PENDING_TOKENS = 64
_MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    """Decodes a short window that ends in the newest token, and releases only whole characters."""

    def __init__(self, tokenizer: Tokenizer, skipped_ids: frozenset[int], spaces_between_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped_ids
        self._joins_added_tokens = not spaces_between_special_tokens
        self._restart(tokenizer.lead_in)

    def add(self, token_id: int) -> str:
        """Return the text that this token completes."""
        if token_id in self._skipped:
            return ""
        added = self._tokenizer.added_tokens
        if self._joins_added_tokens and token_id in added and self._window and self._window[-1] in added:
            self._restart([token_id])
            return added[token_id]

        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        if len(whole) == len(text):
            new = text[self._num_released :]
            # A token that only ends a character is no context: its bytes would spoil those that follow.
            stands_alone = len(self._window) == self._num_context + 1
            self._restart([token_id] if stands_alone else self._tokenizer.lead_in)
        elif len(self._window) - self._num_context > _MAX_PENDING_TOKENS:
            # These bytes never become characters. Only the last few still can.
            new = text[self._num_released : -1]
            self._restart(self._window[-_MAX_CHARACTER_TOKENS:])
            self._num_released -= 1
        else:
            new = whole[self._num_released :]
            self._num_released += len(new)
        return new

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._window = list(self._window)
        return fork

    def flush(self) -> str:
        """Return what was held back in the hope that it would become a character."""
        rest = self._tokenizer.decode(self._window)[self._num_released :]
        self._num_released += len(rest)
        return rest

    def _restart(self, context: list[int]) -> None:
        """Start a new window with tokens whose text counts as released."""
        self._window = list(context)
        self._num_context = len(context)
        self._num_released = len(self._tokenizer.decode(context))  # characters of the window's text
