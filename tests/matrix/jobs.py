"""The requests that every case runs."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from matrix.cases import OPTIONS
from matrix.checkpoints import END_OF_REASONING, LETTERS, NUM_SOFT_TOKENS, START_OF_REASONING
from matrix.pictures import NUM_TOKENS
from support import EOS, HIDDEN_SIZE, VOCAB_SIZE, random_ids
from vision_models import IMAGE

from tokenmill import (
    LoRARequest,
    PromptAdapterRequest,
    RepetitionDetectionParams,
    SamplingParams,
    StructuredOutputsParams,
)
from tokenmill.core.messages import Pool

STEP_TOKENS = 48
# A prompt has a part that all share, a part that it keeps from wave to wave, and a tail that is too long for one step.
NUM_COMMON, NUM_KEPT, _NUM_IN_TAIL = 9, 21, STEP_TOKENS + 2
_IMAGE_STARTS = (11, 44)  # in the part that is kept, and across the end of a cold prompt's first step
# The letters that the grammar allows in each place. Then the text must end.
_PLACES, _BEAM_PLACES = ["abc", "cde", "af"] * 4, ["abc", "cde", "af", "bdf"]
_LOOP = ["b"] * 3  # no other places allow a letter three times in a row
_FEW = [LETTERS[letter] for letter in "abcde"]  # among so few, even a drafter of random weights is often right
_BUDGET = 2
_ANY_LETTER = [LETTERS[letter] for letter in "abcdef"]
_PENALTIES = {"repetition_penalty": 1.6, "frequency_penalty": 0.7, "presence_penalty": 0.9}
# No token's embedding is among these, so only the caller's tensor can give the right result.
_VECTORS = torch.randn(VOCAB_SIZE, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0)) * 0.2

# A column for each of OPTIONS. Any two that can do so meet.
# Repetition detection always has a grammar, which leads the output into a loop.
_MIXES = [
    "............",
    "xxxxxxx.xx..",
    "xxx..x....x.",
    "xxx........x",
    "x.xx....x...",
    "...xxx...x..",
    "x...x.x.....",
    "..x..xx..x..",
    "xxx..xxx....",
    ".x.xx.xxxxx.",
    "x.xxxx.x....",
    ".xx.x.......",
]
_SHORT_WAVE = (1, 2, 3, 8, 9)  # in these mixes alone, any two options meet


def process_logits(output, logits):
    return logits + 3 * torch.sin(torch.arange(VOCAB_SIZE) * (1 + len(output) + sum(output[-1:])))


@dataclass(frozen=True)
class Job:
    options: frozenset[str]
    ids: list[int]  # with embeddings, they pick the vectors
    lora: Path
    seed: int
    scores_prompt: bool  # such a request can take nothing from a cache
    is_interrupted: bool

    def without(self, option):
        return replace(self, options=self.options - {option}, scores_prompt=False)

    def primer(self, num_tokens):
        """Return a job that only leaves the start of this one's prompt in the cache."""
        kept = self.options & {"embeddings", "LoRA", "prompt adapter"} | {"primer"}
        return replace(self, options=kept, ids=self.ids[:num_tokens], is_interrupted=False)

    @property
    def first_route(self):
        """Only what lies before it can come from a cache. A prompt adapter's positions count too."""
        return 0 if self.scores_prompt else len(self.ids) + NUM_SOFT_TOKENS * ("prompt adapter" in self.options)

    @property
    def embeds(self):
        return _VECTORS[self.ids] if "embeddings" in self.options else None

    @property
    def picture_seeds(self):
        """A picture follows from the token before it."""
        runs = {start: self.ids[start : start + NUM_TOKENS] for start in _IMAGE_STARTS}
        return [self.ids[start - 1] for start, run in runs.items() if run == [IMAGE] * NUM_TOKENS]

    @property
    def known_ids(self):
        """Return the prompt's ids, with None for each embedding."""
        has_images = bool(self.picture_seeds)
        known = [each if self.embeds is None or (has_images and each == IMAGE) else None for each in self.ids]
        if self.ids[-len(START_OF_REASONING) :] == START_OF_REASONING:
            known[-len(START_OF_REASONING) :] = START_OF_REASONING
        return known

    @property
    def places(self):
        if "grammar" not in self.options:
            return None
        places = _BEAM_PLACES if "beam search" in self.options else _PLACES
        return places[:-1] + _LOOP if "repetition detection" in self.options else places

    @property
    def reasoning(self):
        """Return the tokens that may stand in each place before the answer."""
        free = _ANY_LETTER if self.places else _FEW
        return [*[free] * _BUDGET, [END_OF_REASONING]] if "reasoning budget" in self.options else []

    @property
    def ending(self):
        """Return the length of each output, and its finish reason."""
        if not self.places:
            return self.params.max_tokens, "length"
        length = len(self.reasoning) + len(self.places)
        return (length, "repetition") if "repetition detection" in self.options else (length + 1, "stop")

    def allowed_after(self, output):
        if len(output) < len(self.reasoning):
            return self.reasoning[len(output)]
        if self.places:
            place = len(output) - len(self.reasoning)
            return [LETTERS[each] for each in self.places[place]] if place < len(self.places) else [EOS]
        return range(VOCAB_SIZE) if "beam search" in self.options else _FEW

    @functools.cached_property
    def params(self):
        has, settings = (
            self.options.__contains__,
            {"temperature": 0, "max_tokens": 1 if "primer" in self.options else 14},
        )
        if has("beam search"):
            settings |= {"use_beam_search": True, "best_of": 3, "n": 2 if has("n") else 1, "max_tokens": 5}
        elif has("n"):
            settings |= {"n": 2, "temperature": 1.5, "seed": self.seed}
        if self.places:
            regex = "".join(f"[{letters}]" for letters in self.places)
            settings["structured_outputs"] = StructuredOutputsParams(regex=regex)
        else:
            settings |= {"ignore_eos": True, "allowed_token_ids": None if has("beam search") else _FEW}
        if has("repetition detection"):
            settings["repetition_detection"] = RepetitionDetectionParams(max_pattern_size=1, min_count=len(_LOOP))
            settings["max_tokens"] += 2  # so that the loop comes first
        if has("reasoning budget"):  # its end is drawn only when nothing else is allowed
            ends = [END_OF_REASONING, EOS]
            settings |= {"allowed_token_ids": self.reasoning[0] + ends, "logit_bias": dict.fromkeys(ends, -100)}
            settings |= {"thinking_token_budget": _BUDGET, "max_tokens": settings["max_tokens"] + len(self.reasoning)}
        if has("logits processor"):
            settings["logits_processors"] = [process_logits]
            if not self.places:  # each token takes two steps
                settings["max_tokens"] = 6
        if has("pooling"):
            settings["max_tokens"] = 1
        if has("logprobs"):
            settings |= {"logprobs": 2, "prompt_logprobs": 1 if self.scores_prompt else None}
        return SamplingParams(
            routed_experts_prompt_start=self.first_route, **settings, **_PENALTIES if has("penalties") else {}
        )

    def prepare(self, frontend, request_id, checkpoint):
        lora = LoRARequest(self.lora.name, 1, self.lora)
        soft_prompt = PromptAdapterRequest("soft", 1, checkpoint.soft_prompt_folder)
        prompt = {"prompt_token_ids": self.ids}
        if self.embeds is not None:
            prompt |= {"prompt_embeds": self.embeds, "prompt_is_token_ids": [bool(each) for each in self.known_ids]}
        if checkpoint.tower:
            prompt["multi_modal_data"] = {"image": list(map(checkpoint.tower.picture, self.picture_seeds))}
        return frontend.preparer.prepare(
            request_id,
            prompt,
            self.params,
            lora_request=lora if "LoRA" in self.options else None,
            prompt_adapter_request=soft_prompt if "prompt adapter" in self.options else None,
            pool=Pool("last") if "pooling" in self.options else None,
        )


def make_wave(checkpoint, number, is_cold=False, repeats_first=False, is_short=False):
    """Return a job for each mix of options. Half are to be preempted, and in the next wave the other half."""
    jobs, loras = [], list(checkpoint.loras)
    for index, mix in enumerate(_MIXES):
        seed = 100 * (1 if repeats_first else 1 + number) + index
        start = random_ids(NUM_COMMON, 99) + random_ids(NUM_KEPT - NUM_COMMON, index)
        ids = (random_ids(NUM_KEPT, seed + 1000) if is_cold else start) + random_ids(_NUM_IN_TAIL + index % 4, seed)
        options = frozenset(option for option, mark in zip(OPTIONS, mix, strict=True) if mark == "x")
        if "reasoning budget" in options:
            ids[-len(START_OF_REASONING) :] = START_OF_REASONING
        if checkpoint.tower:
            options |= {"images"}
            ids = [each + (each == IMAGE) for each in ids]
            for first in _IMAGE_STARTS:
                ids[first : first + NUM_TOKENS] = [IMAGE] * NUM_TOKENS
        jobs.append(Job(options, ids, loras[index % len(loras)], seed, is_cold, (index + number) % 2 == 0))
    return [jobs[index] for index in _SHORT_WAVE] if is_short else jobs
