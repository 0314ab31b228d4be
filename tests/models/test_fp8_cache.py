"""The FP8 KV cache, against transformers with its keys and values rounded alike."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import greedy, random_ids, save_tiny, start
from transformers import DynamicCache

from tokenmill import ConfigError

PROMPT = random_ids(60, seed=0)
SCALES = [(0.004, 0.3), (0.7, 0.002)]  # the small ones clip, so a scale that is misread shows


def logprobs(llm):
    [result] = llm.generate(PROMPT, greedy(1, prompt_logprobs=0), use_tqdm=False)
    return torch.tensor(
        [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    )


@torch.no_grad()
def reference(model, dtype=None, scales=None):
    class RoundingCache(DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            most = torch.finfo(dtype).max
            pairs = zip((keys, values), scales[layer], strict=True)
            return super().update(*((x / s).clamp(-most, most).to(dtype).float() * s for x, s in pairs), layer)

    logits = model(torch.tensor([PROMPT]), past_key_values=RoundingCache() if dtype else None).logits[0]
    return logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


@pytest.mark.parametrize(
    ("name", "dtype", "place"),
    [
        ("fp8", torch.float8_e4m3fn, ""),
        ("fp8_e4m3", torch.float8_e4m3fn, "{}_proj."),
        ("fp8_e5m2", torch.float8_e5m2, None),
    ],
)
def test_keys_and_values_are_rounded_by_the_checkpoints_scales(tmp_path, name, dtype, place):
    model = save_tiny(tmp_path, "llama").model
    scales = [(1, 1)] * 2
    if place is not None:
        scales = SCALES
        tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
        for layer, pair in enumerate(scales):
            for kind, scale in zip("kv", pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{place.format(kind)}{kind}_scale"] = torch.tensor(scale)
        save_file(tensors, tmp_path / "model.safetensors")

    llm = start(tmp_path, kv_cache_dtype=name, max_num_batched_tokens=25)
    plain = start(tmp_path)
    assert (logprobs(llm) - reference(model, dtype, scales)).abs().median() < 2e-3
    assert (logprobs(llm) - reference(model)).abs().median() > 0.02
    torch.testing.assert_close(logprobs(plain), reference(model), atol=2e-4, rtol=0)
    sizes = [each.llm_engine.frontend.info.capacity.num_blocks for each in (llm, plain)]
    assert sizes[0] == 4 * sizes[1]


def test_scales_are_not_calculated_silently(tiny):
    with pytest.raises(ConfigError, match="calculate_kv_scales"):
        start(tiny.folder, kv_cache_dtype="fp8", calculate_kv_scales=True)
