"""The way from any protocol to numbers in place of text."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.admission.pairs import Pair, PairOptions, is_pair_template
from tokenmill.admission.pooling_recipe import Vector
from tokenmill.admission.tasks import CheckedTask
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import PoolingParams
from tokenmill.frontend.request import Request
from tokenmill.frontend.scoring import plan_scoring
from tokenmill.server.fields import PromptFields
from tokenmill.server.generation import Generation
from tokenmill.server.service import Prompts, Service
from tokenmill.web.off_loop import body_bytes, off_loop

NUMBER_BYTES = 20  # in a reply, roughly
_MAX_NUMBERS = 1 << 24  # in one reply with a vector for each token


@dataclass(frozen=True)
class Pooled:
    service: Service
    generation: Generation
    task: CheckedTask

    def values_of(self, request: Request) -> Vector:
        return self.service.engine.pooling.values_of(request, self.task)

    @property
    def num_bytes(self) -> int:
        """About how long its reply will be."""
        return sum(len(request.pooled or b"") for request in self.generation.requests) // 4 * NUMBER_BYTES


class ScoreFields(PromptFields):
    use_activation: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


async def check_task(service: Service, params: PoolingParams, task: str | None) -> CheckedTask:
    """The first time, this reads the checkpoint's files."""
    return await service.on_thread(lambda: service.engine.pooling.tasks.check(params, task))


async def pool(
    service: Service,
    id_prefix: str,
    body: PromptFields,
    prompts: Prompts,
    task: CheckedTask,
    tokenization: Mapping[str, Any],
) -> Pooled:
    adapters = service.adapters_of(body.model)
    num_numbers = 0

    def prepare(request_id: str, prompt: dict[str, Any]) -> Request:
        nonlocal num_numbers
        request = service.engine.pooling.prepare(request_id, prompt, task, body.priority, tokenization, *adapters)
        num_numbers += len(request.prompt_token_ids) * task.width if task.pool.pooling == "all" else 0
        if num_numbers > _MAX_NUMBERS:
            raise InvalidRequestError(f"The reply would hold over {_MAX_NUMBERS} numbers. Send less text.", "input")
        return request

    generation = await service.submit(id_prefix, body, prompts, lambda: prepare)
    async for _ in generation.pieces():
        pass
    return Pooled(service, generation, task)


async def score(
    service: Service, id_prefix: str, body: ScoreFields, pairs: list[Pair]
) -> tuple[Generation, list[float]]:
    service.check_model(body.model)
    pooling = service.engine.pooling
    params = PoolingParams(use_activation=body.use_activation, activation=body.activation, softmax=body.softmax)
    options = PairOptions(
        tokenization=body.tokenization(),
        template=service.chat_template if is_pair_template(service.chat_template) else None,
        template_options=(service.args.default_chat_template_kwargs or {}) | body.chat_template_kwargs,
        instruction=body.instruction,
        max_query_tokens=body.max_tokens_per_query,
        max_document_tokens=body.max_tokens_per_doc,
    )
    scoring = await service.on_thread(lambda: plan_scoring(pooling, pairs, params, options))
    prompts = Prompts(scoring.num_prompts, scoring.prompts)
    pooled = await pool(service, id_prefix, body, prompts, scoring.task, scoring.tokenization)

    def finish() -> list[float]:
        outputs = [pooling.output_of(request, scoring.task) for request in pooled.generation.requests]
        return [each.outputs.score for each in scoring.scores(outputs)]

    return pooled.generation, await off_loop(finish, pooled.num_bytes + body_bytes.get())


def to_base64(values: Vector) -> str:
    return base64.b64encode(np.ascontiguousarray(values, np.float32).data).decode()
