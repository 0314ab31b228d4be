"""The arithmetic on a beam's logits. Beam search does it on the host whenever the request's options edit them."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.messages import EMBEDDED, Sampling

Logits = NDArray[np.float32]  # [vocab_size]


def edit_logits(
    logits: Logits, sampling: Sampling, grammar_mask: bytes | None, prompt_ids: list[int], output_ids: list[int]
) -> Logits:
    """Return the logits as the worker would have them before a draw."""
    logits = logits.copy()
    for mask in (grammar_mask, sampling.allowed_tokens):
        if mask is not None:
            is_allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
            logits[is_allowed == 0] = -np.inf
    logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if len(output_ids) < sampling.min_tokens:
        logits[sampling.masked_until_min_tokens] = -np.inf
    for *prefix, last in sampling.bad_words:
        if not prefix or output_ids[-len(prefix) :] == prefix:
            logits[last] = -np.inf

    seen = list({*prompt_ids, *output_ids} - {EMBEDDED})
    penalty = sampling.repetition_penalty
    logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    generated, counts = np.unique(np.array(output_ids, np.int64), return_counts=True)
    logits[generated] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    return logits / np.float32(sampling.temperature or 1)


def log_softmax(logits: Logits) -> Logits:
    below_best = logits - logits.max()
    return below_best - np.log(np.exp(below_best).sum())


def top_ids(values: Logits, count: int) -> list[int]:
    """Return the indices of the `count` largest values, largest first."""
    indices = np.argpartition(-values, min(count, len(values) - 1))[:count]
    return indices[np.argsort(-values[indices])].tolist()
