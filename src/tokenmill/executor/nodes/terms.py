"""What a headless node takes from the head's settings. The rest is its own, so it runs only what it was told to."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenmill.core.config import EngineConfig, ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.version import VERSION
from tokenmill.executor.nodes.line import Offer

# They size the engine's side, or follow from flags of the server. A restart may also halve the steps.
_LEFT_TO_THE_HEAD = ("max_num_batched_tokens", "max_loras", "max_lora_rank", "swap_bytes", "kv_transfer", "watching")
_FLAG_NAMES = {
    "source.name": "the model",
    "source.revision": "revision",
    "speculation": "speculative_config",
    "profiling": "profiler_config",
    "uses_transformers": "model_impl",
    "num_blocks": "num_gpu_blocks_override",
    "tries_fast_sums": "disable_custom_all_reduce",
    "plan_ahead": "async_scheduling",
    "max_images": "limit_mm_per_prompt",
    "allow_long_max_model_len": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "parallelism.tensor": "tensor_parallel_size",
    "parallelism.pipeline": "pipeline_parallel_size",
    "parallelism.lanes": "data_parallel_size",
    "parallelism.data": "data_parallel_size",
    "parallelism.splits_experts": "enable_expert_parallel",
    "training.worker_extension": "worker_extension_cls",
}


def make_offer(config: EngineConfig) -> Offer:
    return Offer(VERSION, msgspec.msgpack.encode(_shared_part(config)))


def agree(own: EngineConfig, offer: Offer) -> EngineConfig:
    """Return the settings for this node's ranks. The error is shown on both machines."""
    if offer.version != VERSION:
        raise ConfigError(
            f"The head runs tokenmill {offer.version!r:.40}, and the headless node {VERSION!r}. Install one version."
        )
    try:
        heads = msgspec.msgpack.decode(offer.config, type=EngineConfig)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ConfigError("The head's settings cannot be read. Install the same tokenmill on every node.") from None
    config = replace(own, **{name: getattr(heads, name) for name in _LEFT_TO_THE_HEAD})
    differences = list(_differences("", msgspec.to_builtins(heads), msgspec.to_builtins(_shared_part(config))))
    if differences:
        raise ConfigError(f"{'; '.join(differences)}. Give every node the same model and the same engine flags.")
    return config


def _shared_part(config: EngineConfig) -> EngineConfig:
    """Each machine has its own workers, downloads and token for the Hub."""
    speculation = config.speculation
    return replace(
        config,
        source=_public(config.source),
        speculation=speculation and replace(speculation, source=_public(speculation.source)),
        parallelism=replace(config.parallelism, node=None),
        show_progress=False,
    )


def _public(source: ModelSource) -> ModelSource:
    return ModelSource(source.name.rstrip("/"), source.revision)


def _differences(path: str, heads: Any, own: Any) -> Iterator[str]:
    if heads == own:
        return
    if isinstance(heads, dict) and isinstance(own, dict) and heads.keys() == own.keys():
        for key in own:
            yield from _differences(f"{path}.{key}" if path else key, heads[key], own[key])
    else:
        yield f"{_FLAG_NAMES.get(path, path)} is {heads!r:.200} on the head, and {own!r:.200} on the headless node"
