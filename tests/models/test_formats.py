"""Each weight format, written here from its definition, against transformers on the weights that it stands for."""

import copy
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DEEPSEEK, GPT_OSS, greedy, random_ids, reference_logits, save_tiny, start
from transformers import AutoModelForCausalLM

from tokenmill import ConfigError

PROMPT = random_ids(90, seed=0)
GROUP = 32


def pack(values, bits, order=None):
    """Pack along the last dimension, the first value lowest."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))
    return ((fields if order is None else fields[..., order]) << torch.arange(0, 32, bits)).sum(-1).int()


def integers(shape, bits, group=GROUP, is_symmetric=False, is_shuffled=False):
    group = shape[1] if group == -1 else group
    codes = torch.randint(2**bits, shape)
    groups = torch.arange(shape[1]) // group
    if is_shuffled:
        groups = groups[torch.randperm(shape[1])]
    scales = (torch.rand(shape[0], shape[1] // group) + 0.5).div(2**bits * 3).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else torch.randint(2**bits, scales.shape)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(shape, bits=4, version=1, **options):
    codes, scales, zeros, groups, weight = integers(shape, bits, **options)
    stored_zeros = (zeros - int(version == 1)) % 2**bits
    return weight, {
        "qweight": pack(codes, bits).T,
        "qzeros": pack(stored_zeros.T, bits),
        "scales": scales.T,
        "g_idx": groups,
    }


def awq(shape):
    codes, scales, zeros, _, weight = integers(shape, 4)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return weight, {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order), "scales": scales.T}


def compressed(shape, bits=4, is_symmetric=True, **options):
    codes, scales, zeros, groups, weight = integers(shape, bits, is_symmetric=is_symmetric, **options)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    if not is_symmetric:
        tensors |= {"weight_zero_point": pack(zeros.T, bits).T, "weight_g_idx": groups}
    return weight, tensors


def fp8(shape, block, name="weight_scale", **extra):
    codes = (torch.randn(shape) * 60).to(torch.float8_e4m3fn)
    height = block[0] or shape[0]
    width = block[1] or shape[1]
    scales = (torch.rand(math.ceil(shape[0] / height), shape[1] // width) + 0.5) / 400
    weight = codes.float() * torch.kron(scales, torch.ones(height, width))[: shape[0]]
    return weight, {
        "weight": codes,
        name: scales.squeeze() if scales.numel() == 1 and block == (0, 0) else scales,
        **extra,
    }


def small_floats(shape, scales):
    """Return the weight that random E2M1 codes stand for under these scales, and the codes, two to a byte."""
    codes = torch.randint(16, shape)
    exponents, mantissas = codes >> 1 & 3, codes & 1
    sizes = torch.where(exponents == 0, mantissas / 2, 2.0 ** (exponents - 1) * (1 + mantissas / 2))
    weight = sizes * (1 - 2 * (codes >> 3)) * scales.repeat_interleave(shape[-1] // scales.shape[-1], -1)
    return weight, (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def nvfp4(shape, is_from_modelopt):
    scales = (torch.rand(shape[0], shape[1] // 16) ** 4 * 448).to(torch.float8_e4m3fn)
    scales[0, 0], scales[1, 0] = 0, 2**-9  # the least, and the least but zero
    factor = (torch.rand(()) + 0.5) / 2500
    weight, codes = small_floats(shape, scales.float() * factor)
    if is_from_modelopt:
        return weight, {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor * 3}
    factors = {"weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)}
    return weight, {"weight_packed": codes, "weight_scale": scales, **factors}


def mxfp4(shape):
    exponents = torch.randint(120, 125, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    weight, codes = small_floats(shape, 2 ** (exponents.float() - 127))
    return weight, {"weight_packed": codes, "weight_scale": exponents}


def tensors_config(kind, bits, inputs=None, **weights):
    group = {"weights": {"type": kind, "num_bits": bits, **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FORMATS = {
    "gptq": (GPTQ, lambda s: gptq(s, is_symmetric=True)),
    "gptq-asymmetric-act-order": (GPTQ, lambda s: gptq(s, is_shuffled=True)),
    "gptq-v2-one-group": (GPTQ | {"checkpoint_format": "gptq_v2"}, lambda s: gptq(s, version=2, group=-1)),
    "gptq-8": (GPTQ | {"bits": 8}, lambda s: gptq(s, bits=8)),
    "awq": ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, awq),
    "w4a16": (tensors_config("int", 4), compressed),
    "w4a16-asymmetric-act-order": (tensors_config("int", 4), lambda s: compressed(s, 4, False, is_shuffled=True)),
    "w8a16": (tensors_config("int", 8), lambda s: compressed(s, 8, group=-1)),
    "fp8-static": ({"quant_method": "fp8"}, lambda s: fp8(s, (0, 0), input_scale=torch.tensor(0.1))),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [64, 32]},
        lambda s: fp8(s, (64, 32), "weight_scale_inv"),
    ),
    "fp8-channel": (tensors_config("float", 8, {"num_bits": 8}), lambda s: fp8(s, (1, 0))),
    "nvfp4-modelopt": (MODELOPT, lambda s: nvfp4(s, is_from_modelopt=True)),
    "nvfp4": (tensors_config("float", 4, {"num_bits": 4}, group_size=16), lambda s: nvfp4(s, is_from_modelopt=False)),
    "mxfp4": (tensors_config("float", 4, group_size=32), mxfp4),
}


def save_quantized(folder, name, model_type="qwen2", changes=()):
    """Return a transformers model with the weights that the checkpoint in `folder` stands for."""
    model = save_tiny(folder, model_type).model
    settings, quantize = FORMATS[name]
    tensors = dict(model.state_dict())
    for layer_name, layer in model.named_modules():
        # One projection of a fused group is skipped, and the head is quantized, as some tools do it.
        is_head = layer_name == "lm_head" and name.startswith(("w8", "fp8", "nvfp4"))
        if (layer_name.endswith("_proj") or is_head) and layer_name != "model.layers.1.mlp.up_proj":
            layer.weight.data, stored = quantize(tensors.pop(f"{layer_name}.weight").shape)
            if name == "gptq" and layer.bias is None:
                stored["bias"] = torch.zeros(len(layer.weight))
            tensors |= {f"{layer_name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    save_file(tensors | dict(changes), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def save_quantized_experts(folder, name, **changes):
    save_tiny(folder, "deepseek_v3", **DEEPSEEK | {"qk_nope_head_dim": 16} | changes)
    return quantize_saved(folder, name)


def save_mxfp4_gpt_oss(folder, **changes):
    model = save_tiny(folder, "gpt_oss", **GPT_OSS | changes).model
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = tensors.pop(name).mT
        weight, stored = mxfp4(stack.shape)
        stack.copy_(weight)
        tensors[f"{name}_blocks"] = stored["weight_packed"].unflatten(2, (-1, 16))
        tensors[f"{name}_scales"] = stored["weight_scale"]
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def quantize_saved(folder, name):
    """Likewise, in place. transformers stores experts apart, but fuses them in memory, so it reads a file too."""
    settings, quantize = FORMATS[name]
    path = folder / "model.safetensors"
    dense = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors = {}
    for key, tensor in dense.items():
        if re.search(r"_proj|\.w\d\.", key) and key.endswith("weight") and tensor.ndim == 2:
            dense[key], stored = quantize(tensor.shape)
            tensors |= {key.removesuffix("weight") + part: each.contiguous() for part, each in stored.items()}
        else:
            tensors[key] = tensor
    save_file(dense, path)
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))
    path.unlink()
    save_file(tensors, path)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def distance(llm, model):
    """Return the largest error in the log-probabilities of a prefill, and of the decoding after it."""
    [result] = llm.generate(PROMPT, greedy(5, logprobs=0, prompt_logprobs=0), use_tqdm=False)
    tokens = PROMPT + result.outputs[0].token_ids
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    expected = reference_logits(model, tokens[:-1]).log_softmax(-1)[range(len(positions)), tokens[1:]]
    logprobs = torch.tensor([each[token].logprob for each, token in zip(positions, tokens[1:], strict=True)])
    return (logprobs - expected).abs()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_means_what_its_definition_says(name, tmp_path):
    model = save_quantized(tmp_path, name)
    assert distance(start(tmp_path, max_num_batched_tokens=70), model).max() < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["awq", "fp8-block", "nvfp4"])
def test_formats_in_sixteen_bits_on_fused_projections(name, dtype, tmp_path):
    model = save_quantized(tmp_path, name, "phi3")
    bfloat16_limit = 0.08 if name == "nvfp4" else 0.06  # on these weights, transformers' own bfloat16 is 0.085 away
    assert distance(start(tmp_path, dtype=dtype), model).median() < (0.01 if dtype == "float16" else bfloat16_limit)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_for_experts_and_latent_attention(name, tmp_path):
    model = save_quantized_experts(tmp_path, name)
    llm = start(tmp_path, max_num_batched_tokens=70, quantization="moe_wna16" if name == "awq" else None)
    assert distance(llm, model).max() < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gptq-asymmetric-act-order", "fp8-block"])
def test_quantized_experts_in_sixteen_bits(name, dtype, tmp_path):
    model = save_quantized_experts(tmp_path, name)
    llm = start(tmp_path, dtype=dtype, max_num_batched_tokens=16)  # larger steps may round their inputs to FP8
    assert distance(llm, model).median() < (0.01 if dtype == "float16" else 0.06)


@pytest.mark.gpu
def test_gptq_in_float16_on_a_card_without_triton_or_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device=None: (7, 0))
    model = save_quantized_experts(tmp_path, "gptq-asymmetric-act-order")
    assert distance(start(tmp_path, dtype="auto"), model).median() < 0.01


def test_fp8_on_load_for_experts(tmp_path):
    model = save_tiny(tmp_path, "mixtral").model
    assert 0.005 < distance(start(tmp_path, quantization="fp8"), model).median() < 0.3


@pytest.mark.parametrize("name", ["gptq", "w8a16", "fp8-block", "nvfp4-modelopt"])
def test_made_up_weights_are_quantized_too(name, tmp_path):
    save_quantized(tmp_path, name)
    plain = start(tmp_path, load_format="dummy", hf_overrides={"quantization_config": None})
    logprobs = [
        torch.tensor([each[token].logprob for each, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)])
        for llm in (plain, start(tmp_path, load_format="dummy"))
        for result in llm.generate(PROMPT, greedy(1, prompt_logprobs=0))
    ]
    assert 1e-4 < (logprobs[0] - logprobs[1]).abs().median() < 0.5


def test_gpt_oss_in_mxfp4(tmp_path):
    model = save_mxfp4_gpt_oss(tmp_path)
    assert distance(start(tmp_path, max_num_batched_tokens=70, quantization="mxfp4"), model).max() < 1e-3


def test_modelopt_mixes_formats_by_layer_and_may_say_so_in_a_file_of_its_own(tmp_path, monkeypatch):
    """As in NVIDIA's releases, attention is FP8, and the MLPs and the head are NVFP4."""

    def quantize(shape):
        is_attention = shape[0] <= 64 and shape[1] == 64
        return fp8(shape, (0, 0), input_scale=torch.tensor(0.1)) if is_attention else nvfp4(shape, True)

    monkeypatch.setitem(FORMATS, "nvfp4-mixed", (None, quantize))
    model = save_quantized(tmp_path, "nvfp4-mixed")
    algorithms = {"model.layers.0.self_attn.q_proj": "FP8", "lm_head": "W4A16_NVFP4"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert distance(start(tmp_path, quantization="modelopt_mixed"), model).max() < 1e-3


def test_modelopts_fp8_blocks(tmp_path, monkeypatch):
    def quantize(shape):
        weight, stored = fp8(shape, (128, 128))
        return weight, stored | {"weight_scale": stored["weight_scale"][:, None, :, None]}

    monkeypatch.setitem(FORMATS, "blocks", (MODELOPT | {"quant_algo": "fp8_pb_wo"}, quantize))
    save_tiny(tmp_path, "llama", hidden_size=128, intermediate_size=256)
    model = quantize_saved(tmp_path, "blocks")
    assert distance(start(tmp_path), model).max() < 2e-3


def test_fp8_blocks_that_number_as_many_as_the_outputs(tmp_path, monkeypatch):
    """Like DeepSeek V3's o_proj. Here, the inputs are 2 blocks wide and a block is 2 outputs high."""
    settings = {"quant_method": "fp8", "weight_block_size": [2, 32]}
    monkeypatch.setitem(FORMATS, "low-blocks", (settings, lambda s: fp8(s, (2, 32), "weight_scale_inv")))
    model = save_quantized(tmp_path, "low-blocks")
    assert distance(start(tmp_path), model).max() < 1e-3


def test_fp8_on_load_rounds_a_little(tiny):
    assert 0.005 < distance(start(tiny.folder, quantization="fp8"), tiny.model).median() < 0.3


def test_settings_in_a_file_of_their_own_and_a_flag_that_agrees(tmp_path):
    model = save_quantized(tmp_path, "gptq")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    llm = start(tmp_path, hf_overrides={"quantization_config": None}, quantization="gptq_marlin")
    assert distance(llm, model).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "'awq' was asked for, but the checkpoint is gptq"),
        ({"hf_overrides": {"quantization_config": GPTQ | {"bits": 3}}}, r"gptq \(3 bits"),
        ({"hf_overrides": {"quantization_config": tensors_config("int", 8, {"num_bits": 8})}}, "int W8A8"),
        ({"hf_overrides": {"quantization_config": MODELOPT | {"quant_algo": "NVFP4_AWQ"}}}, "ModelOpt's NVFP4_AWQ"),
        ({"hf_overrides": {"quantization_config": None}}, "lacks the tensor model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, options, message):
    save_quantized(tmp_path, "gptq")
    with pytest.raises(ConfigError, match=message):
        start(tmp_path, **options)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("bias", torch.ones(64)), ("g_idx", torch.zeros(96, dtype=torch.int32)), ("qzeros", torch.zeros(3, 9).int())],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor):
    save_quantized(tmp_path, "gptq", changes={f"model.layers.0.mlp.down_proj.{name}": tensor})
    with pytest.raises(ConfigError, match=f"model.layers.0.mlp.down_proj.{name}"):
        start(tmp_path)
