"""Scores pairs of a query and a document. A reranker reads each pair, and a model for embeddings each text."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from tokenmill.admission.pairs import Pair, PairOptions, PairWriter
from tokenmill.admission.tasks import CheckedTask
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import PoolingParams
from tokenmill.frontend.pooling import PoolingRequests
from tokenmill.frontend.pooling_outputs import EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput


class Scoring(Protocol):
    """The prompts by which some pairs are scored, and how they are to be run."""

    task: CheckedTask
    tokenization: Mapping[str, Any]
    num_prompts: int

    def prompts(self) -> Iterator[dict[str, Any]]: ...

    def scores(self, outputs: list[Any]) -> list[ScoringRequestOutput]:
        """Return a result for each pair, given that of each prompt."""


def plan_scoring(pooling: PoolingRequests, pairs: list[Pair], params: PoolingParams, options: PairOptions) -> Scoring:
    if not isinstance(params, PoolingParams):
        raise checks.refuse("pooling_params", "a PoolingParams", params)
    params = dataclasses.replace(params, task=None)  # the model decides it
    kind = _ByReranker if pooling.tasks.scores_pairs else _ByCosine
    return kind(pooling, pairs, params, options)


class _ByReranker(Scoring):
    def __init__(
        self, pooling: PoolingRequests, pairs: list[Pair], params: PoolingParams, options: PairOptions
    ) -> None:
        tasks = pooling.tasks
        recipe = tasks.recipe
        self.task = tasks.check(params, "score")
        self.tokenization = {}  # the writer has cut each pair already
        self.num_prompts = len(pairs)
        options = dataclasses.replace(
            options,
            tokenization={"truncate_prompt_tokens": params.truncate_prompt_tokens, **options.tokenization},
            template_options=recipe.template_options | dict(options.template_options),
        )
        max_length = recipe.max_length or tasks.tokenizer_limit
        self._writer = PairWriter(pooling.frontend.require_tokenizer(), pooling.frontend.info, max_length, options)
        self._pairs = [(recipe.adapt(query), recipe.adapt(document)) for query, document in pairs]

    def prompts(self) -> Iterator[dict[str, Any]]:
        return self._writer.prompts(self._pairs)

    def scores(self, outputs: list[Any]) -> list[ScoringRequestOutput]:
        return outputs


class _ByCosine(Scoring):
    """A text is embedded once, however many pairs have it."""

    def __init__(
        self, pooling: PoolingRequests, pairs: list[Pair], params: PoolingParams, options: PairOptions
    ) -> None:
        if options.instruction or options.template or options.max_query_tokens or options.max_document_tokens:
            message = "A model for embeddings scores texts as they are. Leave out instructions, templates and limits."
            raise InvalidRequestError(message, "model")
        self._pairs = pairs
        self._texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        self.task = pooling.tasks.check(params, "embed")
        self.tokenization = options.tokenization
        self.num_prompts = len(self._texts)

    def prompts(self) -> Iterator[dict[str, Any]]:
        return ({"prompt": text} for text in self._texts)

    def scores(self, outputs: list[Any]) -> list[ScoringRequestOutput]:
        by_text = dict(zip(self._texts, outputs, strict=True))
        return [_cosine(by_text[query], by_text[document]) for query, document in self._pairs]


def _cosine(query: EmbeddingRequestOutput, document: EmbeddingRequestOutput) -> ScoringRequestOutput:
    first, second = (np.array(each.outputs.embedding) for each in (query, document))
    cosine = first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)
    return ScoringRequestOutput(
        request_id=f"{query.request_id}_{document.request_id}",
        outputs=ScoringOutput(float(cosine)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
    )
