"""Each model family, as its difference from Llama. The defaults are those of transformers' config classes."""

import re
from collections.abc import Callable
from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.kernels.routing import Routing
from tokenmill.models.families.classic import gpt2, opt
from tokenmill.models.families.classifiers import SUFFIX, read_classifier_spec
from tokenmill.models.families.deepseek import deepseek_v2, deepseek_v3, kimi_k25
from tokenmill.models.families.encoders import bert, distilbert, modernbert, roberta
from tokenmill.models.families.gemma import gemma2, gemma3, gemma4
from tokenmill.models.families.glm import glm4_moe, glm4_moe_lite
from tokenmill.models.families.gpt_oss import gpt_oss
from tokenmill.models.families.llama_like import internlm2, llama, mistral, mixtral, phi3, smolvlm
from tokenmill.models.families.minimax import minimax_m2
from tokenmill.models.families.qwen import qwen2, qwen2_moe, qwen3, qwen3_moe
from tokenmill.models.families.qwen_hybrid import qwen3_5, qwen3_5_moe, qwen3_next
from tokenmill.models.families.qwen_vision import qwen2_5_vl, qwen3_vl, qwen3_vl_moe
from tokenmill.models.families.sparse import deepseek_v32, glm_moe_dsa
from tokenmill.models.loading.hf_config import HfConfig
from tokenmill.models.spec import DecoderSpec, NotBuiltInError

Family = Callable[[HfConfig], DecoderSpec]

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Phi3ForCausalLM": phi3,
    "InternLM2ForCausalLM": internlm2,
    "Gemma2ForCausalLM": gemma2,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3,
    "Gemma4ForCausalLM": gemma4,
    "Gemma4ForConditionalGeneration": gemma4,
    "GptOssForCausalLM": gpt_oss,
    "MixtralForCausalLM": mixtral,
    "Qwen2MoeForCausalLM": qwen2_moe,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Qwen3NextForCausalLM": qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_moe,
    "Qwen2_5_VLForConditionalGeneration": qwen2_5_vl,
    "Qwen3VLForConditionalGeneration": qwen3_vl,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl_moe,
    "Idefics3ForConditionalGeneration": smolvlm,
    "SmolVLMForConditionalGeneration": smolvlm,
    "DeepseekV2ForCausalLM": deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek_v3,
    "KimiK25ForConditionalGeneration": kimi_k25,
    "DeepseekV32ForCausalLM": deepseek_v32,
    "GlmMoeDsaForCausalLM": glm_moe_dsa,
    "Glm4MoeForCausalLM": glm4_moe,
    "Glm4MoeLiteForCausalLM": glm4_moe_lite,
    "MiniMaxM2ForCausalLM": minimax_m2,
    "GPT2LMHeadModel": gpt2,
    "OPTForCausalLM": opt,
    "BertModel": bert,
    "RobertaModel": roberta,
    "XLMRobertaModel": roberta,
    "DistilBertModel": distilbert,
    "ModernBertModel": modernbert,
}
_OVERFLOWING_FAMILIES = (gemma2, gemma3, gemma4)


def describe(config: HfConfig) -> DecoderSpec:
    """Return the decoder that `config` describes, or refuse it by name."""
    family = _find_family(config)
    if family is None:
        name = _architectures(config)[0]
        raise NotBuiltInError(f"The architecture {name} is not supported. These are: {', '.join(FAMILIES)}.")
    spec = family(config)
    if any(spec.num_heads % spec.of_layer(layer).num_kv_heads for layer in range(spec.num_layers)):
        raise ConfigError("In config.json, num_attention_heads must be a multiple of num_key_value_heads.")
    if spec.experts:
        _check_routing(spec.experts.routing)
    return _with_classifier(spec, config)


def overflows_float16(config: HfConfig) -> bool:
    """Whether the model's family has activations that float16 cannot hold, whichever modules run it."""
    return _find_family(config) in _OVERFLOWING_FAMILIES


def _with_classifier(spec: DecoderSpec, config: HfConfig) -> DecoderSpec:
    classifier = read_classifier_spec(config, spec.names)
    if classifier is None:
        return spec
    unused = tuple(prefix for prefix in spec.names.unused if not str(classifier.names.inner).startswith(prefix))
    return replace(spec, classifier=classifier, names=replace(spec.names, unused=unused))


def _architectures(config: HfConfig) -> list[str]:
    return config.get("architectures") or [str(config.get("model_type"))]


def _find_family(config: HfConfig) -> Family | None:
    by_stem = {_stem(name): family for name, family in FAMILIES.items()}
    for name in _architectures(config):
        for suffix in ("", "ForConditionalGeneration"):  # in place of a classifier's
            if family := by_stem.get(_stem(SUFFIX.sub(suffix, name))):
                return family
    return None


def _stem(name: str) -> str:
    """Return what a family's names have in common: gemma3, for Gemma3ForCausalLM, Gemma3TextModel or gemma3_text."""
    without_suffix = re.sub(r"(text)?(forcausallm|formaskedlm|lmheadmodel|model)?$", "", name.lower())
    return re.sub(r"[-_]", "", without_suffix)


def _check_routing(routing: Routing) -> None:
    group_size, remainder = divmod(routing.num_experts, routing.num_groups)
    num_candidates = group_size * min(routing.top_groups, routing.num_groups)
    if remainder or routing.top_k > num_candidates:
        raise ConfigError("In config.json, the experts must fill equal groups, and cover num_experts_per_tok.")
