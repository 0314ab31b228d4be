"""The internals of vLLM that trainers import. Only the alias has them; they are no part of tokenmill's surface."""

import enum
from typing import NoReturn

from tokenmill.api.vllm_requests import FinishReason
from tokenmill.core.errors import ConfigError
from tokenmill.entrypoints.vllm_serve import build_app, cmd_init, init_app_state, run_headless


class UsageContext(enum.StrEnum):
    """It labels vLLM's usage reports. tokenmill sends none."""

    UNKNOWN_CONTEXT = "UNKNOWN_CONTEXT"
    LLM_CLASS = "LLM_CLASS"
    API_SERVER = "API_SERVER"
    OPENAI_API_SERVER = "OPENAI_API_SERVER"
    OPENAI_BATCH_RUNNER = "OPENAI_BATCH_RUNNER"
    ENGINE_CONTEXT = "ENGINE_CONTEXT"


def process_weights_after_loading(model: object, model_config: object, target_device: object) -> None:
    """There is nothing left to do: `load_weights` writes each tensor in its final form."""


def _absent(name: str, fix: str) -> dict[str, object]:
    """Return a class that can be imported, patched and given to `isinstance`, but that refuses to be called."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ConfigError(f"tokenmill stands in for vllm here, and has {name} only so that it can be imported. {fix}")

    return {name: type(name, (), {"__new__": refuse})}


_FOR_LORA = "Pass an adapter's folder in a LoRARequest, or send merged weights."
_FOR_LAYERS = "Send weights through the model's load_weights."
INTERNALS: dict[str, dict[str, object]] = {
    "entrypoints.cli.serve": {"cmd_init": cmd_init, "run_headless": run_headless},
    "entrypoints.openai.api_server": {"build_app": build_app, "init_app_state": init_app_state},
    "usage.usage_lib": {"UsageContext": UsageContext},
    "v1.engine": {"FinishReason": FinishReason},
    "model_executor.model_loader.utils": {"process_weights_after_loading": process_weights_after_loading},
    "distributed.parallel_state": {},
    "entrypoints.openai.parser.harmony_utils": _absent(
        "get_encoding", "gpt-oss needs no Harmony library here. With verl, unset VERL_USE_GPT_OSS."
    ),
    "lora.lora_model": _absent("LoRAModel", _FOR_LORA),
    "lora.utils": _absent("get_adapter_absolute_path", _FOR_LORA),
    "lora.worker_manager": _absent("LRUCacheWorkerLoRAManager", _FOR_LORA),
    "model_executor.layers.linear": _absent("LinearBase", _FOR_LAYERS),
    "model_executor.layers.quantization.fp8": _absent("Fp8Config", _FOR_LAYERS),
}
