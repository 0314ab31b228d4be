"""The engine for callers who drive it step by step."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tokenmill.admission.prompts import PromptType
from tokenmill.api.model_config import ModelConfig, describe_model
from tokenmill.api.training import PauseMode, TrainerCalls, check_mode, sleep_action
from tokenmill.api.vllm_executor import as_model_executor
from tokenmill.core.adapters import LoRARequest
from tokenmill.core.outputs import RequestOutput
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.frontend.frontend import Frontend
from tokenmill.frontend.request import Request
from tokenmill.settings.args import EngineArgs


class LLMEngine(TrainerCalls):
    """Requests run from the moment they are added; `step` hands over their progress. Use it from one thread."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(Frontend(engine_args, offline=True))
        self._finalizer = weakref.finalize(self, self.frontend.shut_down)
        self.model_config = describe_model(self.frontend)
        self.model_executor = as_model_executor(TrainerCalls(self.frontend))
        # Requests of `add_request` that advanced during a call of LLM. The next `step` returns their outputs.
        self.undelivered: dict[str, Request] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        prompt_adapter_request: object = None,
    ) -> str:
        request = self.frontend.preparer.prepare(
            request_id, prompt, params, priority, tokenization_kwargs, lora_request, prompt_adapter_request
        )
        request.trace_headers = trace_headers
        if arrival_time:
            request.metrics.arrival_time = arrival_time
        self.frontend.submit([request])
        return request_id

    def step(self) -> list[RequestOutput]:
        """Wait for the engine's next step, and return the outputs that it changed."""
        changed = list(self.undelivered.values())
        self.undelivered.clear()
        if not changed and self.frontend.requests:
            changed = self.frontend.absorb(self.frontend.receive_or_refuse())
        return [request.output() for request in changed]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        request_ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        self.frontend.abort(request_ids)
        for request_id in request_ids:
            self.undelivered.pop(request_id, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self.frontend.requests or self.undelivered)

    def get_num_unfinished_requests(self) -> int:
        return len(self.frontend.requests.keys() | self.undelivered.keys())

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def get_tokenizer(self) -> Any:
        return self.frontend.require_tokenizer().hf

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now, and keep it even if its files go."""
        self.frontend.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.frontend.adapters.remove_lora(lora_id)

    def list_loras(self) -> set[int]:
        return set(self.frontend.adapters.lora_ids().values())

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        self.frontend.reset_prefix_cache(reset_running_requests)
        return True

    def reset_encoder_cache(self) -> None:
        """There is nothing to do: a weight update forgets the features of images."""

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        """Pause. Level 1 also frees the cache and parks the weights in host memory, and level 2 drops them."""
        action = sleep_action(level)
        check_mode(mode)
        frontend = self.frontend
        ended = frontend.abort(list(frontend.requests)) if mode == "abort" else []
        while mode == "wait" and frontend.requests:
            ended += frontend.absorb(frontend.receive_or_refuse())
        self.undelivered.update((request.id, request) for request in ended)
        frontend.call(action)

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Dropping the last reference does the same."""
        self._finalizer()
