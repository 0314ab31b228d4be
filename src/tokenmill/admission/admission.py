"""Checks a request against the model, and turns it into the engine's plain sequences."""

import hashlib
import itertools
import random
import secrets

import msgspec

from tokenmill.admission import embeds
from tokenmill.admission.hand_off import prefilled_by
from tokenmill.admission.prompts import Prompt
from tokenmill.core import checks
from tokenmill.core.config import MAX_LOGIT_RULES, EngineInfo
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.core.messages import Grammar, Lora, NewRequest, Pooling, Sampling
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.settings.translate import FrontendConfig
from tokenmill.text.tokenizer import Tokenizer

_MAX_NAMED_LOGPROBS = 128
_UNSUPPORTED = ("thinking_token_budget",)


class Admission:
    def __init__(self, config: FrontendConfig, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self._config, self._info, self._tokenizer = config, info, tokenizer
        self._seeds = random.Random(config.seed)
        self.sequence_ids = itertools.count()
        own_eos = tokenizer.hf.eos_token_id if tokenizer else None
        eos_ids = dict.fromkeys([own_eos, *info.eos_token_ids])
        self.eos_ids = [token for token in eos_ids if token is not None and 0 <= token < info.vocab_size]
        self.primary_eos = next(iter(self.eos_ids), None)  # it ends a text without being given as the reason

    def sequences(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int,
        grammar: Grammar | None,
        pooling: Pooling | None,
        lora: Lora | None,
    ) -> list[NewRequest]:
        """Return one sequence for each sample."""
        if not pooling and not self._info.can_generate:
            raise InvalidRequestError("This checkpoint has no output layer, so it can embed but not generate.", "model")
        for name in _UNSUPPORTED:
            if (value := getattr(params, name)) is not None and value is not False:
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        if priority and not self._config.uses_priorities:
            warn_once("Priorities have no effect unless scheduling_policy='priority'.")
        own_stops = checks.token_ids("stop_token_ids", params.stop_token_ids, self._info.vocab_size)
        stops = own_stops if params.ignore_eos else own_stops + self.eos_ids
        room = 1 if pooling else self._info.max_model_len - len(prompt.token_ids)
        if params.min_tokens > room:
            raise checks.refuse("min_tokens", f"at most the {room} tokens left in the context", params.min_tokens)
        sampling = self._sampling(params, sorted({*stops, *self.eos_ids[:1]}))

        block_size = self._info.capacity.block_size
        digests = embeds.block_digests(prompt.embeds, prompt.token_ids, block_size) if prompt.embeds else []
        # Without prefix caching, a salt of its own still lets the request's samples share their prompt.
        salt = (
            prompt.cache_salt.encode(errors="surrogatepass") if self._config.shares_prefixes else secrets.token_bytes()
        )
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        ids = [next(self.sequence_ids) for _ in range(max(params.n, params.best_of or 1))]
        return [
            NewRequest(
                id=sequence_id,
                token_ids=prompt.token_ids,
                max_tokens=min(params.max_tokens or room, room),
                sampling=msgspec.structs.replace(
                    sampling,
                    seed=int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]),
                    num_prompt_logprobs=None if index else sampling.num_prompt_logprobs,
                ),
                stop_token_ids=stops,
                embeds=None if index else prompt.embeds,
                embeds_of=ids[0] if index and prompt.embeds else None,
                embed_digests=digests,
                cache_salt=salt,
                prefilled_by=prefilled_by(params.extra_args),
                lora_key=lora.key if lora else b"",
                priority=priority if self._config.uses_priorities else 0,
                exports_logits=bool(params.logits_processors),
                grammar=grammar,
                pooling=pooling,
            )
            for index, sequence_id in enumerate(ids)
        ]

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
        if num_logprobs is None and (named_ids or (params.best_of or 1) > params.n):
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
            allowed_token_ids=params.allowed_token_ids,
            bad_words=self._bad_words(params.bad_words or []),
            num_logprobs=num_logprobs,
            num_prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            logprob_token_ids=named_ids,
        )
        size = len(sampling.logit_bias) + len(sampling.masked_until_min_tokens) + sum(map(len, sampling.bad_words))
        if size > MAX_LOGIT_RULES:
            raise _too_many_rules("bad_words" if sampling.bad_words else "logit_bias")
        return sampling

    def _num_logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self._info.vocab_size if asked == -1 else min(asked, self._info.vocab_size)
        if 0 <= self._config.max_logprobs < count:
            raise checks.refuse(name, f"at most the engine's max_logprobs ({self._config.max_logprobs})", asked)
        return count

    def _bad_words(self, words: list[str]) -> list[list[int]]:
        """Ban each word both at the start of a text and after a space."""
        if not words:
            return []
        if self._tokenizer is None:
            raise InvalidRequestError("With skip_tokenizer_init, use logit_bias instead of bad_words.", "bad_words")
        if len(words) > MAX_LOGIT_RULES:
            raise _too_many_rules("bad_words")
        texts = [text for word in words for text in ((word.lstrip(), f" {word.lstrip()}") if word.strip() else [word])]
        spellings = dict.fromkeys(tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        return [checks.token_ids("bad_words", spelling, self._info.vocab_size) for spelling in spellings if spelling]


def _too_many_rules(param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"logit_bias, bad_words and (with min_tokens) stop_token_ids may name {MAX_LOGIT_RULES} tokens in all. "
        "To rule out more, use allowed_token_ids.",
        param,
    )
