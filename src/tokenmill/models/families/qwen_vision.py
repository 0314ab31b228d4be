"""Qwen2.5-VL and Qwen3-VL, and how every Qwen with a tower gives an image's tokens their positions."""

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.models.families.qwen import qwen2, qwen3, qwen3_moe
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, Names, VisionSpec

NAMES = Names(
    other_prefixes=("model.language_model", "language_model.model", "language_model"),
    unused=("mtp.", "model.visual.", "visual."),
)


def qwen2_5_vl(config: HfConfig) -> DecoderSpec:
    spec = qwen2(config)
    sections = spec.rope.get("mrope_section", [16, 24, 24])
    if len(sections) != 3 or 2 * sum(sections) != spec.head_dim:
        raise ConfigError("In config.json, mrope_section must be three numbers that add up to half a head.")
    axes = tuple(axis for axis, length in enumerate(sections) for _ in range(length))
    return replace(spec, names=NAMES, vision=VisionSpec(tower="qwen2.5", modules=("visual",), rope_axes=axes))


def qwen3_vl(config: HfConfig) -> DecoderSpec:
    return with_qwen3_tower(qwen3(config), config, default_sections=[24, 20, 20])


def qwen3_vl_moe(config: HfConfig) -> DecoderSpec:
    return with_qwen3_tower(qwen3_moe(config | {"norm_topk_prob": True}), config, default_sections=[24, 20, 20])


def with_qwen3_tower(spec: DecoderSpec, config: HfConfig, default_sections: list[int]) -> DecoderSpec:
    """The three axes take turns, until the row and the column have had their shares."""
    if not config.get("vision_config"):
        return replace(spec, names=NAMES)
    sections = spec.rope.get("mrope_section", default_sections)
    pairs = range((spec.rotary_dim or spec.head_dim) // 2)
    vision = VisionSpec(
        tower="qwen3",
        modules=("visual",),
        rope_axes=tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs),
        num_deepstack=len(config["vision_config"].get("deepstack_visual_indexes") or ()),
    )
    return replace(spec, names=NAMES, vision=vision)
