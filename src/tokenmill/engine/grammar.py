"""Follows each request's grammar through its tokens, and says which tokens may come next."""

import copy
import functools
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tokenmill.core.messages import Grammar, Vocabulary
from tokenmill.core.reasoning_meter import ReasoningMeter

_MAX_MARKER_TOKENS = 64  # even if each byte is a token
_NUM_CALL_TOKENS = 2  # after a call's marker, which show that the reasoning does not merely mention it
_SLOW_MASK_S = 0.005
_MAX_SLOW_MASKS = 3  # the first masks of most grammars are slow, until llguidance's caches are warm


class GrammarError(Exception):
    """The grammar cannot go on. Only its own request fails."""


class Guide:
    """One request's place in its grammar.

    Masks are normally computed on the engine's thread, while the forward pass runs. Compiling happens in the
    background, and so do the masks of a grammar that has proved slow: its request sits out steps until each is ready.
    """

    def __init__(
        self,
        grammar: Grammar,
        output_ids: list[int],
        make_matcher: Callable[[], Any],
        decode: Callable[[list[int]], str],
        threads: ThreadPoolExecutor,
        vocab_size: int,
    ) -> None:
        self._decode = decode
        self._grammar = grammar
        self._threads = threads
        self._everything = b"\xff" * (math.ceil(vocab_size / 32) * 4)  # the mask that allows every token
        self._is_reasoning = grammar.starts_in_reasoning
        self._may_reason = bool(grammar.reasoning_start)  # only as its first token
        self._recent: list[int] = []  # the last tokens of the reasoning
        self._unread = list(output_ids)  # tokens that the matcher has yet to see
        self._meter = ReasoningMeter(grammar.budget.bounds) if grammar.budget else None
        self._num_forced = 0  # of the tokens that end the reasoning, since the budget ran out
        self._num_slow_masks = 0
        self._matcher: Any = None  # and so it stays, if there is only a budget
        self._mask: Future[bytes] | None = threads.submit(self._start, make_matcher)

    @property
    def is_slow(self) -> bool:
        return self._num_slow_masks >= _MAX_SLOW_MASKS

    @property
    def is_busy(self) -> bool:
        return self._mask is not None and not self._mask.done()

    def advance(self, token_ids: list[int]) -> None:
        self._unread += token_ids
        self._mask = self._threads.submit(self._next_mask) if self.is_slow else None

    def mask(self) -> bytes:
        """Return one bit per token, lowest first."""
        if self._mask is not None:
            return self._mask.result()
        began = time.thread_time()
        mask = self._next_mask()
        self._num_slow_masks += time.thread_time() - began > _SLOW_MASK_S
        return mask

    def masks(self, drafts: list[int]) -> list[bytes]:
        """Return the next mask, and the one after each draft, for as long as the grammar allows the drafts."""
        masks = [self.mask()]
        ahead = None
        for token_id in drafts:
            if not _allows(masks[-1], token_id):
                break
            if ahead is None:
                ahead = copy.copy(self)
                ahead._matcher = self._matcher and self._matcher.deep_copy()
                ahead._meter = copy.copy(self._meter)
                ahead._unread = []
            ahead._unread.append(token_id)
            try:
                masks.append(ahead._next_mask())
            except GrammarError:  # the request fails only if this draft is accepted
                masks.append(bytes(len(self._everything)))
        return masks

    def cancel(self) -> None:
        if self._mask is not None:
            self._mask.cancel()

    def _start(self, make_matcher: Callable[[], Any]) -> bytes:
        try:
            self._matcher = make_matcher()
        except Exception as error:
            raise GrammarError(f"This model's tokenizer cannot be used with grammars: {error}") from error
        return self._next_mask()

    def _next_mask(self) -> bytes:
        while self._unread:
            self._read(self._unread.pop(0))
        mask = self._grammar_mask() if self._matcher else self._everything
        forced = self._forced_token()
        # A grammar that covers the reasoning forbids its end in the middle of a character.
        if forced is not None and _allows(mask, forced):
            return _also_allowing(bytes(len(mask)), forced)
        return mask

    def _grammar_mask(self) -> bytes:
        mask = self._everything if self._is_reasoning else self._matcher.compute_bitmask()[: len(self._everything)]
        if self._matcher.is_error():
            raise GrammarError(_describe_failure(self._matcher.get_error()))
        return _also_allowing(mask, self._grammar.reasoning_start[0]) if self._may_reason else mask

    def _forced_token(self) -> int | None:
        """Return the next token of the reasoning's end, if the budget is spent."""
        budget = self._grammar.budget
        if budget and self._meter and self._meter.is_open and self._meter.num_tokens >= budget.num_tokens:
            return budget.end[self._num_forced % len(budget.end)]
        return None

    def _read(self, token_id: int) -> None:
        if self._meter:
            self._num_forced = self._num_forced + 1 if token_id == self._forced_token() else 0
            self._meter.add(self._decode([token_id]))
        if not self._matcher:
            return
        if self._may_reason and token_id == self._grammar.reasoning_start[0]:
            self._is_reasoning = True
        elif self._is_reasoning:
            self._read_reasoning(token_id)
        elif not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        self._may_reason = False

    def _read_reasoning(self, token_id: int) -> None:
        self._recent = [*self._recent, token_id][-_MAX_MARKER_TOKENS:]
        for marker in self._grammar.call_starts:
            start = self._recent[-len(marker) - _NUM_CALL_TOKENS :]
            if start[:-_NUM_CALL_TOKENS] == marker and self._matcher.validate_tokens(start) == len(start):
                self._is_reasoning = False
                self._matcher.consume_tokens(start)
                return
        end = self._grammar.reasoning_end
        text = self._decode(self._recent) if self._grammar.spelt_ends else ""
        has_ended = self._recent[-len(end) :] == end or any(each in text for each in self._grammar.spelt_ends)
        self._is_reasoning = not has_ended


def _describe_failure(error: str) -> str:
    """llguidance words its errors for its own authors."""
    if unknown := re.search(r'unknown special token: "(.{1,100}?)"', error):
        return f"The grammar failed: it names the token {unknown[1]}, which this model does not have."
    return "The grammar failed: it leaves no way to go on, or too many to follow. Simplify it."


def _allows(mask: bytes, token_id: int) -> bool:
    byte, bit = divmod(token_id, 8)
    return bool(mask[byte] & (1 << bit))


def _also_allowing(mask: bytes, token_id: int) -> bytes:
    byte, bit = divmod(token_id, 8)
    widened = bytearray(mask)
    widened[byte] |= 1 << bit
    return bytes(widened)


class Guides:
    """Makes guides over one vocabulary. Requests with the same grammar compile it once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(32, "tokenmill-grammar")
        self._tokenizer = self._threads.submit(self._read_vocabulary)
        self._compile = functools.lru_cache(maxsize=64)(lambda text: self._threads.submit(self._make_matcher, text))

    def make(self, grammar: Grammar, output_ids: list[int]) -> Guide:
        compiled = self._compile(grammar.text) if grammar.text else None

        def make_matcher() -> Any:
            self._tokenizer.result()  # so that `_decode` never waits for it on the engine's thread
            return compiled.result().deep_copy() if compiled else None

        return Guide(grammar, output_ids, make_matcher, self._decode, self._threads, self._vocabulary.size)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.result().decode_bytes(token_ids).decode(errors="replace")

    def _read_vocabulary(self) -> Any:
        import llguidance

        vocabulary = self._vocabulary
        size = max(vocabulary.size, vocabulary.num_tokens)
        return llguidance.LLTokenizer(vocabulary.tokenizer_json, size, vocabulary.eos_token_ids)

    def _make_matcher(self, text: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._tokenizer.result(), text, log_level=0, limits=limits)
