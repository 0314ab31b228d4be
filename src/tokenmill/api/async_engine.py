"""The engine for asyncio programs."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, get_args

from tokenmill.admission.prompts import PromptType
from tokenmill.admission.tasks import CheckedTask
from tokenmill.api import profiling
from tokenmill.api.async_training import AsyncTrainerCalls
from tokenmill.api.model_config import ModelConfig, describe_model
from tokenmill.api.vllm_requests import OpenRequests
from tokenmill.core import checks
from tokenmill.core.adapters import LoRARequest
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.pooling import PoolingParams, Task
from tokenmill.core.sampling_params import BeamSearchParams, SamplingParams, to_sampling_params
from tokenmill.core.threads import run_on_thread
from tokenmill.core.vllm_config import VllmConfig
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.pooling import PoolingRequests
from tokenmill.frontend.pooling_outputs import PoolingRequestOutput
from tokenmill.frontend.request import Request
from tokenmill.frontend.streams import Stream, Streams
from tokenmill.settings.args import EngineArgs

Prepared = TypeVar("Prepared")

_MAX_INLINE_CHARACTERS = 4096
_MAX_INLINE_SAMPLES = 16
# The options whose checks take time that grows with their size.
_SIZED_OPTIONS = (
    "structured_outputs", "guided_decoding", "allowed_token_ids", "bad_words", "logit_bias", "stop_token_ids",
)  # fmt: skip


class AsyncLLMEngine(AsyncTrainerCalls):
    def __init__(self, engine_args: EngineArgs) -> None:
        frontend = Frontend(engine_args, offline=False)
        self._finalizer = weakref.finalize(self, frontend.shut_down)
        super().__init__(Streams(frontend))
        self.pooling = PoolingRequests(self.frontend)
        self.model_config = describe_model(self.frontend)
        self._is_aborted: dict[str, bool] = {}  # for the requests that are being prepared

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        return cls(engine_args)

    @classmethod
    def from_vllm_config(
        cls,
        vllm_config: VllmConfig,
        start_engine_loop: bool = True,
        usage_context: object = None,
        *,
        enable_log_requests: bool = False,
        disable_log_stats: bool = False,
    ) -> Self:
        """Only a server logs requests and load, as its own flags say."""
        if not isinstance(vllm_config, VllmConfig):
            raise checks.refuse("vllm_config", "the result of create_engine_config", type(vllm_config).__name__)
        return cls(vllm_config.engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: object = None,
        trace_headers: Mapping[str, str] | None = None,
        prompt_adapter_request: object = None,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream a request's outputs. A reader that leaves aborts the request."""
        prepare = functools.partial(
            self.frontend.preparer.prepare,
            request_id,
            prompt,
            sampling_params,
            priority,
            tokenization_kwargs,
            lora_request,
            prompt_adapter_request,
        )
        has_adapter = lora_request is not None or prompt_adapter_request is not None
        if has_adapter or _is_slow_to_prepare(prompt, sampling_params):
            request = await self._prepare_on_thread(request_id, prepare)
        else:
            request = prepare()
        request.trace_headers = trace_headers
        with contextlib.closing(self._open(request)) as stream:
            async for [(_, output)] in stream.outputs():
                yield output

    def beam_search(
        self, prompt: PromptType, request_id: str, params: BeamSearchParams, lora_request: object = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream a single output, which holds the best sequences."""
        return self.generate(prompt, to_sampling_params(params), request_id, lora_request)

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: object = None,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yield the prompt's embedding, or whatever else the task in `pooling_params` asks for."""

        def prepare() -> tuple[CheckedTask, Request]:
            task = self.pooling.tasks.check(pooling_params)
            return task, self.pooling.prepare(request_id, prompt, task, priority, tokenization_kwargs, lora_request)

        task, request = await self._prepare_on_thread(request_id, prepare)
        with contextlib.closing(self._open(request)) as stream:
            async for _ in stream.deltas():
                if request.pooled is not None:  # it was not aborted
                    yield self.pooling.output_of(request, task)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests. Their streams close with the finish reason "abort"."""
        self._abort(request_id)

    @property
    def output_processor(self) -> OpenRequests:
        return OpenRequests(self._open_ids, self._abort)

    @property
    def engine_core(self) -> OpenRequests:
        return self.output_processor

    @property
    def errored(self) -> bool:
        return not self.frontend.is_alive

    @property
    def is_running(self) -> bool:
        return self.frontend.is_alive

    @property
    def is_stopped(self) -> bool:
        return self.errored

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        tasks = await run_on_thread(lambda: self.pooling.tasks)  # this may read files
        names = ["generate"] if self.frontend.info.can_generate else []
        for name in get_args(Task):
            with contextlib.suppress(InvalidRequestError):
                tasks.check(PoolingParams(), name)
                names.append(name)
        return tuple(names)

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has stopped."""
        self.frontend.check_alive()

    async def get_tokenizer(self) -> Any:
        return self.frontend.require_tokenizer().hf

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now, and keep it even if its files go."""
        await asyncio.to_thread(self.frontend.adapters.add, lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        return self.frontend.adapters.remove_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return set(self.frontend.adapters.lora_ids().values())

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        await asyncio.to_thread(self.frontend.reset_prefix_cache, reset_running_requests)
        return True

    async def reset_mm_cache(self) -> None:
        """Let go of the processed images that no open request has."""
        self.frontend.pictures.forget_all()

    async def reset_encoder_cache(self) -> None:
        """There is nothing to do: a weight update forgets the features of images."""

    async def start_profile(
        self, profile_prefix: str | None = None, delay_iterations: int | None = None, max_iterations: int | None = None
    ) -> None:
        """Have the workers record their steps, as profiler_config says."""
        await asyncio.to_thread(
            profiling.start_profile, self.frontend, profile_prefix, delay_iterations, max_iterations
        )

    async def stop_profile(self) -> None:
        """Return once the traces are written."""
        await asyncio.to_thread(profiling.stop_profile, self.frontend)

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open streams raise EngineDeadError."""
        self._finalizer()

    def _open_ids(self) -> list[str]:
        with self.streams.lock:
            return [*self.frontend.requests, *self._is_aborted]

    def _abort(self, request_id: str | Iterable[str]) -> None:
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        for preparing_id in self._is_aborted.keys() & request_ids:
            self._is_aborted[preparing_id] = True
        self.streams.abort(request_ids)

    async def _prepare_on_thread(self, request_id: str, prepare: Callable[[], Prepared]) -> Prepared:
        self._is_aborted[request_id] = False
        try:
            return await run_on_thread(prepare)
        except BaseException:
            self._is_aborted.pop(request_id, None)
            raise

    def _open(self, request: Request) -> Stream:
        was_aborted = self._is_aborted.pop(request.id, False)
        stream = Stream(self.streams)
        stream.submit([request])
        if was_aborted:
            self.streams.abort([request.id])
        return stream


def _is_slow_to_prepare(prompt: object, params: object) -> bool:
    """Whether it could stall the event loop. Neither argument has been checked yet."""
    is_short_text = isinstance(prompt, str) and len(prompt) <= _MAX_INLINE_CHARACTERS
    if not is_short_text or not isinstance(params, SamplingParams):
        return True
    has_few_samples = params.n in range(_MAX_INLINE_SAMPLES) and params.best_of is None
    options = [getattr(params, name) for name in _SIZED_OPTIONS]
    has_sized_option = any(not isinstance(option, list | None) or bool(option) for option in options)
    return has_sized_option or not has_few_samples
