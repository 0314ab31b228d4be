"""Qwen 2 and 3, dense and with experts."""

from dataclasses import replace

from tokenmill.kernels.routing import Routing
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import FULL, SLIDING, read_size, read_windows
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, ExpertsSpec


def qwen2(config: HfConfig) -> DecoderSpec:
    config = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096} | config
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    windows = read_windows(config, window, first_sliding=config.get("max_window_layers", 28))
    return replace(llama(config), windows=windows, qkv_bias=True, output_bias=False)


def qwen3(config: HfConfig) -> DecoderSpec:
    bias = config.get("attention_bias", False)
    return replace(qwen2({"head_dim": 128} | config), qkv_bias=bias, output_bias=bias, head_norms=True)


def qwen2_moe(config: HfConfig) -> DecoderSpec:
    layers = range(read_size(config, "num_hidden_layers"))
    max_window_layers = config.get("max_window_layers", 28)
    layer_types = [SLIDING if layer % 2 == 0 and layer < max_window_layers else FULL for layer in layers]
    spec = qwen2({"num_key_value_heads": 16, "layer_types": layer_types} | config)
    experts = with_shared_expert(read_qwen_experts(config, num_experts=60, top_k=4, width=1408), config, width=5632)
    return replace(spec, experts=experts, qkv_bias=config.get("qkv_bias", True))


def qwen3_moe(config: HfConfig) -> DecoderSpec:
    spec = qwen3({"num_key_value_heads": 4, "head_dim": None} | config | {"max_window_layers": 0})
    experts = read_qwen_experts(config, num_experts=config.get("num_local_experts", 128), top_k=8, width=768)
    return replace(spec, experts=experts)


def with_shared_expert(experts: ExpertsSpec, config: HfConfig, width: int) -> ExpertsSpec:
    shared_width = read_size(config, "shared_expert_intermediate_size", width)
    return replace(experts, shared="shared_expert", shared_gate="shared_expert_gate", shared_width=shared_width)


def read_qwen_experts(config: HfConfig, num_experts: int, top_k: int, width: int) -> ExpertsSpec:
    """The numbers are the defaults, for what `config` leaves out."""
    routing = Routing(
        num_experts=read_size(config, "num_experts", num_experts),
        top_k=read_size(config, "num_experts_per_tok", top_k),
        normalises=bool(config.get("norm_topk_prob")),
    )
    step = read_size(config, "decoder_sparse_step", 1)
    sparse_layers = frozenset(range(step - 1, config["num_hidden_layers"], step))
    dense_layers = frozenset(config.get("mlp_only_layers") or ())
    return ExpertsSpec(
        routing=routing,
        layers=sparse_layers - dense_layers,
        width=read_size(config, "moe_intermediate_size", width),
    )
