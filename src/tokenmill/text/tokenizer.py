"""A model's tokenizer."""

import functools
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, InvalidRequestError


class Tokenizer:
    """The few things that the engine asks of a transformers tokenizer, which stays at hand as `hf`."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.added_tokens: dict[int, str] = {index: token.content for index, token in hf.added_tokens_decoder.items()}
        flagged = {index for index, token in hf.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(flagged | set(hf.all_special_ids))
        self._backend = getattr(hf, "backend_tokenizer", None)
        # Some tokenizers drop the space that starts a text. Tokens are decoded after this word, to keep theirs.
        self.lead_in = self.encode("a", add_special_tokens=False)[-1:]
        self._token_texts: dict[int, str] = {}

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> "Tokenizer":
        fix = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."
        if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "tekken.json", "*.model")):
            raise ConfigError(f"{folder} has no tokenizer files. {fix}")
        from transformers import AutoTokenizer

        try:
            return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))
        except Exception as error:
            raise ConfigError(f"The tokenizer in {folder} could not be loaded: {error}\n{fix}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"The text is not valid Unicode: it has a lone surrogate at index {error.start}."
            raise InvalidRequestError(message, "prompt") from None
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: list[int]) -> str:
        """Decode every token as it is. Ids that only pad the model's vocabulary give no text."""
        if self._backend is not None:  # several times faster than through transformers
            return self._backend.decode(token_ids, skip_special_tokens=False)
        known = [token_id for token_id in token_ids if token_id < self._size]
        return self.hf.decode(known, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        """Return one token's text as it reads in the middle of a sentence."""
        if token_id not in self._token_texts:
            text = self.decode([*self.lead_in, token_id])
            self._token_texts[token_id] = text.removeprefix(self.decode(self.lead_in))
        return self._token_texts[token_id]

    @functools.cached_property
    def _size(self) -> int:
        return len(self.hf)
