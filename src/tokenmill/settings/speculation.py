"""Reads speculative_config, and the flags that are short for its keys."""

from typing import Any

from tokenmill.core import checks
from tokenmill.core.config import Speculation
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.precision import QUANTIZATIONS
from tokenmill.settings.sources import read_source
from tokenmill.settings.values import read_choice, read_json_object, read_size, unchanged, without_none

_DRAFTERS: dict[str, Any] = {
    "auto": None,
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "glm4_moe_lite_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "ngram_gpu": "ngram",
    **unchanged("ngram", "draft_model", "eagle3", "mtp"),
}
# The flags that are short for a key of speculative_config.
_SPECULATIVE_FLAGS = {
    "speculative_model": "model",
    "spec_model": "model",
    "spec_method": "method",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_max_model_len": "max_model_len",
    "speculative_model_quantization": "quantization",
}
_MAX_DRAFTS = 128
_MAX_NGRAM = 32  # a longer match would hardly ever choose differently


def read_speculation(args: EngineArgs) -> Speculation | None:
    """What is not supported only earns a warning, since the tokens are the same without it."""
    flags = without_none({flag: getattr(args, flag) for flag in _SPECULATIVE_FLAGS})
    from_flags = {_SPECULATIVE_FLAGS[flag]: value for flag, value in flags.items()}
    from_config = read_json_object("speculative_config", args.speculative_config)
    unread = from_flags | without_none(from_config)  # each key is popped as it is read
    model = unread.pop("model", None)
    method = str(unread.pop("method", "auto")).lower()
    if model in ("[ngram]", "ngram"):
        model = None
        method = "ngram"
    lacks_model = model is None and method in ("auto", "draft_model", "eagle3")
    if method not in _DRAFTERS or lacks_model:
        if method != "auto" or unread:
            logger.warning(
                "Nothing is drafted. The methods are ngram and mtp and, given a model, draft_model and eagle3."
            )
        return None

    source = read_source("model", args.model, args.revision, args)
    if model is not None and model != source.name:
        revision = unread.pop("revision", None)
        source = read_source("The model of speculative_config", model, revision, args)
    quantization = unread.pop("quantization", None)
    max_drafts = unread.pop("num_speculative_tokens", 4)
    max_ngram = unread.pop("prompt_lookup_max", 0)
    max_model_len = unread.pop("max_model_len", None)
    adapts = unread.pop("adaptive", True)
    speculation = Speculation(
        method=_DRAFTERS[method],
        source=source,
        quantization=read_choice("quantization", quantization, QUANTIZATIONS),
        max_drafts=checks.integer("num_speculative_tokens", max_drafts, 0, _MAX_DRAFTS),
        max_ngram=min(checks.integer("prompt_lookup_max", max_ngram, 0) or 5, _MAX_NGRAM),
        max_model_len=read_size("max_model_len", max_model_len),
        adapts=bool(adapts),
    )
    if unread:
        logger.info("These keys of speculative_config have no effect here: %s.", ", ".join(map(repr, unread)))
    return speculation if speculation.max_drafts else None
