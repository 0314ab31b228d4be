"""BERT, and the encoders after it."""

from dataclasses import replace

from tokenmill.models.families.classic import classic_transformer
from tokenmill.models.families.llama_like import llama
from tokenmill.models.families.reading import FULL, SLIDING, read_size, read_windows, require
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import ClassifierNames, DecoderSpec, Names

_TOKEN_CLASSIFIER = ClassifierNames(output="classifier")
_BERT = Names(
    prefix="bert",
    embeddings="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    norm="embeddings.LayerNorm",
    layers="encoder.layer",
    attention="attention",
    qkv=("self.query", "self.key", "self.value"),
    output="output.dense",
    attention_norm="attention.output.LayerNorm",
    gate_and_up=("intermediate.dense",),
    down="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=ClassifierNames(inner="bert.pooler.dense", output="classifier"),
    token_classifier=_TOKEN_CLASSIFIER,
    unused=("bert.pooler.", "cls.", "lm_head."),
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta",
    classifier=ClassifierNames(inner="classifier.dense", output="classifier.out_proj"),
    unused=("roberta.pooler.", "cls.", "lm_head."),
)
_DISTILBERT = replace(
    _BERT,
    prefix="distilbert",
    layers="transformer.layer",
    qkv=("q_lin", "k_lin", "v_lin"),
    output="out_lin",
    attention_norm="sa_layer_norm",
    gate_and_up=("ffn.lin1",),
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
    classifier=ClassifierNames(inner="pre_classifier", activation="relu", output="classifier"),
    unused=("vocab_",),
)
_MODERN_CLASSIFIER = ClassifierNames(inner="head.dense", activation="gelu", norm="head.norm", output="classifier")
_MODERNBERT = Names(
    embeddings="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    norm="final_norm",
    attention_norm="attn_norm",
    attention="attn",
    qkv=("Wqkv",),
    output="Wo",
    mlp_norm="mlp_norm",
    gate_and_up=("mlp.Wi",),
    down="mlp.Wo",
    classifier=_MODERN_CLASSIFIER,
    token_classifier=_MODERN_CLASSIFIER,
    unused=("head.", "decoder."),
)


def bert(config: HfConfig, names: Names = _BERT, position_offset: int = 0) -> DecoderSpec:
    require(config, position_embedding_type="absolute", is_decoder=False)
    spec = classic_transformer({"max_position_embeddings": 512} | config, names, config.get("hidden_act", "gelu"))
    return replace(
        spec,
        is_encoder=True,
        normalises_sums=True,
        num_token_types=read_size(config, "type_vocab_size", 2),
        position_offset=position_offset,
        max_positions=spec.max_positions - position_offset,
        norm_eps=config.get("layer_norm_eps", 1e-12),
    )


def roberta(config: HfConfig) -> DecoderSpec:
    return bert(config, _ROBERTA, position_offset=config.get("pad_token_id", 1) + 1)


def distilbert(config: HfConfig) -> DecoderSpec:
    sizes = {
        "hidden_size": config.get("dim"),
        "num_attention_heads": config.get("n_heads"),
        "num_hidden_layers": config.get("n_layers"),
        "intermediate_size": config.get("hidden_dim"),
        "hidden_act": config.get("activation", "gelu"),
        "layer_norm_eps": 1e-12,
    }
    return replace(bert(config | sizes, _DISTILBERT), num_token_types=0)


def modernbert(config: HfConfig) -> DecoderSpec:
    """It is built like a Llama that attends both ways, with layer norms. Most of its layers see only near tokens."""
    require(config, classifier_activation="gelu")
    period = read_size(config, "global_attn_every_n_layers", 3)
    layer_types = [SLIDING if layer % period else FULL for layer in range(read_size(config, "num_hidden_layers"))]
    rope = {"rope_theta": config.get("global_rope_theta", 160000.0)} | config["rope_parameters"]
    defaults: HfConfig = {
        "max_position_embeddings": 8192,
        "layer_types": layer_types,
        "sliding_rope": {"rope_theta": config.get("local_rope_theta", 10000.0) or rope["rope_theta"]},
    }
    fixed = {
        "hidden_act": config.get("hidden_activation", "gelu"),
        "rope_parameters": rope,
        "num_key_value_heads": None,
    }
    config = defaults | config | fixed
    return replace(
        llama(config),
        names=_MODERNBERT,
        is_encoder=True,
        windows=read_windows(config, read_size(config, "local_attention", 128) // 2 + 1, first_sliding=0),
        norm="layer" if config.get("norm_bias") else "layer without bias",
        norm_eps=config.get("norm_eps", 1e-5),
    )
