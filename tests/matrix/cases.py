"""The features, the engines that cover their pairs, and the pairs that are left out."""

from dataclasses import dataclass
from itertools import combinations

DRAFTERS = ("ngram", "draft model", "EAGLE-3", "MTP")
OPTIONS = (
    "embeddings", "LoRA", "prompt adapter", "grammar", "penalties", "logprobs", "n", "beam search",
    "repetition detection",
)  # fmt: skip
EVENTS = ("chunking", "prefix hits", "preemption", "host tier", "disaggregation")
BUILDS = (
    "quantized weights",
    "FP8 cache",
    "experts",
    "latent attention",
    "sliding window",
    "recurrent state",
    "images",
    "TP",
    "PP",
)
_KINDS_OF_CACHE = ("latent attention", "sliding window", "recurrent state")
FEATURES = OPTIONS + EVENTS + DRAFTERS + BUILDS


def pairs(features):
    return set(map(frozenset, combinations(features, 2)))


# Which pairs, and why.
EXCEPTIONS = [
    ("Two drafters", pairs(DRAFTERS), "An engine has one."),
    (
        "A drafter and beam search",
        {frozenset((drafter, "beam search")) for drafter in DRAFTERS},
        "Beams advance one token a round, so they get no drafts. Other requests in the same steps do.",
    ),
    ("Two of " + ", ".join(_KINDS_OF_CACHE), pairs(_KINDS_OF_CACHE), "No supported family has two."),
    ("MTP and sliding window", pairs(["MTP", "sliding window"]), "No supported family has both."),
    ("Images and latent attention", pairs(["images", "latent attention"]), "No supported family has both."),
]
EXCEPTED = set().union(*(excepted for _, excepted, _ in EXCEPTIONS))


@dataclass(frozen=True)
class Case:
    """One engine. Every case runs all the options, and meets all the events."""

    drafter: str
    family: str
    weights: str | None = None
    has_fp8_cache: bool = False
    is_split: bool = False  # over two stages of two ranks
    has_images: bool = False  # two, in every prompt

    @property
    def builds(self):
        has = {
            "quantized weights": self.weights,
            "FP8 cache": self.has_fp8_cache,
            "experts": self.family not in ("gemma3_text", "qwen3_5_text"),
            "latent attention": self.family in ("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa"),
            "sliding window": self.family in ("gemma3_text", "gemma4_text", "gpt_oss"),
            "recurrent state": self.family.startswith(("qwen3_5", "qwen3_next")),
            "images": self.has_images,
            "TP": self.is_split,
            "PP": self.is_split,
        }
        return {feature for feature in BUILDS if has[feature]}

    @property
    def pairs(self):
        return pairs({*OPTIONS, *EVENTS, self.drafter, *self.builds}) - EXCEPTED

    def __str__(self):
        parts = self.drafter, self.family, self.weights, self.has_fp8_cache and "fp8_cache", self.is_split and "split"
        return "-".join(filter(None, parts)).replace(" ", "_")


# Each drafter runs once on a single rank, where the test can watch its graphs.
CASES = [
    Case("ngram", "minimax_m2", "w4a16"),
    Case("draft model", "gemma3_text", "fp8-channel", has_fp8_cache=True),
    Case("EAGLE-3", "deepseek_v3", "gptq", has_fp8_cache=True),
    Case("MTP", "glm4_moe_lite", has_fp8_cache=True),
    Case("ngram", "qwen3_5_moe_text", "w4a16", has_images=True),
    Case("draft model", "qwen3_5_text", has_fp8_cache=True),
    Case("EAGLE-3", "qwen3_next"),
    Case("draft model", "gemma4_text", "nvfp4-modelopt", has_fp8_cache=True, has_images=True),
    Case("EAGLE-3", "gpt_oss", "mxfp4", has_fp8_cache=True),
    Case("ngram", "gpt_oss", "mxfp4", is_split=True),
    Case("MTP", "qwen3_5_text", is_split=True, has_images=True),
    Case("ngram", "deepseek_v3", has_fp8_cache=True, is_split=True),
    Case("draft model", "glm_moe_dsa", is_split=True),
    Case("EAGLE-3", "gemma4_text", is_split=True, has_images=True),
    Case("MTP", "glm4_moe", "awq", is_split=True),
]
