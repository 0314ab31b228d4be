"""The features, the engines that cover their pairs, and the pairs that are left out."""

from dataclasses import dataclass
from itertools import combinations, product

DRAFTERS = ("ngram", "draft model", "EAGLE-3", "MTP")
_OF_A_PROMPT = ("embeddings", "LoRA", "prompt adapter")
_OF_AN_OUTPUT = (
    "grammar", "penalties", "logprobs", "n", "beam search", "repetition detection", "reasoning budget",
    "logits processor",
)  # fmt: skip
OPTIONS = (*_OF_A_PROMPT, *_OF_AN_OUTPUT, "pooling")
EVENTS = ("chunking", "prefix hits", "preemption", "host tier", "disaggregation")
PAST = ("sleep", "weight update")  # of every engine
_KINDS_OF_CACHE = ("latent attention", "sliding window", "recurrent state")
OF_A_FAMILY = ("experts", "sparse attention", *_KINDS_OF_CACHE)
SETTINGS = ("FP8 cache", "images", "batch invariance", "routes", "TP", "PP", "lanes")
FEATURES = (*OPTIONS, *EVENTS, *PAST, *DRAFTERS, "quantized weights", *OF_A_FAMILY, *SETTINGS)

FAMILIES = {
    "minimax_m2": ("experts",),
    "glm4_moe": ("experts",),
    "deepseek_v3": ("experts", "latent attention"),
    "deepseek_v32": ("experts", "latent attention", "sparse attention"),
    "glm_moe_dsa": ("experts", "latent attention", "sparse attention"),
    "gemma3_text": ("sliding window",),
    "gemma4_text": ("experts", "sliding window"),
    "gpt_oss": ("experts", "sliding window"),
    "qwen3_5_text": ("recurrent state",),
    "qwen3_5_moe_text": ("experts", "recurrent state"),
    "qwen3_next": ("experts", "recurrent state"),
}


def pairs(features):
    return set(map(frozenset, combinations(features, 2)))


def _across(some, others):
    return set(map(frozenset, product(some, others)))


# Which pairs, and why.
EXCEPTIONS = [
    ("Two drafters", pairs(DRAFTERS), "An engine has one."),
    (
        "A drafter, and beam search or a logits processor",
        _across(DRAFTERS, ["beam search", "logits processor"]),
        "Such a request waits for the caller's side at each token, so it gets no drafts. Others in the same steps do.",
    ),
    (
        "Pooling, and a drafter, routes or an option for the output",
        _across(["pooling"], [*DRAFTERS, "routes", *_OF_AN_OUTPUT]),
        "A pooled request ends with its prompt.",
    ),
    ("Routes and beam search", pairs(["routes", "beam search"]), "Beams return no routes."),
    ("Two of " + ", ".join(_KINDS_OF_CACHE), pairs(_KINDS_OF_CACHE), "No supported family has two."),
    (
        "Sparse attention, and sliding window or recurrent state",
        _across(["sparse attention"], ["sliding window", "recurrent state"]),
        "Sparse attention is a form of latent attention.",
    ),
    ("MTP and sliding window", pairs(["MTP", "sliding window"]), "No supported family has both."),
    (
        "Images, and latent or sparse attention",
        _across(["images"], ["latent attention", "sparse attention"]),
        "No supported family has both.",
    ),
]
EXCEPTED = set().union(*(excepted for _, excepted, _ in EXCEPTIONS))


@dataclass(frozen=True)
class Case:
    """One engine. Every case runs all the options, and meets all the events."""

    drafter: str
    family: str
    weights: str | None = None
    settings: tuple[str, ...] = ()  # TP, PP and lanes each double the ranks. With images, every prompt has two

    @property
    def builds(self):
        return {*FAMILIES[self.family], *self.settings, *(["quantized weights"] if self.weights else [])}

    @property
    def sizes(self):
        """Return those of TP, PP and lanes."""
        return tuple(1 + (layout in self.settings) for layout in ("TP", "PP", "lanes"))

    @property
    def has_short_waves(self):
        """On a CPU, batch invariance computes one token at a time."""
        return "batch invariance" in self.settings

    @property
    def pairs(self):
        return pairs({*OPTIONS, *EVENTS, *PAST, self.drafter, *self.builds}) - EXCEPTED

    def __str__(self):
        return "-".join(filter(None, [self.drafter, self.family, self.weights, *self.settings])).replace(" ", "_")


# Each drafter runs once on a single rank, where the test can watch its graphs.
CASES = [
    Case("ngram", "minimax_m2", "w4a16", ("routes",)),
    Case("ngram", "deepseek_v32", "fp8-channel", ("FP8 cache",)),
    Case("draft model", "gemma3_text", "nvfp4-modelopt", ("FP8 cache",)),
    Case("draft model", "qwen3_5_text", None, ("FP8 cache", "images", "batch invariance")),
    Case("EAGLE-3", "deepseek_v3", "gptq", ("FP8 cache",)),
    Case("EAGLE-3", "qwen3_next", None, ("batch invariance", "routes")),
    Case("MTP", "glm4_moe", "awq", ("FP8 cache", "routes")),
    Case("ngram", "qwen3_5_moe_text", "w4a16", ("images", "routes", "lanes")),
    Case("draft model", "gpt_oss", "mxfp4", ("FP8 cache", "TP", "lanes")),
    Case("MTP", "glm_moe_dsa", None, ("batch invariance", "lanes")),
    Case("EAGLE-3", "deepseek_v32", None, ("PP", "lanes")),
    Case("ngram", "gpt_oss", "mxfp4", ("FP8 cache", "batch invariance", "TP", "PP")),
    Case("draft model", "glm_moe_dsa", None, ("routes", "TP", "PP")),
    Case("EAGLE-3", "gemma4_text", None, ("images", "routes", "TP", "PP")),
    Case("MTP", "qwen3_5_text", None, ("images", "TP", "PP")),
]
