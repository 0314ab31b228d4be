"""DeepSeek V3.2 and GLM-5: DeepSeek V3, with an indexer that makes its attention sparse."""

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.models.families.deepseek import deepseek_v3, with_dense_layers
from tokenmill.models.families.reading import read_size
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, IndexerSpec


def deepseek_v32(config: HfConfig) -> DecoderSpec:
    defaults = {"max_position_embeddings": 163840, "moe_intermediate_size": 2048, "index_n_heads": 64}
    return _with_indexer(defaults | config, rotates_neighbours=False, shared_layers=frozenset())


def glm_moe_dsa(config: HfConfig) -> DecoderSpec:
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 2048,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
    }
    return _with_indexer(defaults | config, rotates_neighbours=True, shared_layers=_read_shared_layers(config))


def _with_indexer(config: HfConfig, rotates_neighbours: bool, shared_layers: frozenset[int]) -> DecoderSpec:
    if kinds := config.get("mlp_layer_types"):
        spec = with_dense_layers(deepseek_v3(config | {"first_k_dense_replace": 0}), kinds)
    else:
        spec = deepseek_v3(config)
    indexer = IndexerSpec(
        num_heads=read_size(config, "index_n_heads"),
        head_dim=read_size(config, "index_head_dim", 128),
        top_k=read_size(config, "index_topk", 2048),
        rotates_neighbours=rotates_neighbours,
        shared_layers=shared_layers,
    )
    if not (spec.latent and spec.latent.query_rank) or indexer.head_dim < spec.head_dim:
        raise ConfigError("In config.json, an indexer needs q_lora_rank, and index_head_dim >= qk_rope_head_dim.")
    return replace(spec, indexer=indexer)


def _read_shared_layers(config: HfConfig) -> frozenset[int]:
    layers = range(read_size(config, "num_hidden_layers"))
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        shared = [layer for layer, kind in zip(layers, kinds, strict=False) if kind in ("shared", "S")]
    else:
        period = max(config.get("index_topk_freq", 1), 1)
        num_leading = config.get("index_skip_topk_offset", 2)
        shared = [layer for layer in layers if max(layer - num_leading + 1, 0) % period]
    if 0 in shared:
        raise ConfigError("In config.json, the first layer must have an indexer of its own.")
    return frozenset(shared)
