"""The one path from any protocol to the engine."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import fastapi

from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.core import checks
from tokenmill.core.adapters import AdapterRequest, LoRARequest
from tokenmill.core.errors import ConfigError, InvalidRequestError
from tokenmill.core.log import logger
from tokenmill.core.outputs import CompletionOutput, RequestOutput
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.request import Request
from tokenmill.frontend.streams import Stream
from tokenmill.server.fields import PromptFields, SamplingFields
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, named_adapters
from tokenmill.text.chat import read_chat_template
from tokenmill.text.tool_formats import TOOL_FORMATS
from tokenmill.web.wire import HttpError, Json

Result = TypeVar("Result")
Prompts = Callable[[], list[dict[str, Any]]]  # called on a thread, since decoding and templates take time


@dataclass(frozen=True)
class Piece:
    """What is new in one choice. Without streaming, each choice comes as a single piece."""

    index: int
    is_first: bool
    new: CompletionOutput
    request: RequestOutput


@dataclass
class Generation:
    id: str
    model: str
    requests: list[Request]
    stream: Stream
    created: int = field(default_factory=lambda: int(time.time()))
    num_generated: dict[int, int] = field(default_factory=dict)  # by choice

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        n = self.requests[0].params.n
        async for outputs in self.stream:
            pieces = []
            for prompt_index, output in outputs:
                for new in output.outputs:
                    index = prompt_index * n + new.index
                    is_first = index not in self.num_generated
                    pieces.append(Piece(index=index, is_first=is_first, new=new, request=output))
                    self.num_generated[index] = self.num_generated.get(index, 0) + len(new.token_ids)
            yield pieces

    def usage(self) -> Json:
        num_prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        num_generated = sum(self.num_generated.values())
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(request.num_cached_tokens for request in self.requests)},
        }


class Service:
    """An engine with a name and limits. Whatever a task starts here is aborted when that task ends."""

    def __init__(self, engine_args: EngineArgs, args: ServerArgs) -> None:
        self.args = args
        self.engine_args = engine_args
        names = engine_args.served_model_name or str(engine_args.model)
        self.model_names = [names] if isinstance(names, str) else names
        self.chat_template = read_chat_template(args.chat_template)
        parser = engine_args.tool_call_parser
        if parser and parser not in TOOL_FORMATS:
            raise ConfigError(f"tool_call_parser must be one of {', '.join(TOOL_FORMATS)}, got {parser!r}.")
        adapters = named_adapters(engine_args.lora_modules, args.prompt_adapters)
        all_names = [*self.model_names, *(adapter.name for adapter in adapters)]
        for adapter in adapters:
            if all_names.count(adapter.name) > 1:
                raise ConfigError(f"The name {adapter.name!r} is given twice. Each adapter needs its own.")
        self.engine = AsyncLLMEngine(engine_args)
        self.frontend = self.engine.frontend
        try:
            for adapter in adapters:
                self.frontend.adapters.add(adapter)
        except InvalidRequestError as error:
            self.engine.shutdown()
            raise ConfigError(str(error)) from None
        self.started = int(time.time())
        self._ids = itertools.count()
        self._preparing: set[Future[Any]] = set()
        # Grammars have threads of their own, so that slow ones cannot hold up other requests.
        self._threads = ThreadPoolExecutor(32, "tokenmill-prepare")
        self._grammar_threads = ThreadPoolExecutor(16, "tokenmill-prepare-grammar")

    async def generate(
        self,
        id_prefix: str,
        body: SamplingFields,
        prompts: Prompts,
        overrides: Mapping[str, Any],
        *,
        default_max_tokens: int | None = None,
        markers: tuple[str, ...] = (),
    ) -> Generation:
        """Start generating. `overrides` are the fields of SamplingParams that the protocol spells in its own way."""
        output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        given: Json = {**body.sampling(), **overrides, "output_kind": output_kind}
        params = self._sampling_params(given, default_max_tokens, body.use_beam_search)
        tokenization = body.tokenization()
        lora, prompt_adapter = self.adapters_of(body.model)
        if body.truncate_prompt_tokens == -1:  # keep what fits beside the output
            tokenization["truncate_prompt_tokens"] = self._prompt_room(prompt_adapter, given.get("max_tokens", 1))

        def prepare(request_id: str, prompt: dict[str, Any]) -> Request:
            request = self.frontend.prepare(
                request_id, prompt, params, body.priority, tokenization, lora, prompt_adapter, markers=markers
            )
            self._check_context_length(len(request.prompt_token_ids), given.get("max_tokens", 0))
            return request

        return await self.submit(id_prefix, body, prompts, prepare, params)

    async def submit(
        self,
        id_prefix: str,
        body: PromptFields,
        prompts: Prompts,
        prepare: Callable[[str, dict[str, Any]], Request],
        params: SamplingParams | None = None,
    ) -> Generation:
        """Prepare every prompt, and only then queue them all."""
        model = self.check_model(body.model)

        def prepare_all() -> list[Request]:
            all_prompts = prompts()
            sequences_per_prompt = max(params.n, params.best_of or 1) if params else 1
            self.check_count(len(all_prompts) * sequences_per_prompt)
            requests = []
            for prompt in all_prompts:
                request_id = str(next(self._ids))
                requests.append(prepare(request_id, prompt | {"cache_salt": body.cache_salt}))
            return requests

        has_grammar = bool(params and params.structured_outputs)
        requests = await self.on_thread(prepare_all, has_grammar)
        stream = self.engine.streams.open(requests)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: stream.close())
        generation_id = id_prefix + (body.request_id or uuid.uuid4().hex)
        generation = Generation(id=generation_id, model=model, requests=requests, stream=stream)
        self._log(generation)
        return generation

    @property
    def is_preparing(self) -> bool:
        return bool(self._preparing)

    async def on_thread(self, work: Callable[[], Result], has_grammar: bool = False) -> Result:
        """Do a request's slow work away from the event loop, if the queue has room for it."""
        self.frontend.check_alive()
        num_waiting = self.frontend.num_sequences + len(self._preparing) - self.frontend.info.capacity.num_rows
        if num_waiting >= self.args.max_queued_requests:
            raise HttpError(
                429, f"The queue is full, at {num_waiting} requests. Try again, or raise --max-queued-requests."
            )
        threads = self._grammar_threads if has_grammar else self._threads
        future = threads.submit(work)
        self._preparing.add(future)  # a thread cannot be stopped, so it counts as queued even after a hang-up
        future.add_done_callback(self._preparing.discard)
        return await asyncio.wrap_future(future)

    def check_model(self, name: str | None) -> str:
        """Refuse an unknown `model`, and return the name that the reply carries."""
        if name and name in self.frontend.adapters.named:
            return name
        if name and name not in self.model_names:
            raise HttpError(
                404, f"The model {name[:200]!r} does not exist. This server has {self.model_names[0]!r}.", "model"
            )
        return self.model_names[0]

    def adapter_named(self, name: str) -> AdapterRequest | None:
        adapter_request, _ = self.frontend.adapters.named.get(name, (None, None))
        return adapter_request

    def adapters_of(self, name: str | None) -> tuple[object, object]:
        """Return the LoRA and the prompt adapter that a request's `model` stands for."""
        adapter = self.adapter_named(self.check_model(name))
        return (adapter, None) if isinstance(adapter, LoRARequest) else (None, adapter)

    def check_count(self, num_sequences: int) -> None:
        if not num_sequences:
            raise InvalidRequestError("The request has no prompt. Give at least one.", "prompt")
        limit = self.args.max_prompts_per_request
        if num_sequences > limit:
            raise InvalidRequestError(
                f"The request has {num_sequences} prompts, times n. Send at most {limit} (--max-prompts-per-request).",
                "prompt",
            )

    def _sampling_params(self, given: Json, default_max_tokens: int | None, is_beam_search: bool) -> SamplingParams:
        """The request's settings win over the model's defaults, and those over the protocol's."""
        defaults = self.frontend.sampling_defaults
        if is_beam_search:  # the model's other defaults are about drawing tokens, which a search does not do
            defaults = {name: value for name, value in defaults.items() if name in ("max_tokens", "repetition_penalty")}
        settings: Json = {"max_tokens": default_max_tokens, **defaults, **given}
        params = SamplingParams(**settings)
        for name, count in (("n", params.n), ("best_of", params.best_of or 1)):
            if count > self.args.max_n:
                raise checks.refuse(name, f"at most {self.args.max_n} (--max-n)", count)
        return params

    def _prompt_room(self, prompt_adapter: object, max_tokens: int) -> int:
        soft_prompt = self.frontend.adapters.soft_prompt(prompt_adapter)
        num_virtual_tokens = soft_prompt.num_tokens if soft_prompt else 0
        return max(self.frontend.info.max_model_len - num_virtual_tokens - max_tokens, 1)

    def _check_context_length(self, num_prompt_tokens: int, max_tokens: int) -> None:
        length = self.frontend.info.max_model_len
        if num_prompt_tokens + max_tokens > length:
            raise InvalidRequestError(
                f"This model's maximum context length is {length} tokens, but the prompt has {num_prompt_tokens} and "
                f"max_tokens is {max_tokens}. Shorten the prompt, or lower max_tokens to {length - num_prompt_tokens}.",
                "max_tokens",
            )

    def _log(self, generation: Generation) -> None:
        if self.engine_args.enable_log_requests or self.engine_args.disable_log_requests is False:
            for request in generation.requests:
                prompt = (request.prompt_text or request.prompt_token_ids)[: self.engine_args.max_log_len]
                logger.info("Request %r: %r", generation.id, prompt)  # as literals, which cannot forge a log line


async def _service(request: fastapi.Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, fastapi.Depends(_service)]
RequestId = Annotated[str | None, fastapi.Header(alias="X-Request-Id")]
