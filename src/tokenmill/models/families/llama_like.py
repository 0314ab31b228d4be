"""Llama, and the families that differ from it in little more than names."""

from dataclasses import replace

from tokenmill.kernels.routing import Routing
from tokenmill.kernels.twins.layers import Activation
from tokenmill.models.families.reading import read_rotary_dim, read_size, read_windows, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, ExpertsSpec, Names, NotBuiltInError, VisionSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def llama(config: HfConfig) -> DecoderSpec:
    activation = config.get("hidden_act") or "silu"
    if activation not in _ACTIVATIONS:
        raise NotBuiltInError(f"The activation {activation!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    num_heads = read_size(config, "num_attention_heads")
    return DecoderSpec(
        vocab_size=read_size(config, "vocab_size"),
        hidden_size=read_size(config, "hidden_size"),
        intermediate_size=read_size(config, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=read_size(config, "num_key_value_heads", num_heads),
        head_dim=read_size(config, "head_dim", config["hidden_size"] // num_heads),
        windows=(None,) * read_size(config, "num_hidden_layers"),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope={"rope_type": "default", "rope_theta": 10000.0} | config["rope_parameters"],
        max_positions=read_size(config, "max_position_embeddings", 2048),
        ties_embeddings=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        output_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        activation=_ACTIVATIONS[activation],
        sliding_rope=config.get("sliding_rope"),
    )


def smolvlm(config: HfConfig) -> DecoderSpec:
    require(config, text_model_type="llama")
    vision = VisionSpec(tower="transformers", modules=("vision_model", "connector"))
    names = Names(other_prefixes=("model.text_model",), unused=("model.vision_model.", "model.connector."))
    return replace(llama({"num_attention_heads": 32} | config), names=names, vision=vision)


def mistral(config: HfConfig) -> DecoderSpec:
    config = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096} | config
    return replace(llama(config), windows=read_windows(config, config["sliding_window"], first_sliding=0))


def phi3(config: HfConfig) -> DecoderSpec:
    spec = llama({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096} | config)
    names = Names(qkv=("qkv_proj",), gate_and_up=("mlp.gate_up_proj",))
    window = config.get("sliding_window")
    if window and window >= spec.max_positions:  # as in Phi-4-mini; only layers without one share their prefixes' reads
        window = None
    windows = read_windows(config, window, first_sliding=0)
    return replace(spec, names=names, windows=windows, rotary_dim=read_rotary_dim(spec, default_factor=1))


def internlm2(config: HfConfig) -> DecoderSpec:
    spec = llama(config | {"attention_bias": config.get("bias", True)})
    names = Names(
        embeddings="tok_embeddings",
        head="output",
        attention_norm="attention_norm",
        attention="attention",
        qkv=("wqkv",),
        output="wo",
        mlp_norm="ffn_norm",
        gate_and_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    )
    return replace(spec, names=names, groups_qkv=True)


def mixtral(config: HfConfig) -> DecoderSpec:
    config = {"rms_norm_eps": 1e-5, "sliding_window": None} | config
    config["rope_parameters"] = {"rope_theta": 1e6} | config["rope_parameters"]
    spec = mistral(config)
    routing = Routing(
        num_experts=read_size(config, "num_local_experts", 8),
        top_k=read_size(config, "num_experts_per_tok", 2),
        normalises=True,
    )
    experts = ExpertsSpec(
        routing=routing,
        layers=frozenset(range(spec.num_layers)),
        width=spec.intermediate_size,
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    # In memory, transformers gives these parts Llama's names, and a trainer sends those.
    renamed = ((".mlp.", ".block_sparse_moe."), (".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2."))
    return replace(spec, experts=experts, names=Names(renamed=renamed))
