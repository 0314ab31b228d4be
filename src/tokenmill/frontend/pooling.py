"""Requests that end in numbers instead of text: embeddings, classes, rewards and scores."""

import functools
from collections.abc import Mapping
from typing import Any

from tokenmill.admission.pooling_recipe import Vector
from tokenmill.admission.tasks import CheckedTask, Tasks
from tokenmill.core.errors import RequestFailedError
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


class PoolingRequests:
    """Prepares them, and makes their outputs of what the engine returns."""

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
