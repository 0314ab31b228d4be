"""Turns a request's structured-output options into the plain grammar that the engine follows."""

import functools
import threading

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.messages import Grammar, Vocabulary
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.engine.grammar import Guides
from tokenmill.link.client import EngineClient
from tokenmill.settings.translate import FrontendConfig
from tokenmill.text.grammars import Grammars
from tokenmill.text.reasoning import THINK_END, THINK_START, ReasoningState
from tokenmill.text.tokenizer import Tokenizer


class StructuredOutputs:
    def __init__(
        self, config: FrontendConfig, client: EngineClient, tokenizer: Tokenizer | None, size: int, eos_ids: list[int]
    ) -> None:
        self._config, self._client, self._tokenizer = config, client, tokenizer
        self._size, self._eos_ids = size, eos_ids
        self._grammars = Grammars()
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None

    def share_vocabulary(self) -> bool:
        """Send the engine the vocabulary, once, if there is one that grammars can use. Reading it takes a second."""
        with self._lock:
            if not self._vocabulary and self._tokenizer and self._eos_ids and (text := self._tokenizer.to_json()):
                self._vocabulary = Vocabulary(text, len(self._tokenizer.hf), self._size, self._eos_ids)
                self._client.send([self._vocabulary])
        return self._vocabulary is not None

    def grammar(self, params: StructuredOutputsParams, reasoning: ReasoningState) -> Grammar:
        if self._tokenizer is None or not self.share_vocabulary():
            message = "Structured output needs a tokenizer.json, and a model with an end-of-sequence token."
            raise InvalidRequestError(message, "structured_outputs")
        text = self._grammars.compile(params, self._config.compact_json)
        if reasoning is ReasoningState.OFF:
            return Grammar(text)
        start, end = (self._tokenizer.encode(marker, add_special_tokens=False) for marker in (THINK_START, THINK_END))
        is_open = reasoning is ReasoningState.OPEN
        # The first piece of a marker that is spelt in several tokens would let any text through.
        return Grammar(text, is_open, start if len(start) == 1 and not is_open else [], end)

    def mask_after(self, grammar: Grammar, token_ids: list[int]) -> bytes:
        """Return one bit per token that may follow. For beams, which outlive the engine's sequences."""
        return self._guides.make(grammar, token_ids).mask()

    def close(self) -> None:
        self._grammars.close()

    @functools.cached_property
    def _guides(self) -> Guides:
        assert self._vocabulary
        return Guides(self._vocabulary)
