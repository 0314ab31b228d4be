"""Checks a request against the model, and turns it into the engine's plain sequences."""

import hashlib
import itertools
import math
import random
import secrets
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tokenmill.admission import embeds, spans
from tokenmill.admission.hand_off import prefilled_by
from tokenmill.admission.prompts import Prompt
from tokenmill.core import checks
from tokenmill.core.config import MAX_LOGIT_RULES, EngineInfo
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.core.messages import Grammar, Lora, NewRequest, Pool, Sampling
from tokenmill.core.sampling_params import SamplingParams, too_many_rules
from tokenmill.settings.frontend_config import FrontendConfig
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.reply_formats import ReplyFormat
from tokenmill.text.tokens.tokenizer import Tokenizer

_MAX_NAMED_LOGPROBS = 128
_MAX_BAD_WORD_CHARACTERS = 64 * MAX_LOGIT_RULES  # in all. Longer words would be too many tokens anyway


@dataclass(frozen=True)
class CheckedParams:
    """All that follows from sampling parameters alone. The prompts and samples that have the same ones share it."""

    params: SamplingParams
    sampling: Sampling
    stop_token_ids: frozenset[int]
    prefilled_by: str
    grammars: dict[ReasoningState, Grammar]  # empty if the output is free


class Admission:
    def __init__(
        self, config: FrontendConfig, info: EngineInfo, tokenizer: Tokenizer | None, reply_format: ReplyFormat | None
    ) -> None:
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._knows_reasoning = reply_format is not None
        self._seeds = random.Random(config.seed)
        self.sequence_ids = itertools.count()
        tokenizer_eos = tokenizer.hf.eos_token_id if tokenizer else None
        stop_markers = reply_format.stop_markers if reply_format else ()
        format_eos = [tokenizer.added_ids.get(marker) for marker in stop_markers] if tokenizer else []
        eos_ids = dict.fromkeys([tokenizer_eos, *info.eos_token_ids, *format_eos])
        self.eos_ids = [token for token in eos_ids if token is not None and 0 <= token < info.vocab_size]
        self.primary_eos = next(iter(self.eos_ids), None)  # it ends a text without being given as the reason

    def check(self, params: SamplingParams) -> CheckedParams:
        """Check parameters against the model. The result has no grammars yet."""
        if params.thinking_token_budget is not None and not self._knows_reasoning:
            message = "thinking_token_budget needs the markers of the model's reasoning. Start with a reasoning_parser."
            raise InvalidRequestError(message, "thinking_token_budget")
        stop_ids = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, self._info.vocab_size))
        if not params.ignore_eos:
            stop_ids = stop_ids.union(self.eos_ids)
        sampling = self._sampling(params, sorted(stop_ids.union(self.eos_ids[:1])))
        return CheckedParams(params, sampling, stop_ids, prefilled_by(params.extra_args), grammars={})

    def sequences(
        self,
        prompt: Prompt,
        checked: CheckedParams,
        priority: int,
        grammar: Grammar | None,
        pool: Pool | None,
        lora: Lora | None,
        lora_label: tuple[str, int] | None,
    ) -> list[NewRequest]:
        """Return one sequence for each sample."""
        if not pool and not self._info.can_generate:
            raise InvalidRequestError("This checkpoint has no output layer, so it can embed but not generate.", "model")
        params = checked.params
        sampling = checked.sampling
        priority = self._priority(priority)
        room = 1 if pool else self._info.max_model_len - len(prompt.token_ids)
        if params.min_tokens > room:
            raise checks.refuse("min_tokens", f"at most the {room} tokens left in the context", params.min_tokens)
        routes_from = None
        if not pool and not params.use_beam_search:
            sampling = self._with_candidates(sampling)
            routes_from = self._routes_from(params, prompt)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        block_size = self._info.capacity.block_size
        digests = embeds.block_digests(prompt.embeds, prompt.token_ids, block_size) if prompt.embeds else []
        if prompt.spans:
            digests = spans.add_to_digests(digests, prompt.spans, len(prompt.token_ids), block_size)

        num_samples = max(params.n, params.best_of or 1)
        first = NewRequest(
            id=next(self.sequence_ids),
            token_ids=prompt.typed_ids or prompt.token_ids,
            max_tokens=min(params.max_tokens or room, room),
            sampling=replace(sampling, seed=_sample_seed(seed, 0)),
            stop_token_ids=checked.stop_token_ids,
            embeds=prompt.embeds,
            spans=prompt.spans,
            block_digests=digests,
            cache_salt=self._cache_salt(prompt, params),
            shares_prompt=self._config.shares_prefixes or num_samples > 1 or params.use_beam_search,
            prefilled_by=checked.prefilled_by,
            lora_key=lora.key if lora else b"",
            lora_label=lora_label,
            priority=priority,
            exports_logits=bool(params.logits_processors),
            grammar=grammar,
            pool=pool,
            routes_from=routes_from,
        )
        # Only the first sample scores the prompt, and carries its embeddings.
        others = [
            replace(
                first,
                id=next(self.sequence_ids),
                sampling=replace(sampling, seed=_sample_seed(seed, index), num_prompt_logprobs=None),
                embeds=None,
                embeds_of=first.id if prompt.embeds else None,
            )
            for index in range(1, num_samples)
        ]
        return [first, *others]

    def _with_candidates(self, sampling: Sampling) -> Sampling:
        if not self._config.engine.training.returns_candidates:
            return sampling
        if not sampling.temperature or not sampling.top_k:
            raise InvalidRequestError(
                "With return_sampling_mask, a request needs a temperature above 0, and a top_k to bound the mask.",
                "top_k" if sampling.temperature else "temperature",
            )
        return replace(sampling, lists_candidates=True)

    def _routes_from(self, params: SamplingParams, prompt: Prompt) -> int | None:
        if not self._info.route_shape:
            return None
        return checks.integer(
            "routed_experts_prompt_start", params.routed_experts_prompt_start, 0, len(prompt.token_ids)
        )

    def _priority(self, priority: int) -> int:
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        if priority and not self._config.uses_priorities:
            warn_once("Priorities have no effect unless scheduling_policy='priority'.")
            return 0
        return priority

    def _cache_salt(self, prompt: Prompt, params: SamplingParams) -> bytes:
        if self._config.shares_prefixes and not params.skip_reading_prefix_cache:
            return prompt.cache_salt.encode(errors="surrogatepass")
        # A random salt keeps other requests out, and still lets this one's samples share their prompt.
        return secrets.token_bytes()

    def _sampling(self, params: SamplingParams, stop_token_ids: list[int]) -> Sampling:
        vocab_size = self._info.vocab_size
        for name in ("logit_bias", "allowed_token_ids", "logprob_token_ids"):
            checks.token_ids(name, list(getattr(params, name) or ()), vocab_size)
        named_ids = params.logprob_token_ids or []
        if len(named_ids) > _MAX_NAMED_LOGPROBS:
            raise checks.refuse("logprob_token_ids", f"at most {_MAX_NAMED_LOGPROBS} ids", len(named_ids))
        if params.stop and self._tokenizer is None:
            raise InvalidRequestError("With skip_tokenizer_init, use stop_token_ids instead of stop strings.", "stop")
        num_logprobs = self._num_logprobs("logprobs", params.logprobs)
        ranks_samples = (params.best_of or 1) > params.n
        if named_ids or (num_logprobs is None and ranks_samples):  # named ids take the place of the likeliest
            num_logprobs = 0
        sampling = Sampling(
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            min_tokens=params.min_tokens,
            masked_until_min_tokens=stop_token_ids if params.min_tokens else [],
            logit_bias=params.logit_bias or {},
            allowed_tokens=_token_mask(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else None,
            bad_words=self._bad_words(params.bad_words or []),
            num_logprobs=num_logprobs,
            num_prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            logprob_token_ids=named_ids,
        )
        num_rules = len(sampling.logit_bias) + len(sampling.masked_until_min_tokens) + sum(map(len, sampling.bad_words))
        if num_rules > MAX_LOGIT_RULES:
            raise too_many_rules("bad_words" if sampling.bad_words else "logit_bias")
        return sampling

    def _num_logprobs(self, name: str, requested: int | None) -> int | None:
        if requested is None:
            return None
        count = self._info.vocab_size if requested == -1 else min(requested, self._info.vocab_size)
        if 0 <= self._config.max_logprobs < count:
            raise checks.refuse(name, f"at most the engine's max_logprobs ({self._config.max_logprobs})", requested)
        return count

    def _bad_words(self, words: list[str]) -> list[list[int]]:
        """Ban each word both at the start of a text and after a space."""
        if not words:
            return []
        if self._tokenizer is None:
            raise InvalidRequestError("With skip_tokenizer_init, use logit_bias instead of bad_words.", "bad_words")
        if len(words) > MAX_LOGIT_RULES or sum(map(len, words)) > _MAX_BAD_WORD_CHARACTERS:
            raise too_many_rules("bad_words")
        texts = []
        for word in words:
            if word.strip():
                texts += [word.lstrip(), f" {word.lstrip()}"]
            else:
                texts.append(word)
        spellings = dict.fromkeys(tuple(self._tokenizer.encode(text)) for text in texts)
        return [checks.token_ids("bad_words", spelling, self._info.vocab_size) for spelling in spellings if spelling]


def _token_mask(token_ids: list[int], vocab_size: int) -> bytes:
    bits = np.zeros(math.ceil(vocab_size / 32) * 32, np.bool_)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").tobytes()


def _sample_seed(request_seed: int, sample_index: int) -> int:
    digest = hashlib.sha256(f"{request_seed} {sample_index}".encode()).digest()
    return int.from_bytes(digest[:8])
