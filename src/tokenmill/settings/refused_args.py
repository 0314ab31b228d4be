"""vLLM's engine arguments for what tokenmill does not do. Each is refused at any other value than those given here."""

from dataclasses import dataclass
from typing import Any

from tokenmill.settings.flags import only

_USE_PROXY = "Start a server for each port, and put `tokenmill proxy` in front of them"


@dataclass(kw_only=True)
class RefusedArgs:
    quantization_param_path: str | None = only()
    cpu_offload_gb: float = only(0)
    runner: str = only("auto", "generate", "pooling")
    convert: str = only("auto", "none", "embed", "classify", "reward")
    task: str | None = only("auto", "generate", "embed", "embedding", "classify", "score", "reward")
    code_revision: str | None = only()
    disable_sliding_window: bool = only(False)
    logits_processors: list[str] | None = only(None, [])
    long_lora_scaling_factors: list[float] | None = only()
    ignore_patterns: list[str] | None = only(None, [], ["original/**/*"])
    spec_decoding_acceptance_method: str = only("rejection_sampler")
    typical_acceptance_sampler_posterior_threshold: float | None = only()
    typical_acceptance_sampler_posterior_alpha: float | None = only()
    qlora_adapter_name_or_path: str | None = only()
    quantization_config: dict[str, Any] | None = only(None, {}, instead="The checkpoint's own format is used")
    kv_cache_dtype_skip_layers: list[str] | None = only(None, [])
    hf_config_path: str | None = only(instead="hf_overrides can replace keys of config.json")
    device_ids: str | None = only(instead="CUDA_VISIBLE_DEVICES chooses among GPUs")
    masked_token_ids: list[int] | None = only(None, [])
    lora_target_modules: list[str] | None = only(None, [])
    default_mm_loras: dict[str, Any] | None = only(None, {}, instead="Name the adapter in each request")
    watermark_config: dict[str, Any] | None = only(None, {})
    diffusion_config: dict[str, Any] | None = only(None, {})
    checkpoint_prepare_on_startup: bool = only(False)

    # Weights in host memory.
    cpu_offload_params: list[str] | None = only(None, [])
    offload_backend: str = only("auto")
    offload_group_size: int = only(0)
    offload_num_in_group: int = only(1)
    offload_params: list[str] | None = only(None, [])
    offload_prefetch_step: int = only(1)

    # More outputs.
    enable_trace_replay: bool = only(False)
    aux_output_config: dict[str, Any] | None = only(None, {})

    # Code that plugs into vLLM.
    worker_cls: str = only("auto")
    scheduler_cls: str | None = only()
    model_class_overrides: dict[str, Any] | None = only(None, {})
    io_processor_plugin: str | None = only()
    reasoning_parser_plugin: str | None = only(None, "")

    # Encoders of images as servers of their own.
    mm_encoder_only: bool = only(False)
    mm_tensor_refs_config: dict[str, Any] | None = only(None, {})
    ec_transfer_config: dict[str, Any] | None = only(None, {})
    ec_events_config: dict[str, Any] | None = only(None, {})
    ec_manager_config: dict[str, Any] | None = only(None, {})

    # Replicas with ports of their own, or whose number changes.
    data_parallel_multi_port_external_lb: bool = only(False, instead=_USE_PROXY)
    enable_elastic_ep: bool = only(False)
    elastic_ep_max_dp_size: int | None = only()
