"""Decoders that are not built in, against transformers, on tiny seeded models."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from models.test_families import BY_TYPE, GEMMA, PROMPT, TRAINED, all_logits, assert_matches, scaled, start_for_logits
from models.test_loading import change_config, change_weights
from support import EOS, TINY, embed, greedy, metric, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import ConfigError, EngineArgs
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.settings.translate import translate

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
CASES = {
    "gpt_neox": {},
    "olmo2": {},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "cohere2": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.5},
    "starcoder2": {"sliding_window": 20},
    "phi3": {"partial_rotary_factor": 0.5},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma2": GEMMA | {"hidden_activation": "mish", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": {
        "text_config": TINY | GEMMA | {"sliding_window_pattern": 2, "rope_parameters": BY_TYPE},
        "vision_config": VISION | {"image_size": 28, "patch_size": 14},
    },
    "glm4_moe_lite": LATENT | {"num_key_value_heads": 4, "n_routed_experts": 4, "moe_intermediate_size": 32},
}
NORM = "model.layers.1.post_attention_layernorm.weight"


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("olmo"), "olmo2")


@pytest.fixture
def folder(olmo, tmp_path):
    return shutil.copytree(olmo.folder, tmp_path / "model")


@pytest.mark.parametrize("model_type", CASES)
def test_logits_from_ids_and_from_embeddings(model_type, tmp_path):
    tiny = save_tiny(tmp_path, model_type, **CASES[model_type])
    is_built_in = model_type == "glm4_moe_lite"  # it stands for other models with latent attention
    llm = start_for_logits(tiny.folder, model_impl="transformers" if is_built_in else "auto")
    assert_matches(llm, tiny.model)
    assert_matches(llm, tiny.model, {"prompt_embeds": embed(tiny.model, PROMPT)})


def test_a_batch_shares_its_prefix(olmo):
    llm = start(olmo.folder, max_num_batched_tokens=40)
    prompts = [PROMPT[:48] + random_ids(length, seed=length) for length in (1, 9, 30)] + [[7]]
    expected = [reference_greedy(olmo.model, prompt, 8) for prompt in prompts]
    assert tokens_of(llm.generate(prompts, greedy(8))) == expected
    assert metric(llm, "prefix_cache_hits") == 2 * 48


@pytest.mark.parametrize("has_head", [True, False])
def test_embeddings(olmo, tmp_path, has_head):
    (olmo.model if has_head else olmo.model.model).save_pretrained(tmp_path)
    llm = start(tmp_path, max_num_batched_tokens=25)
    prompts = [PROMPT, PROMPT[5:12]]
    for prompt, result in zip(prompts, llm.embed(prompts), strict=True):
        state = olmo.model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), state / state.norm(), atol=1e-4, rtol=0)
    if not has_head:
        with pytest.raises(ValueError, match="output layer"):
            llm.generate(PROMPT)


def test_model_impl_forces_or_forbids_it(tiny, olmo):
    with mock.patch("tokenmill.models.fallback.load.logger") as logger:
        start(tiny.folder)
        logger.info.assert_not_called()
        assert_matches(start_for_logits(tiny.folder, model_impl="transformers"), tiny.model)
    assert "without CUDA graphs" in logger.info.call_args.args[0]
    with pytest.raises(ConfigError, match="Olmo2ForCausalLM is not supported"):
        start(olmo.folder, model_impl="vllm")


def test_built_in_families_do_not_wait_for_transformers():
    code = "import sys, tokenmill.worker.start; sys.exit('transformers.modeling_utils' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "most"), [({"dtype": "float16"}, 0.01), ({"dtype": "bfloat16"}, 0.05), ({"kv_cache_dtype": "fp8"}, 0.2)]
)
def test_narrow_dtypes_only_round(olmo, options, most):
    _, logits = all_logits(start_for_logits(olmo.folder, **options), PROMPT, num_new=1)
    exact = olmo.model(torch.tensor([PROMPT])).logits[0]
    assert most / 50 < (logits - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("model_type", "overflows"),
    [("gemma2", True), ("gemma3_text", True), ("gemma3", True), ("gemma", False), ("llama", False)],
)
def test_a_family_overflows_float16_whichever_modules_run_it(tmp_path, model_type, overflows, model_impl):
    changes = CASES["gemma3"] if model_type == "gemma3" else {}
    save_tiny(tmp_path, model_type, **changes)
    config = translate(EngineArgs(tmp_path, model_impl=model_impl)).engine
    assert read_blueprint(config, Shard()).overflows_float16 is overflows


def test_overrides_in_the_old_spelling(folder, tmp_path):
    tiny = save_tiny(tmp_path / "yarn", "olmo2", rms_norm_eps=0.1, **scaled("yarn", factor=16.0, **TRAINED))
    changes = {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", "factor": 16.0, **TRAINED}, "rms_norm_eps": 0.1}
    llm = start_for_logits(folder, hf_overrides=changes)
    assert_matches(llm, tiny.model)
    assert llm.llm_engine.model_config.max_model_len == 512


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        (scaled("dynamic", factor=2.0), 256),
        (scaled("longrope", short_factor=[1.1] * 8, long_factor=[3.0] * 8, original_max_position_embeddings=80), 80),
    ],
)
def test_the_context_ends_where_a_scaling_would_change(tmp_path, rope, limit):
    tiny = save_tiny(tmp_path, "olmo2", **rope)
    llm = start_for_logits(tmp_path)
    assert_matches(llm, tiny.model)
    assert llm.llm_engine.model_config.max_model_len == limit
    with pytest.raises(ConfigError, match=f"changes past {limit} tokens"):
        start(tmp_path, max_model_len=limit + 1)


def test_the_end_token_stops_a_request(olmo, folder):
    tokens = reference_greedy(olmo.model, PROMPT, 3)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, tokens[-1]]}))
    [result] = tokens_of(start(folder).generate(PROMPT, greedy(9, ignore_eos=False)))
    assert result == tokens[: tokens.index(tokens[-1]) + 1]


def test_dummy_weights_are_seeded_and_must_fit(folder):
    (folder / "model.safetensors").unlink()
    first, second = (tokens_of(start(folder, load_format="dummy").generate(PROMPT, greedy(5))) for _ in range(2))
    assert first == second
    with pytest.raises(ConfigError, match="The weights need"):
        start(folder, load_format="dummy", hf_overrides={"vocab_size": 2**33})


def test_remote_code_runs_only_when_trusted(olmo, folder, tmp_path):
    (folder / "mill.py").write_text(
        "from transformers import Olmo2Config, Olmo2ForCausalLM\n"
        "class MillConfig(Olmo2Config):\n    model_type = 'mill'\n"
        "class MillForCausalLM(Olmo2ForCausalLM):\n    config_class = MillConfig\n"
    )
    classes = {"AutoConfig": "mill.MillConfig", "AutoModelForCausalLM": "mill.MillForCausalLM"}
    change_config(folder, model_type="mill", architectures=["MillForCausalLM"], auto_map=classes)
    with pytest.raises(ConfigError, match="trust_remote_code"):
        start(folder)
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        assert_matches(start_for_logits(folder, trust_remote_code=True), olmo.model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({NORM: torch.ones(65)}, rf"{NORM} is \[65\].*\[64\]"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "no place for, such as model.layers.0.mlp.up_proj.bias"),
    ],
)
def test_wrong_tensors_are_named(folder, changes, message):
    change_weights(folder, changes)
    with pytest.raises(ConfigError, match=message):
        start(folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mamba", {}, "recurrent or convolutional|linear_attention layers|mamba layers"),
        ("rwkv", {}, "recurrent or convolutional"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "bypass"),
        ("gpt_oss", {"num_local_experts": 4, "swiglu_limit": 5.0}, "attention sinks"),
        ("llama4_text", {}, "chunked attention"),
        ("t5", {}, "encoder-decoder"),
        ("mpnet", {}, "not a decoder"),
        ("electra", {"embedding_size": 64}, "both ways"),
        ("olmo2", {"architectures": ["Olmo2ForQuestionAnswering"]}, "Olmo2ForQuestionAnswering"),
        ("olmo2", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
        ("camembert", {"is_decoder": True, "pad_token_id": 1}, "counts positions"),
        ("moshi", {"ffn_dim": 96}, "301 embeddings, but 300 logits"),
        ("no_such_type", {}, "no_such_type"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, model_type, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": model_type} | changes))
    with pytest.raises(ConfigError, match=message) as refusal:
        start(tmp_path, load_format="dummy")
    assert str(refusal.value).startswith(f"{changes.get('architectures', [model_type])[0]} cannot run")


def test_quantizing_on_load_is_refused(olmo):
    with pytest.raises(ConfigError, match="quantization='fp8' is only for built-in"):
        start(olmo.folder, quantization="fp8")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_refuses_a_model_that_mixes_tokens_outside_attention(olmo, dtype):
    mlp = type(olmo.model.model.layers[0].mlp)
    forward = mlp.forward
    with (
        mock.patch.object(mlp, "forward", lambda self, x: forward(self, x.cumsum(1))),
        pytest.raises(ConfigError, match=r"Olmo2ForCausalLM .* logits differ"),
    ):
        start(olmo.folder, dtype=dtype)
