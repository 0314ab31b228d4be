"""The one path from any protocol to the engine."""

import asyncio
import functools
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.core import checks
from tokenmill.core.adapters import AdapterRequest, LoRARequest
from tokenmill.core.errors import ConfigError, InvalidRequestError, PromptTooLongError
from tokenmill.core.log import logger
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.core.threads import stop_if_abandoned
from tokenmill.frontend.preparer import Parsing
from tokenmill.frontend.request import Request
from tokenmill.frontend.streams import Stream
from tokenmill.server.fields import PromptFields, SamplingFields
from tokenmill.server.generation import Generation
from tokenmill.server.headers import request_id_header, trace_headers
from tokenmill.server.intake import Intake, Lane
from tokenmill.server.responses.store import ResponseStore
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, named_adapters
from tokenmill.text.chat.templates import read_chat_template
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.web.wire import HttpError, Json

Result = TypeVar("Result")
Prepare = Callable[[str, dict[str, Any]], Request]  # from an id and a prompt

_MAX_SUBMITTED_TOKENS = 1 << 17  # at once, since other streams wait meanwhile


class Prompts(NamedTuple):
    """A request's prompts, which are counted before any work is done on them."""

    num_prompts: int
    read: Callable[[], Iterable[dict[str, Any]]]  # called on a thread, since decoding and templates take time
    brings_template: bool = False
    has_images: bool = False

    def lane(self, has_grammar: bool = False) -> Lane:
        if self.brings_template:
            return "template"
        if self.has_images:
            return "images"
        return "grammar" if has_grammar else "plain"


class Settings(NamedTuple):
    """What a request's fields come to, with the defaults filled in."""

    params: SamplingParams
    tokenization: Json
    num_promised: int  # the max_tokens that the request itself gave, for which each prompt must leave room


class Service:
    """An engine with a name and limits. Whatever a task starts here is aborted when that task ends."""

    def __init__(self, engine_args: EngineArgs, args: ServerArgs, engine: AsyncLLMEngine | None = None) -> None:
        self.args = args
        self.engine_args = engine_args
        names = engine_args.served_model_name or str(engine_args.model)
        self.model_names = [names] if isinstance(names, str) else names
        self.chat_template = read_chat_template(args.chat_template)
        adapters = named_adapters(engine_args.lora_modules, args.prompt_adapters)
        all_names = [*self.model_names, *(adapter.name for adapter in adapters)]
        for adapter in adapters:
            if all_names.count(adapter.name) > 1:
                raise ConfigError(f"The name {adapter.name!r} is given twice. Each adapter needs its own.")
        self.engine = engine or AsyncLLMEngine(engine_args)
        self.frontend = self.engine.frontend
        try:
            for adapter in adapters:
                self.frontend.adapters.add(adapter)
        except InvalidRequestError as error:
            self.engine.shutdown()
            raise ConfigError(str(error)) from None
        self.started = int(time.time())
        self._ids = itertools.count()
        self.intake = Intake(self.frontend, args.max_queued_requests)
        self.responses = ResponseStore(int(args.responses_store_bytes), args.responses_store_seconds)

    async def generate(
        self,
        id_prefix: str,
        body: SamplingFields,
        prompts: Prompts,
        overrides: Mapping[str, Any],
        *,
        default_max_tokens: int | None = None,
        calls: OptionalCalls | None = None,
        parsing: Parsing | None = None,
    ) -> Generation:
        """Start generating. `overrides` are the fields of SamplingParams that the protocol spells in its own way."""
        lora, prompt_adapter = self.adapters_of(body.model)
        if not prompts.has_images and (token_ids := body.prefilled_token_ids()):  # ids alone would lose the images
            if prompts.num_prompts > 1:
                raise checks.refuse("kv_transfer_params", "without prompt_token_ids, beside several prompts", token_ids)
            prompts = Prompts(1, lambda: [{"prompt_token_ids": token_ids}])

        def start_preparing() -> Prepare:
            params, tokenization, num_promised = self.settings_of(body, overrides, default_max_tokens, prompt_adapter)
            checked = self.frontend.preparer.check_params(params, calls)

            def prepare(request_id: str, prompt: dict[str, Any]) -> Request:
                request = self.frontend.preparer.prepare(
                    request_id, prompt, checked, body.priority, tokenization, lora, prompt_adapter, parsing=parsing
                )
                self.check_context_length(len(request.prompt_token_ids), num_promised)
                return request

            return prepare

        has_grammar = needs_grammar(body, overrides, calls)
        return await self.submit(id_prefix, body, prompts, start_preparing, self.num_samples(body), has_grammar)

    def settings_of(
        self, body: SamplingFields, overrides: Mapping[str, Any], default_max_tokens: int | None, prompt_adapter: object
    ) -> Settings:
        output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        given: Json = {**body.sampling(), **overrides, "output_kind": output_kind}
        params = self._sampling_params(given, default_max_tokens, body.use_beam_search)
        tokenization = body.tokenization()
        if body.truncate_prompt_tokens == -1:  # keep what fits beside the output
            tokenization["truncate_prompt_tokens"] = self.prompt_room(prompt_adapter, given.get("max_tokens", 1))
        return Settings(params, tokenization, given.get("max_tokens", 0))

    async def submit(
        self,
        id_prefix: str,
        body: PromptFields,
        prompts: Prompts,
        start_preparing: Callable[[], Prepare],  # does the work that the prompts share
        num_samples: int = 1,
        has_grammar: bool = False,
    ) -> Generation:
        """Prepare every prompt, and only then queue them all."""
        model = self.check_model(body.model)
        num_sequences = prompts.num_prompts * num_samples
        self.check_count(num_sequences)
        generation_id = reply_id(id_prefix, body)
        stream = Stream(self.engine.streams)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: stream.close())
        with self.intake.reserve(num_sequences):
            prepare_all = functools.partial(self._prepare_all, generation_id, body, prompts, start_preparing)
            requests = await self.intake.prepare(prepare_all, prompts.lane(has_grammar))
            for request in requests:
                request.public_id = generation_id
                request.trace_headers = trace_headers.get()
            for index, batch in enumerate(_in_batches(requests)):
                if index:
                    await asyncio.sleep(0)
                stream.submit(batch)
        return Generation(id=generation_id, model=model, requests=requests, stream=stream)

    async def on_thread(self, work: Callable[[], Result], lane: Lane = "plain") -> Result:
        """Do the slow work of a request that needs no engine, if the queue has room for it."""
        with self.intake.reserve(1):
            return await self.intake.prepare(work, lane)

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

    def prompt_room(self, prompt_adapter: object, max_tokens: int) -> int:
        """Return how many tokens a prompt may have, if `max_tokens` are to follow it."""
        soft_prompt = self.frontend.adapters.soft_prompt(prompt_adapter)
        num_virtual_tokens = soft_prompt.num_tokens if soft_prompt else 0
        return max(self.frontend.info.max_model_len - num_virtual_tokens - max_tokens, 1)

    def num_samples(self, body: SamplingFields) -> int:
        for name, count in (("n", body.n), ("best_of", body.best_of or 1)):
            if count > self.args.max_n:
                raise checks.refuse(name, f"at most {self.args.max_n} (--max-n)", count)
        return max(body.n, body.best_of or 1, 1)

    def check_count(self, num_sequences: int) -> None:
        if not num_sequences:
            raise InvalidRequestError("The request has no prompt. Give at least one.", "prompt")
        limit = self.args.max_prompts_per_request
        if num_sequences > limit:
            raise InvalidRequestError(
                f"The request has {num_sequences} prompts, times n. Send at most {limit} (--max-prompts-per-request).",
                "prompt",
            )

    def check_context_length(self, num_prompt_tokens: int, max_tokens: int) -> None:
        length = self.frontend.info.max_model_len
        if num_prompt_tokens + max_tokens > length:
            fix = f"Shorten the prompt, or lower max_tokens to {length - num_prompt_tokens}."
            detail = f"but the prompt has {num_prompt_tokens} and max_tokens is {max_tokens}. {fix}"
            raise PromptTooLongError(detail, length, num_prompt_tokens, max_tokens)

    def _prepare_all(
        self, generation_id: str, body: PromptFields, prompts: Prompts, start_preparing: Callable[[], Prepare]
    ) -> list[Request]:
        prepare = start_preparing()
        requests = []
        for prompt in prompts.read():
            stop_if_abandoned()
            requests.append(prepare(str(next(self._ids)), prompt | {"cache_salt": body.cache_salt}))
        self._log(generation_id, requests)
        return requests

    def _sampling_params(self, given: Json, default_max_tokens: int | None, is_beam_search: bool) -> SamplingParams:
        """The request's settings win over the model's defaults, and those over the protocol's."""
        defaults = self.frontend.sampling_defaults
        if is_beam_search:  # the model's other defaults are about drawing tokens, which a search does not do
            defaults = {name: value for name, value in defaults.items() if name in ("max_tokens", "repetition_penalty")}
        settings: Json = {"max_tokens": default_max_tokens, **defaults, **given}
        return SamplingParams(**settings)

    def _log(self, generation_id: str, requests: list[Request]) -> None:
        if self.engine_args.enable_log_requests or self.engine_args.disable_log_requests is False:
            for request in requests:
                prompt = (request.prompt_text or request.prompt_token_ids)[: self.engine_args.max_log_len]
                logger.info("Request %r: %r", generation_id, prompt)  # as literals, which cannot forge a log line


def reply_id(prefix: str, body: PromptFields) -> str:
    return prefix + (request_id_header.get() or body.request_id or uuid.uuid4().hex)


def needs_grammar(body: SamplingFields, overrides: Mapping[str, Any], calls: OptionalCalls | None) -> bool:
    return bool(calls or overrides.get("structured_outputs") or body.has_structure())


def _in_batches(requests: list[Request]) -> Iterator[list[Request]]:
    batch: list[Request] = []
    num_tokens = 0
    for request in requests:
        if num_tokens >= _MAX_SUBMITTED_TOKENS:
            yield batch
            batch = []
            num_tokens = 0
        batch.append(request)
        num_tokens += len(request.prompt_token_ids)
    yield batch
