"""Offline generation: prompts in, finished outputs back."""

import copy
import itertools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.api.args import EngineArgs
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.metrics import Metric, to_metrics
from tokenmill.api.progress import Progress
from tokenmill.api.prompts import PromptType
from tokenmill.api.request import Request
from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.text.chat import Message, read_chat_template, render_chat


class LLM:
    """A model, ready to generate. The keywords are the fields of `EngineArgs`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **engine_args: Any,
    ) -> None:
        self._model_name, self._chat_template = str(model), read_chat_template(chat_template)
        self.llm_engine = LLMEngine(EngineArgs(model, tokenizer=tokenizer, **engine_args))
        self.frontend = self.llm_engine.frontend
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()  # calls from several threads take turns

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        *,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. A request that fails has `error` set; the others finish."""
        all_prompts = _list_prompts(prompts, prompt_token_ids)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_each("sampling_params", sampling_params, len(all_prompts))
        priorities = _one_each("priority", 0 if priority is None else priority, len(all_prompts))
        loras = _one_each("lora_request", lora_request, len(all_prompts))

        def prepare() -> Iterator[Request]:
            for index, (prompt, params) in enumerate(zip(all_prompts, all_params, strict=True)):
                if isinstance(params, SamplingParams):
                    params = copy.copy(params)
                    params.output_kind = RequestOutputKind.FINAL_ONLY
                try:
                    yield self.frontend.prepare(
                        next(self._request_ids), prompt, params, priorities[index], tokenization_kwargs, loras[index]
                    )
                except InvalidRequestError as error:
                    where = f"Prompt {index}: " if len(all_prompts) > 1 else ""
                    raise InvalidRequestError(f"{where}{error}", error.param) from error.__cause__

        with self._lock:
            return self._run(prepare(), len(all_prompts), use_tqdm)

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
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        if chat_template_content_format not in ("auto", "string"):
            raise checks.refuse("chat_template_content_format", "auto or string", chat_template_content_format)
        tokenizer = self.frontend.require_tokenizer()
        template = read_chat_template(chat_template) or self._chat_template
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        given = checks.items("messages", messages, "messages")
        conversations = given if given and isinstance(given[0], list | tuple) else [given]
        texts = [render_chat(tokenizer, conversation, template, **options) for conversation in conversations]
        tokenization = {"add_special_tokens": False, **(tokenization_kwargs or {})}  # the template has written them
        return self.generate(texts, sampling_params, None, use_tqdm, lora_request, tokenization_kwargs=tokenization)

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.frontend.sampling_defaults)

    def get_metrics(self) -> list[Metric]:
        return to_metrics(self.frontend.stats, self._model_name)

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def _run(self, requests: Iterator[Request], count: int, use_tqdm: bool | Callable[..., Any]) -> list[RequestOutput]:
        frontend, progress = self.frontend, Progress(use_tqdm, count, self.frontend.stats)
        accepted: list[Request] = []
        try:
            # The engine starts on the first full step while later prompts are still being prepared.
            for batch in _in_batches(requests, frontend.info.capacity.max_step_tokens):
                accepted += batch
                frontend.submit(batch)
            unfinished, outputs = set(accepted), {}
            while unfinished:
                finished = unfinished.intersection(frontend.absorb(frontend.receive()))
                unfinished -= finished
                outputs.update({request: request.output() for request in finished})
                progress.update(len(finished), frontend.stats)
        finally:
            frontend.abort(request.id for request in accepted)
            progress.close()
        return [outputs[request] for request in accepted]


def _in_batches(requests: Iterator[Request], num_tokens: int) -> Iterator[list[Request]]:
    batch, size = [], 0
    for request in requests:
        batch.append(request)
        size += len(request.prompt_token_ids)
        if size >= num_tokens:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _list_prompts(prompts: Any, prompt_token_ids: Any) -> list[Any]:
    if prompt_token_ids is not None:  # the old spelling, where `prompts` only labels the ids
        all_ids = _list_prompts(prompt_token_ids, None)
        texts = _one_each("prompts", prompts, len(all_ids))
        return [{"prompt_token_ids": ids, "prompt": text} for ids, text in zip(all_ids, texts, strict=True)]
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "is_floating_point"):
        raise InvalidRequestError("Put a tensor in a dict, as prompt_embeds or prompt_token_ids.", "prompts")
    listed = checks.items("prompts", prompts, "prompts")
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"There are {count} prompts but {len(value)} {name}. Give one, or one each.", name)
    return value
