"""Turns a request's structured-output options into the plain grammar that the engine follows."""

import functools
import threading

from msgspec.structs import replace

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.messages import Grammar, ReasoningBudget, Vocabulary
from tokenmill.core.reasoning_meter import ReasoningBounds
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.engine.grammar import Guides
from tokenmill.link.client import EngineClient
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.text.formats.harmony import Harmony
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.reply_formats import ReplyFormat
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.grammars.grammars import Grammars
from tokenmill.text.tokens.tokenizer import Tokenizer


class StructuredOutputs:
    def __init__(
        self,
        config: FrontendConfig,
        client: EngineClient,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        eos_ids: list[int],
    ) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._grammars = Grammars(config.compact_json)
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None

    def share_vocabulary(self) -> None:
        """Send the engine the vocabulary, once, if there is one that grammars can use. Reading it takes a second."""
        with self._lock:
            if self._vocabulary or not self._tokenizer or not self._eos_ids:
                return
            if tokenizer_json := self._tokenizer.to_json():
                self._vocabulary = Vocabulary(
                    tokenizer_json=tokenizer_json,
                    num_tokens=len(self._tokenizer.hf),
                    size=self._vocab_size,
                    eos_token_ids=self._eos_ids,
                )
                self._client.send([self._vocabulary])

    def grammars(
        self, params: StructuredOutputsParams | None, calls: OptionalCalls | None, reply_format: ReplyFormat | None
    ) -> dict[ReasoningState, Grammar]:
        """Return the grammar for each state in which a prompt may end."""
        tokenizer = self._require_vocabulary("structured_outputs", "Structured output")
        if isinstance(reply_format, Harmony):
            return {
                state: Grammar(self._grammars.compile_harmony(params, calls, tokenizer, state))
                for state in ReasoningState
            }
        text = self._grammars.compile(params, calls, tokenizer)
        if reply_format is None:
            return {ReasoningState.OFF: Grammar(text)}
        encode = tokenizer.encode
        call_starts = [encode(marker) for marker in calls.format.start_markers] if calls else []
        spelt_ends = [end for end in reply_format.ends if end != reply_format.end or end not in tokenizer.added_ids]
        end = encode(reply_format.end)
        after_reasoning = Grammar(text, reasoning_end=end, spelt_ends=spelt_ends, call_starts=call_starts)
        # The first piece of a marker that is spelt in several tokens would let any text through.
        start = encode(reply_format.start)
        return {
            ReasoningState.OFF: Grammar(text),
            ReasoningState.OPEN: replace(after_reasoning, starts_in_reasoning=True),
            ReasoningState.OPTIONAL: replace(after_reasoning, reasoning_start=start if len(start) == 1 else []),
        }

    def with_budget(self, grammar: Grammar | None, bounds: ReasoningBounds, num_tokens: int, end: str) -> Grammar:
        """Return a grammar that also writes `end` once the reasoning has this many tokens."""
        tokenizer = self._require_vocabulary("thinking_token_budget", "thinking_token_budget")
        end_ids = [tokenizer.added_ids[end]] if end in tokenizer.added_ids else tokenizer.encode(end)
        return replace(grammar or Grammar(""), budget=ReasoningBudget(bounds, num_tokens, end_ids))

    def mask_after(self, grammar: Grammar, token_ids: list[int]) -> bytes:
        """Return one bit per token that may follow. For beams, which outlive the engine's sequences."""
        return self._guides.make(grammar, token_ids).mask()

    def close(self) -> None:
        self._grammars.close()

    def _require_vocabulary(self, param: str, feature: str) -> Tokenizer:
        self.share_vocabulary()
        if self._tokenizer is None or self._vocabulary is None:
            message = f"{feature} needs a tokenizer.json, and a model with an end-of-sequence token."
            raise InvalidRequestError(message, param)
        return self._tokenizer

    @functools.cached_property
    def _guides(self) -> Guides:
        assert self._vocabulary
        return Guides(self._vocabulary)
