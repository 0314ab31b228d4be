"""The few fields of vLLM's own config that trainers read."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from tokenmill.core.config import EngineConfig, EngineInfo


@dataclass(slots=True)
class _ParallelConfig:
    data_parallel_master_port: int | None = None  # has no effect, since replicas need no port


@dataclass(frozen=True)
class VllmConfig:
    """Carries arguments to `from_vllm_config`. It has no field whose change would be lost on the way."""

    model: str
    engine_args: Any = field(repr=False)  # trainers log the config, and these may hold a token for the Hub
    parallel_config: _ParallelConfig = field(default_factory=_ParallelConfig, repr=False)


def describe_as_vllm(config: EngineConfig, info: EngineInfo) -> dict[str, Any]:
    """`quantization` names only a checkpoint's own format, since trainers take it to rule out 16-bit updates."""
    layout = config.parallelism
    backend = config.training.weight_transfer
    speculation = config.speculation
    lora = {"max_loras": config.max_loras, "max_lora_rank": config.max_lora_rank}
    return {
        "model_config": {
            "model": config.source.name,
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_model_len,
            "quantization": info.quantization,
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.training.returns_candidates,
            "enable_return_routed_experts": config.training.returns_routes,
        },
        "parallel_config": {
            "tensor_parallel_size": layout.tensor,
            "pipeline_parallel_size": layout.pipeline,
            "data_parallel_size": layout.data * layout.lanes,
            "data_parallel_size_local": math.ceil(len(layout.local_workers) / layout.lane_size),
            "data_parallel_rank": layout.replica,
            "enable_expert_parallel": layout.splits_experts,
            "world_size": layout.lane_size,
            "world_size_across_dp": layout.num_workers,
        },
        "cache_config": {"block_size": config.block_size, "num_gpu_blocks": info.capacity.num_blocks},
        "scheduler_config": {
            "max_num_seqs": info.capacity.num_rows,
            "max_num_batched_tokens": info.capacity.max_step_tokens,
        },
        "lora_config": lora if config.max_loras else None,
        "speculative_config": speculation and {"method": speculation.method, "draft_model_config": None},
        "weight_transfer_config": backend and {"backend": backend},
        "quant_config": None,
    }


def as_namespace(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return SimpleNamespace(**{key: as_namespace(each) for key, each in value.items()})
