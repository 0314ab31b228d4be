"""Requests that end in numbers instead of text: embeddings, classes, rewards, and the scores of pairs."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tokenmill.admission.pairs import Pair, PairOptions, PairWriter
from tokenmill.admission.pooling import Vector
from tokenmill.admission.tasks import CheckedTask, Tasks
from tokenmill.core.errors import InvalidRequestError, RequestFailedError
from tokenmill.core.pooling import PoolingParams
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.request import Request


class Pooler:
    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self._one_step = frontend.preparer.check_params(SamplingParams(temperature=0, max_tokens=1, detokenize=False))

    @functools.cached_property
    def tasks(self) -> Tasks:
        return Tasks(self.frontend.config, self.frontend.info, self.frontend.tokenizer)

    def prepare(
        self,
        request_id: str,
        prompt: Any,
        task: CheckedTask,
        priority: int = 0,
        tokenization: Mapping[str, Any] | None = None,
        *adapter_requests: object,
    ) -> Request:
        tokenization = self.tasks.tokenization(task, prompt, tokenization)
        prompt = self.tasks.recipe.adapt(prompt)
        return self.frontend.preparer.prepare(
            request_id, prompt, self._one_step, priority, tokenization, *adapter_requests, pool=task.pool
        )

    def values_of(self, request: Request, task: CheckedTask) -> Vector:
        if request.pooled is None:
            raise request.error or RequestFailedError("The request was aborted.")
        return self.tasks.finish(task, request.pooled, request.prompt_token_ids)

    def output_of(self, request: Request, task: CheckedTask) -> PoolingRequestOutput:
        values = self.values_of(request, task)
        prompt = request.prompt_token_ids, request.num_cached_tokens
        if task.name == "embed":
            return EmbeddingRequestOutput(request.id, EmbeddingOutput(values.tolist()), *prompt)
        if task.name == "classify":
            return ClassificationRequestOutput(request.id, ClassificationOutput(values.tolist()), *prompt)
        if task.name == "score":
            return ScoringRequestOutput(request.id, ScoringOutput(values.item()), *prompt)
        import torch

        return PoolingRequestOutput(request.id, PoolingOutput(torch.tensor(values)), *prompt)


class Scoring:
    """The prompts by which some pairs are scored. A model for embeddings gets each text once, and gives cosines."""

    def __init__(self, pooler: Pooler, pairs: list[Pair], params: PoolingParams, options: PairOptions) -> None:
        tasks = pooler.tasks
        self._pairs = pairs
        self._texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        self._writer = None
        self.tokenization: Mapping[str, Any] = options.tokenization
        if not tasks.scores_pairs:
            if options.instruction or options.template or options.max_query_tokens or options.max_document_tokens:
                message = (
                    "A model for embeddings scores texts as they are. Leave out instructions, templates and limits."
                )
                raise InvalidRequestError(message, "model")
            self.task = tasks.check(_for_any_task(params), "embed")
            return
        self.task = tasks.check(_for_any_task(params), "score")
        tokenization = {"truncate_prompt_tokens": params.truncate_prompt_tokens, **options.tokenization}
        template_options = tasks.recipe.template_options | dict(options.template_options)
        options = dataclasses.replace(options, tokenization=tokenization, template_options=template_options)
        max_length = tasks.recipe.max_length or tasks.tokenizer_limit
        self._writer = PairWriter(pooler.frontend.require_tokenizer(), pooler.frontend.info, max_length, options)
        self._pairs = [(tasks.recipe.adapt(query), tasks.recipe.adapt(document)) for query, document in pairs]
        self.tokenization = {}

    @property
    def num_prompts(self) -> int:
        return len(self._pairs if self._writer else self._texts)

    def prompts(self) -> Iterator[dict[str, Any]]:
        return self._writer.prompts(self._pairs) if self._writer else ({"prompt": text} for text in self._texts)

    def scores(self, outputs: list[Any]) -> list[ScoringRequestOutput]:
        """Return a result for each pair, given that of each prompt."""
        if self._writer:
            return outputs
        by_text = dict(zip(self._texts, outputs, strict=True))
        return [_cosine(by_text[query], by_text[document]) for query, document in self._pairs]


def _for_any_task(params: Any) -> Any:
    return dataclasses.replace(params, task=None) if isinstance(params, PoolingParams) else params


def _cosine(query: EmbeddingRequestOutput, document: EmbeddingRequestOutput) -> ScoringRequestOutput:
    first, second = (np.array(each.outputs.embedding) for each in (query, document))
    cosine = first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-12)
    return ScoringRequestOutput(
        request_id=f"{query.request_id}_{document.request_id}",
        outputs=ScoringOutput(float(cosine)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
    )
