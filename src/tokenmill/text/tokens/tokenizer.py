"""A model's tokenizer."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.text.tokens import long_texts, tokenizer_files
from tokenmill.text.tokens.byte_letters import BYTE_OF_LETTER


class PairLayout(NamedTuple):
    """The tokens that a tokenizer adds to two texts, to make them one prompt."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # the second text is of another token type
    num_second_between: int  # of the tokens between the texts, the last ones that are of that type too


class Tokenizer:
    """The few things that the engine asks of a transformers tokenizer, which stays at hand as `hf`."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.added_tokens: dict[int, str] = {index: token.content for index, token in hf.added_tokens_decoder.items()}
        self.added_ids = {text: index for index, text in self.added_tokens.items()}
        flagged = {index for index, token in hf.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(flagged | set(hf.all_special_ids))
        # A copy, because transformers sets truncation and padding on its own whenever a caller asks for them.
        self._backend = copy.copy(getattr(hf, "backend_tokenizer", None))
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        # Some tokenizers drop the space that starts a text. Tokens are decoded after this word, to keep theirs.
        word = self._encode("a")
        self.lead_in = word[-1:]
        self.added_around = _tokens_around(word, self._encode("a", add_special_tokens=True))  # such as a BOS
        self._token_texts: dict[int, str] = {}
        self._skipped: dict[tuple[str, ...], frozenset[int]] = {}

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> "Tokenizer":
        tokenizer_files.check_present(folder)
        try:
            return cls(tokenizer_files.load(folder, trust_remote_code))
        except Exception as error:
            advice = tokenizer_files.advice(folder)
            raise ConfigError(f"The tokenizer in {folder} could not be loaded: {error}\n{advice}") from error

    def encode(self, text: str) -> list[int]:
        """Return a text's own tokens, without those that the tokenizer adds around them."""
        return [token_id for run in self.encode_in_runs(text) for token_id in run]

    def encode_in_runs(self, text: str) -> Iterator[list[int]]:
        """The same, a few thousand tokens at a time."""
        _check_unicode(text)
        return long_texts.encode_in_runs(self._encode, text)

    def encode_starts(self, texts: list[str], count: int) -> list[list[int]]:
        """Return the first tokens of each text. Short ones are tokenized in parallel."""
        if self._backend is None or max(map(len, texts)) > long_texts.WINDOW_CHARACTERS:
            runs = (itertools.chain.from_iterable(self.encode_in_runs(text)) for text in texts)
            return [list(itertools.islice(token_ids, count)) for token_ids in runs]
        for text in texts:
            _check_unicode(text)
        return [each.ids[:count] for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @functools.cached_property
    def pair_layout(self) -> PairLayout:
        first, second = self._encode("a"), self._encode("b")
        pair = self.hf("a", "b")
        token_ids = pair["input_ids"]
        before_second, after = _tokens_around(second, token_ids)
        before, between = _tokens_around(first, before_second)
        types = pair.get("token_type_ids") or [0]
        num_second_between = sum(types[len(before) + len(first) : len(before_second)])
        return PairLayout(before, between, after, has_types=any(types), num_second_between=num_second_between)

    def decode(self, token_ids: list[int]) -> str:
        """Decode every token as it is. Ids that only pad the model's vocabulary give no text."""
        if self._backend is not None:  # several times faster than through transformers
            return self._backend.decode(token_ids, skip_special_tokens=False)
        known = [token_id for token_id in token_ids if token_id < self._size]
        return self.hf.decode(known, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False)

    def decode_long(self, token_ids: list[int]) -> str:
        """The same, without holding up other threads."""
        return "".join(self.decode_in_runs(token_ids))

    def decode_in_runs(self, token_ids: list[int]) -> Iterator[str]:
        return long_texts.decode_in_runs(self.decode, token_ids, self.lead_in)

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, even if they are only part of a character."""
        text = self.token_text(token_id)
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self.hf.convert_ids_to_tokens(token_id)
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(letter in BYTE_OF_LETTER for letter in piece):
                return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()

    def special_ids_except(self, markers: tuple[str, ...]) -> frozenset[int]:
        """Return the tokens to leave out of a text in which a parser will look for `markers`."""
        if markers not in self._skipped:
            marker_ids = {token_id for token_id, text in self.added_tokens.items() if text in markers}
            self._skipped[markers] = self.special_ids - marker_ids
        return self._skipped[markers]

    def to_json(self) -> str | None:
        """Return the tokenizer in the tokenizers library's format, if it has one."""
        return None if self._backend is None else self._backend.to_str()

    def token_text(self, token_id: int) -> str:
        """Return one token's text as it reads in the middle of a sentence."""
        if token_id not in self._token_texts:
            text = self.decode([*self.lead_in, token_id])
            self._token_texts[token_id] = text.removeprefix(self.decode(self.lead_in))
        return self._token_texts[token_id]

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._backend is not None:  # it tracks no offsets, and lets other threads run
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return encoding.ids
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @functools.cached_property
    def _size(self) -> int:
        return len(self.hf)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InvalidRequestError("There is no tokenizer, because skip_tokenizer_init is set.")
    return tokenizer


def _check_unicode(text: str) -> None:
    for start in range(0, len(text), long_texts.WINDOW_CHARACTERS):
        try:
            text[start : start + long_texts.WINDOW_CHARACTERS].encode()
        except UnicodeEncodeError as error:
            message = f"The text is not valid Unicode: it has a lone surrogate at index {start + error.start}."
            raise InvalidRequestError(message, "prompt") from None


def _tokens_around(inner: list[int], outer: list[int]) -> tuple[list[int], list[int]]:
    """Return the tokens that `outer` has before and after `inner`."""
    starts = [start for start in range(len(outer) + 1) if outer[start : start + len(inner)] == inner]
    return outer[: starts[-1]], outer[starts[-1] + len(inner) :]
