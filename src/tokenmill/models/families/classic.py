"""The decoders from before Llama."""

from dataclasses import replace

from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import read_size, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, Names


def gpt2(config: HfConfig) -> DecoderSpec:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    sizes = {
        "hidden_size": config.get("n_embd"),
        "num_attention_heads": config.get("n_head"),
        "num_hidden_layers": config.get("n_layer"),
        "max_position_embeddings": config.get("n_positions", 1024),
    }
    sizes["intermediate_size"] = config.get("n_inner") or 4 * read_size(sizes, "hidden_size")
    names = Names(
        prefix="transformer",
        embeddings="wte",
        positions="wpe",
        layers="h",
        norm="ln_f",
        attention_norm="ln_1",
        attention="attn",
        qkv=("c_attn",),
        output="c_proj",
        mlp_norm="ln_2",
        gate_and_up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    spec = classic_transformer(config | sizes, names, config.get("activation_function", "gelu_new"))
    return replace(spec, norm_eps=config.get("layer_norm_epsilon", 1e-5), stores_transposed=True)


def opt(config: HfConfig) -> DecoderSpec:
    # Of the published sizes, only 350M differs in these.
    require(config, do_layer_norm_before=True, word_embed_proj_dim=config.get("hidden_size"), enable_bias=True)
    names = Names(
        embeddings="decoder.embed_tokens",
        positions="decoder.embed_positions",
        layers="decoder.layers",
        norm="decoder.final_layer_norm",
        attention_norm="self_attn_layer_norm",
        output="out_proj",
        mlp_norm="final_layer_norm",
        gate_and_up=("fc1",),
        down="fc2",
    )
    sizes = {"intermediate_size": config.get("ffn_dim")}
    spec = classic_transformer(config | sizes, names, config.get("activation_function", "relu"))
    return replace(spec, norm_eps=1e-5, position_offset=2)


def classic_transformer(config: HfConfig, names: Names, activation: str) -> DecoderSpec:
    """It has layer norms, biases everywhere, learned positions, and neither a gate nor shared KV heads."""
    fixed = {
        "hidden_act": activation,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": None,
        "rope_parameters": {},
    }
    spec = llama({"tie_word_embeddings": True} | config | fixed)
    return replace(spec, names=names, norm="layer", is_gated=False)
