"""An engine with new weights equals transformers with those weights, or an engine that has started with them."""

import copy
import shutil

import pytest
import torch
from draft_heads import Mtp
from models import test_from_transformers
from models.test_families import CASES, PROMPT, all_logits, assert_matches, start_for_logits
from models.test_formats import FORMATS, quantize_saved, save_mxfp4_gpt_oss
from models.test_vision import PICTURES, start_seeing
from models.test_vision import assert_matches as assert_sees
from safetensors.torch import load_file
from support import DEEPSEEK, HYBRID_EXPERTS, draw_weights, greedy, metric, save_tiny, start, tokens_of
from vision_models import FAMILIES, save_seeing

from tokenmill import InvalidRequestError, RequestFailedError

ROPE_CASES = ("linear", "dynamic", "llama3", "yarn", "yarn-tuned", "longrope", "mistral-full", "llama-wide-heads")
UP = "model.layers.1.mlp.up_proj.weight"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def retrained(model, seed=1):
    new = copy.deepcopy(model)
    torch.manual_seed(seed)
    draw_weights(new, new.config.model_type)
    return new


def tensors_in(folder):
    return load_file(folder / "model.safetensors", device=DEVICE)


def through_one_buffer(tensors):
    """As a sender does whose memory serves for the next tensor too."""
    buffer = torch.empty(max(each.nbytes for each in tensors.values()), dtype=torch.uint8, device=DEVICE)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ROPE_CASES])
def test_each_family_takes_all_its_tensors_after_a_deep_sleep(name, tmp_path):
    tiny = save_tiny(tmp_path, CASES[name][0], **CASES[name][1])
    llm = start_for_logits(tiny.folder, load_format="dummy")
    all_logits(llm, PROMPT)
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    llm.load_weights(through_one_buffer(tensors_in(tiny.folder)))
    llm.wake_up(["kv_cache"])
    assert_matches(llm, tiny.model)


@pytest.mark.parametrize(
    "name", ["llama-biased-tied", "qwen3-moe", "qwen3.5-moe", "gpt-oss", "gemma4-moe", "minimax-m2", "gpt2"]
)
def test_a_modules_own_parameters_serve_too_and_no_older_prefix_does(name, tmp_path):
    tiny = save_tiny(tmp_path, CASES[name][0], **CASES[name][1])
    llm = start(tiny.folder)
    llm.generate(PROMPT, greedy(3))
    assert llm.generate(PROMPT, greedy(3))[0].num_cached_tokens
    new = retrained(tiny.model)
    new.save_pretrained(tmp_path / "new")
    llm.load_weights(new.state_dict())
    [result], [fresh] = (each.generate(PROMPT, greedy(8, logprobs=0)) for each in (llm, start(tmp_path / "new")))
    assert (result.num_cached_tokens, result.outputs[0].logprobs) == (0, fresh.outputs[0].logprobs)


@pytest.mark.parametrize("name", [name for name in FORMATS if "act-order" not in name])
def test_each_format_from_tensors_and_from_a_folder(name, tmp_path):
    for seed, folder in enumerate((tmp_path / "old", tmp_path / "new")):
        save_tiny(folder, "deepseek_v3", **DEEPSEEK | {"qk_nope_head_dim": 16, "n_routed_experts": 6})
        torch.manual_seed(seed)
        quantize_saved(folder, name)
    llm = start_for_logits(tmp_path / "old")
    old = all_logits(llm, PROMPT)[1]
    llm.load_weights(through_one_buffer(tensors_in(tmp_path / "new")))
    assert all_logits(llm, PROMPT)[1].equal(all_logits(start_for_logits(tmp_path / "new"), PROMPT)[1])
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(tmp_path / "old")
    assert all_logits(llm, PROMPT)[1].equal(old)


def test_stacked_experts_in_mxfp4(tmp_path):
    save_mxfp4_gpt_oss(tmp_path)
    llm = start_for_logits(tmp_path)
    before = all_logits(llm, PROMPT)[1]
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(through_one_buffer(tensors_in(tmp_path)))
    assert all_logits(llm, PROMPT)[1].equal(before)


def test_another_order_of_inputs_is_refused_and_the_same_is_taken(tmp_path):
    for seed, folder in enumerate((tmp_path / "old", tmp_path / "new")):
        save_tiny(folder, "llama")
        torch.manual_seed(seed)
        quantize_saved(folder, "gptq-asymmetric-act-order")
    llm = start_for_logits(tmp_path / "old")
    before = all_logits(llm, PROMPT)[1]
    with pytest.raises(InvalidRequestError, match=r"layers.0.*_proj.* order of inputs"):
        llm.load_weights(tmp_path / "new")
    llm.collective_rpc("reload_weights")
    assert all_logits(llm, PROMPT)[1].equal(before)


def test_a_weight_without_its_scales_is_not_served(tmp_path):
    save_tiny(tmp_path, "llama")
    quantize_saved(tmp_path, "fp8-channel")
    with pytest.raises(InvalidRequestError, match=r"lacks the tensor .*up_proj.weight_scale.* Nothing changed"):
        start(tmp_path).load_weights({UP: tensors_in(tmp_path)[UP]})


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_on_load_takes_sixteen_bits(family, tmp_path):
    tiny = save_tiny(tmp_path, family, **CASES["qwen3-moe"][1] if family == "qwen3_moe" else {})
    new = retrained(tiny.model).bfloat16()
    new.save_pretrained(tmp_path / "new")
    llm, fresh = (start_for_logits(folder, quantization="fp8") for folder in (tmp_path, tmp_path / "new"))
    llm.load_weights(new.named_parameters())
    assert all_logits(llm, PROMPT)[1].equal(all_logits(fresh, PROMPT)[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_towers_are_updated_and_images_encoded_again(family, tmp_path):
    seeing = save_seeing(tmp_path, family)
    untied = {"tie_word_embeddings": False} if family == "qwen3-vl-moe" else {}  # only its text_config says otherwise
    llm, text = start_seeing(seeing, load_format="dummy", hf_overrides=untied), f"Look: {seeing.placeholder}"
    with pytest.raises(AssertionError):
        assert_sees(llm, seeing, text, PICTURES[:1])
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(tmp_path)
    assert_sees(llm, seeing, text, PICTURES[:1])


@pytest.mark.parametrize("family", ["gpt_neox", "olmoe"])
def test_a_model_in_transformers_modules(family, tmp_path):
    tiny = save_tiny(tmp_path, family, **test_from_transformers.CASES[family])
    llm, new = start_for_logits(tmp_path), retrained(tiny.model)
    llm.load_weights(new.named_parameters())
    assert_matches(llm, new)
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(tmp_path)
    assert_matches(llm, tiny.model)


def test_an_mtp_head_outlasts_sleep_and_is_updated_with_its_model(tmp_path):
    Mtp(tmp_path / "new", vocabulary="copied")  # a head that starts without weights uses the target's
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}}
    llm, fresh = start(tmp_path / "new", load_format="dummy", **drafting), start(tmp_path / "new", **drafting)
    llm.load_weights(tmp_path / "new")
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights({name: each for name, each in tensors_in(tmp_path / "new").items() if "layers.2." not in name})
    results = [tokens_of(each.generate(PROMPT, greedy(60, temperature=2, seed=0))) for each in (llm, fresh)]
    accepted = [metric(each, "spec_decode_num_accepted_tokens") for each in (llm, fresh)]
    assert results[0] == results[1]
    assert accepted[0] == accepted[1] > 0


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.slow),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["TP-PP", "EP", "DP"],
)
def test_each_layout(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    tiny = save_tiny(tmp_path, "qwen3_5_moe_text", **HYBRID_EXPERTS)
    llm = start_for_logits(tmp_path, load_format="dummy", **layout)
    with pytest.raises(InvalidRequestError, match=r"no tensor model.layers.3.mlp.oops"):  # only one stage can tell
        llm.load_weights(iter([("model.layers.3.mlp.oops", torch.ones(1))]))
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(copy.deepcopy(tiny.model).to(DEVICE).state_dict())
    assert_matches(llm, tiny.model)
    llm.load_weights(retrained(tiny.model).state_dict())
    llm.load_weights(tmp_path)
    llm.sleep(level=1)
    llm.wake_up()
    assert_matches(llm, tiny.model)
    llm.llm_engine.shutdown()


def test_a_head_that_differs_from_the_embeddings_it_is_tied_to_is_refused(tmp_path):
    tiny = save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    with pytest.raises(InvalidRequestError, match=r"lm_head.weight differs from the embeddings"):
        start(tmp_path).load_weights(tiny.model.state_dict() | {"lm_head.weight": torch.ones(300, 64)})


def test_one_tensor_changes_only_itself(tiny):
    llm, model = start_for_logits(tiny.folder), copy.deepcopy(tiny.model)
    for name in (UP, "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"):
        model.get_parameter(name).data.mul_(-1)
        llm.llm_engine.model_executor.driver_worker.model_runner.model.load_weights([(name, model.get_parameter(name))])
        assert_matches(llm, model)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model.layers.1.mlp.up.weight": torch.ones(96, 64)}, r"no tensor .*mlp.up.weight. Did you mean .*up_proj"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}, "no tensor model.layers.2.mlp.up_proj.weight"),
        ({UP: torch.ones(64, 96)}, r"up_proj.weight must be floats .* \[96, 64\], but .* \[64, 96\]"),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, r"up_proj.weight must be floats .* torch.int8"),
        ({UP: [1.0]}, "pairs of a name and a tensor"),
        ({UP: torch.ones(96, 64, device="meta")}, "up_proj.weight must be a plain, whole tensor"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name_and_half_an_update_is_not_served(tiny, wrong, message):
    llm = start_for_logits(tiny.folder)
    first = {"lm_head.weight": torch.zeros(300, 64)}
    with pytest.raises(InvalidRequestError, match=message):
        llm.load_weights(first | wrong, "never")
    assert_matches(llm, tiny.model)

    with pytest.raises(InvalidRequestError, match=message):  # what is still to come cannot be checked ahead
        llm.load_weights(iter((first | wrong).items()), "never")
    with pytest.raises(RequestFailedError, match=r"lacks the tensor lm_head.weight"):
        llm.generate(PROMPT, greedy(1))
    llm.load_weights({"lm_head.weight": tiny.model.lm_head.weight})
    assert_matches(llm, tiny.model)
    assert llm.get_weight_version() == "default"


def test_a_sleeping_engine_says_what_it_needs(tiny, tmp_path):
    llm = start_for_logits(shutil.copytree(tiny.folder, tmp_path / "model"))
    llm.sleep(level=1)
    assert llm.is_sleeping()
    with pytest.raises(RequestFailedError, match=r"asleep \(weights and kv_cache\)"):
        llm.generate(PROMPT, greedy(1))
    with pytest.raises(InvalidRequestError, match="wake_up with the tag weights"):
        llm.load_weights(tiny.folder)
    assert (llm.wake_up(["kv_cache"]), llm.wake_up(["weights"]), llm.is_sleeping()) == (False, True, False)
    assert_matches(llm, tiny.model)

    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(RequestFailedError, match=r"lacks 16 tensors, such as lm_head.weight"):
        llm.generate(PROMPT, greedy(1))
    for call in (lambda: llm.sleep(3), lambda: llm.sleep(mode="later"), lambda: llm.wake_up(["cache"])):
        with pytest.raises(InvalidRequestError):
            call()
    with pytest.raises(InvalidRequestError, match="a folder that holds a checkpoint"):
        llm.load_weights(tmp_path / "absent")
