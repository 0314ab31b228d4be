"""Offline generation: prompts in, finished outputs back."""

import contextlib
import copy
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from tokenmill.admission.admission import CheckedParams
from tokenmill.admission.pairs import PairOptions, is_pair_template, list_pairs
from tokenmill.admission.prompts import PromptType
from tokenmill.api import profiling
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.metrics import Metric, Vector, to_metrics
from tokenmill.api.offline_calls import OfflineCalls
from tokenmill.api.training import PauseMode, TrainerCalls
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.outputs import BeamSearchOutput, RequestOutput
from tokenmill.core.pooling import PoolingParams
from tokenmill.core.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams, to_sampling_params
from tokenmill.frontend.beams import BeamSearch
from tokenmill.frontend.pooling import PoolingRequests
from tokenmill.frontend.pooling_outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.request import Request
from tokenmill.frontend.scoring import plan_scoring
from tokenmill.settings.args import EngineArgs
from tokenmill.text.chat.messages import Message
from tokenmill.text.chat.templates import Rendering, check_content_format, read_chat_template


class LLM(TrainerCalls):
    """A model, ready to generate. The keywords are the fields of `EngineArgs`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **engine_args: Any,
    ) -> None:
        self._model_name = str(model)
        self._chat_template = read_chat_template(chat_template)
        self.llm_engine = LLMEngine(EngineArgs(model, tokenizer=tokenizer, **engine_args))
        super().__init__(self.llm_engine.frontend)
        self._calls = OfflineCalls(self.llm_engine)
        self._pooling = PoolingRequests(self.frontend)

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        prompt_adapter_request: object = None,
        *,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. A request that fails has `error` set; the others finish."""
        if prompt_token_ids is None:
            all_prompts = _list_prompts(prompts)
        else:
            all_prompts = _list_token_prompts(prompt_token_ids, texts=prompts)
        if mm_processor_kwargs:  # a prompt's own win
            shared = {"mm_processor_kwargs": mm_processor_kwargs}
            all_prompts = [{**shared, **each} if isinstance(each, Mapping) else each for each in all_prompts]
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_each("sampling_params", sampling_params, len(all_prompts))
        priorities = _one_each("priority", 0 if priority is None else priority, len(all_prompts))
        loras = _one_each("lora_request", lora_request or None, len(all_prompts))
        soft_prompts = _one_each("prompt_adapter_request", prompt_adapter_request or None, len(all_prompts))

        checked: dict[int, CheckedParams] = {}  # by identity, so that prompts with the same parameters share the work

        def prepare(request_id: str, index: int) -> Request:
            given = all_params[index]
            if id(given) not in checked:
                checked[id(given)] = self.frontend.preparer.check_params(_final_only(given))
            return self.frontend.preparer.prepare(
                request_id,
                next(read_prompts),
                checked[id(given)],
                priority=priorities[index],
                tokenization=tokenization_kwargs,
                lora_request=loras[index],
                prompt_adapter_request=soft_prompts[index],
            )

        def finish(request: Request, _: int) -> RequestOutput:
            return request.output()

        with contextlib.closing(self.frontend.pictures.read_ahead(all_prompts)) as read_prompts:
            return self._calls.run(prepare, finish, len(all_prompts), use_tqdm)

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: object = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Return each prompt's best sequences, in order."""
        all_prompts = _list_prompts(prompts)
        sampling = to_sampling_params(params)
        checked = self.frontend.preparer.check_params(sampling)
        loras = _one_each("lora_request", lora_request, len(all_prompts))
        if concurrency_limit is None:  # enough to fill the engine; more would evict each other's blocks between rounds
            concurrency_limit = max(2 * self.frontend.info.capacity.num_rows // sampling.n, 1)
        max_open = checks.integer("concurrency_limit", concurrency_limit, 1)

        def prepare(request_id: str, index: int) -> Request:
            return self.frontend.preparer.prepare(request_id, all_prompts[index], checked, lora_request=loras[index])

        def finish(search: Request, _: int) -> BeamSearchOutput:
            return cast(BeamSearch, search).beams()

        return self._calls.run(prepare, finish, len(all_prompts), use_tqdm, max_open)

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return one embedding per prompt, in order."""
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        return self._pool("embed", _list_prompts(prompts), pooling_params, tokenization, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Return each prompt's probability of each class."""
        all_prompts = _list_prompts(prompts)
        return self._pool("classify", all_prompts, pooling_params, tokenization_kwargs, lora_request, use_tqdm)

    def encode(
        self,
        prompts: PromptType | Iterable[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """Return each prompt's numbers for any task, as `outputs.data`. By default, the task is the model's own."""
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        return self._pool(pooling_task, _list_prompts(prompts), pooling_params, tokenization, lora_request, use_tqdm)

    def reward(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """Return what the head gives for each token. The last row of `outputs.data` is the whole prompt's reward."""
        classifier = self._pooling.tasks.classifier
        if pooling_params is None and classifier and len(classifier.labels) == 1:
            pooling_params = PoolingParams(use_activation=False)
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        all_prompts = _list_prompts(prompts)
        return self._pool("token_classify", all_prompts, pooling_params, tokenization, lora_request, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Return how well each document of `data_2` fits one query, or each its own, in order."""
        own_template = self._chat_template if is_pair_template(self._chat_template) else None
        options = PairOptions(
            tokenization=_with_truncation(tokenization_kwargs, truncate_prompt_tokens),
            template=read_chat_template(chat_template) or own_template,
        )
        scoring = plan_scoring(self._pooling, list_pairs(data_1, data_2), pooling_params or PoolingParams(), options)
        prompts = scoring.prompts()

        def prepare(request_id: str, _: int) -> Request:
            return self._pooling.prepare(request_id, next(prompts), scoring.task, 0, scoring.tokenization, lora_request)

        def finish(request: Request, _: int) -> PoolingRequestOutput:
            return self._pooling.output_of(request, scoring.task)

        return scoring.scores(self._calls.run(prepare, finish, scoring.num_prompts, use_tqdm))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        check_content_format(chat_template_content_format)
        template = read_chat_template(chat_template) or self._chat_template
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        rendering = Rendering(template, options, chat_template_content_format)
        prompts: list[Any] = [
            self.frontend.preparer.chat_prompt(each, rendering) for each in _list_conversations(messages)
        ]
        tokenization = {"add_special_tokens": False, **(tokenization_kwargs or {})}  # the template has written them
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            tokenization_kwargs=tokenization,
            mm_processor_kwargs=mm_processor_kwargs,
        )

    def get_partial_results(self) -> list[Any]:
        """Return what the last call that failed or was interrupted had finished: for each prompt, a result or None."""
        return self._calls.partial_results

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.frontend.sampling_defaults)

    def get_metrics(self) -> list[Metric | Vector]:
        return to_metrics(self.frontend.stats, self.frontend.info.capacity.block_size, self._model_name)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        """Pause. Level 1 also frees the cache and parks the weights in host memory, and level 2 drops them."""
        with self._calls.lock:
            self.llm_engine.sleep(level, mode)

    def reset_mm_cache(self) -> None:
        """Let go of the processed images that no open request has."""
        self.frontend.pictures.forget_all()

    def start_profile(
        self, profile_prefix: str | None = None, delay_iterations: int | None = None, max_iterations: int | None = None
    ) -> None:
        """Have the workers record their steps, as profiler_config says."""
        profiling.start_profile(self.frontend, profile_prefix, delay_iterations, max_iterations)

    def stop_profile(self) -> None:
        """Return once the traces are written."""
        profiling.stop_profile(self.frontend)

    def _pool(
        self,
        task: str | None,
        prompts: list[Any],
        params: PoolingParams | Sequence[PoolingParams] | None,
        tokenization: Mapping[str, Any] | None,
        lora_request: object,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[Any]:
        all_params = _one_each("pooling_params", params or PoolingParams(), len(prompts))
        loras = _one_each("lora_request", lora_request, len(prompts))
        distinct = {id(each): each for each in all_params}
        tasks = {key: self._pooling.tasks.check(each, task) for key, each in distinct.items()}

        def prepare(request_id: str, index: int) -> Request:
            own = tasks[id(all_params[index])]
            return self._pooling.prepare(request_id, prompts[index], own, 0, tokenization, loras[index])

        def finish(request: Request, index: int) -> PoolingRequestOutput:
            return self._pooling.output_of(request, tasks[id(all_params[index])])

        return self._calls.run(prepare, finish, len(prompts), use_tqdm)


def _with_truncation(tokenization: Mapping[str, Any] | None, limit: int | None) -> dict[str, Any]:
    return {**(tokenization or {}), **({} if limit is None else {"truncate_prompt_tokens": limit})}


def _final_only(params: Any) -> Any:
    if not isinstance(params, SamplingParams):
        return params
    changed = copy.copy(params)
    changed.output_kind = RequestOutputKind.FINAL_ONLY
    return changed


def _list_prompts(prompts: Any) -> list[Any]:
    """Return a list of prompts, given one or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "is_floating_point"):
        raise InvalidRequestError("Put a tensor in a dict, as prompt_embeds or prompt_token_ids.", "prompts")
    listed = checks.items("prompts", prompts, "prompts")
    is_one_prompt = bool(listed) and isinstance(listed[0], numbers.Integral)
    return [listed] if is_one_prompt else listed


def _list_token_prompts(token_ids: Any, texts: Any) -> list[Any]:
    """Read vLLM's old spelling, where the ids are an argument of their own and the texts only label them."""
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    all_ids = _list_prompts(token_ids)
    all_texts = _one_each("prompts", texts, len(all_ids))
    return [{"prompt_token_ids": ids, "prompt": text} for ids, text in zip(all_ids, all_texts, strict=True)]


def _list_conversations(messages: Any) -> list[Any]:
    """Return a list of conversations, given one or several."""
    listed = checks.items("messages", messages, "messages")
    is_nested = bool(listed) and isinstance(listed[0], list | tuple)
    return listed if is_nested else [listed]


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    """Return a value for each prompt, given one for all of them or one for each."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"There are {count} prompts but {len(value)} {name}. Give one, or one each.", name)
    return list(value)
