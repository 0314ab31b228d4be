"""Models with recurrent layers: their checkpoints, and their state under chunks, caches and drafts."""

import logging

import pytest
import torch
from draft_heads import QwenMtp
from models.test_families import CASES, PROMPT, assert_matches, scaled, start_for_logits
from models.test_formats import FORMATS, distance, quantize_saved
from safetensors.torch import load_file, save_file
from support import (
    HYBRID,
    HYBRID_EXPERTS,
    TINY,
    VOCAB_SIZE,
    greedy,
    metric,
    random_ids,
    reference_greedy,
    reference_logits,
    save_lora,
    save_tiny,
    start,
    tokens_of,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tokenmill import ConfigError, LoRARequest, SamplingParams
from tokenmill.worker.runner import Runner
from tokenmill.worker.sampler import Sampler

pytestmark = pytest.mark.usefixtures("poisoned_blocks")

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID, max_position_embeddings=2048)


@pytest.fixture
def chunks(monkeypatch):
    """The token counts of each step's items."""
    counts, launch = [], Runner.launch_forward

    def launch_and_look(runner, step):
        counts.append(step.counts)
        launch(runner, step)

    monkeypatch.setattr(Runner, "launch_forward", launch_and_look)
    return counts


def save_with_vision_tower(folder, model_type, changes):
    """Return transformers' model of the whole, saved as the published checkpoints are."""
    text = save_tiny(folder / "text", f"{model_type}_text", **changes).model
    config = AutoConfig.for_model(model_type, text_config=TINY | changes, vision_config=VISION)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    save_file(model.state_dict() | {"mtp.fc.weight": torch.zeros(3)}, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_a_chunk_may_be_cut_at_every_position(name, tmp_path, chunks):
    model = save_tiny(tmp_path, CASES[name][0], **CASES[name][1]).model
    llm = start(tmp_path, max_logprobs=-1, logprobs_mode="raw_logits", block_size=128, max_num_batched_tokens=80)
    expected = reference_logits(model, PROMPT)[-1]
    for cut in range(1, len(PROMPT)):
        # The first prompt leaves the second just so much of the first step.
        _, result = llm.generate([random_ids(80 - cut, cut), PROMPT], greedy(1, logprobs=-1), use_tqdm=False)
        assert chunks[-2:] == [[80 - cut, cut], [len(PROMPT) - cut]]
        logits = torch.tensor([result.outputs[0].logprobs[0][token].logprob for token in range(VOCAB_SIZE)])
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "changes"), [("qwen3_5", HYBRID), ("qwen3_5_moe", HYBRID_EXPERTS)])
def test_a_tower_without_a_processor_serves_text_and_says_so(model_type, changes, tmp_path, caplog):
    model = save_with_vision_tower(tmp_path, model_type, changes)
    names = list(load_file(tmp_path / "model.safetensors"))
    assert any(name.startswith("model.visual.") for name in names)
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in names) == (model_type == "qwen3_5_moe")
    assert_matches(start_for_logits(tmp_path), model)
    assert [each.levelno for each in caplog.records if "serves text only" in each.message] == [logging.WARNING]


def test_overrides_reach_the_text_config_as_the_model_cards_write_them(tmp_path):
    yarn = scaled("yarn", factor=4.0, original_max_position_embeddings=32, partial_rotary_factor=0.5)
    model = save_with_vision_tower(tmp_path / "scaled", "qwen3_5", HYBRID | yarn)
    save_with_vision_tower(tmp_path / "plain", "qwen3_5", HYBRID)
    assert_matches(start_for_logits(tmp_path / "plain", hf_overrides={"text_config": yarn}), model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_was_trained_beside_the_vision_tower(tmp_path):
    model = save_with_vision_tower(tmp_path, "qwen3_5", HYBRID)
    adapted = save_lora(tmp_path / "lora", model, target_modules=r".*language_model.*_proj\w*").get_base_model()
    results = start(tmp_path, enable_lora=True).generate(
        PROMPT, greedy(9), lora_request=LoRARequest("a", 1, tmp_path / "lora")
    )
    assert tokens_of(results) == [reference_greedy(adapted, PROMPT, 9)] != [reference_greedy(model, PROMPT, 9)]


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_format(name, model_type, tmp_path):
    save_tiny(tmp_path, model_type, **HYBRID_EXPERTS | {"num_hidden_layers": 2, "full_attention_interval": 2})
    model = quantize_saved(tmp_path, name)
    assert distance(start(tmp_path, max_num_batched_tokens=70), model).max() < 1e-3


def test_a_sigmoid_may_gate_the_output(hybrid):
    model = AutoModelForCausalLM.from_pretrained(hybrid.folder)
    for name, module in model.named_modules():
        if name.endswith("linear_attn.norm"):  # transformers knows only SiLU, which is the gate times its sigmoid
            module.register_forward_hook(lambda _, inputs, out: out / inputs[1])
    assert_matches(start_for_logits(hybrid.folder, hf_overrides={"output_gate_type": "sigmoid"}), model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_round_no_more_than_in_transformers(hybrid, dtype):
    rounded = AutoModelForCausalLM.from_pretrained(hybrid.folder, dtype=dtype)
    theirs, exact = (reference_logits(each, PROMPT).log_softmax(1) for each in (rounded, hybrid.model))
    assert distance(start(hybrid.folder, dtype=dtype), hybrid.model).mean() < 1.5 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("drafting", [None, {"method": "ngram", "adaptive": False}])
def test_an_agents_next_turn_is_a_cache_hit(hybrid, drafting):
    llm, opening = start(hybrid.folder, speculative_config=drafting), [5, 6, 7, 8]
    history = random_ids(191, 0)
    [first] = llm.generate(history + opening, greedy(5))
    rewritten = history + random_ids(40, 1) + opening  # the template has dropped the reply's reasoning
    [second] = llm.generate(rewritten, greedy(600, allowed_token_ids=[3, 4, 5]))
    continued = rewritten + second.outputs[0].token_ids + random_ids(9, 2)
    [third] = llm.generate(continued, greedy(5))
    assert (first.num_cached_tokens, second.num_cached_tokens, third.num_cached_tokens) == (0, 176, 736)
    assert third.outputs[0].token_ids == reference_greedy(hybrid.model, continued, 5)


@pytest.mark.parametrize(("num_samples", "counts"), [(1, [[600]]), (2, [[592], [8, 8]])])
def test_without_prefix_caching_a_prompt_stops_for_a_snapshot_only_if_it_has_samples(
    hybrid, num_samples, counts, chunks
):
    llm = start(hybrid.folder, enable_prefix_caching=False, max_num_batched_tokens=1024)
    chunks.clear()  # of the steps that a GPU rehearses
    llm.generate(random_ids(600, 0), SamplingParams(n=num_samples, max_tokens=1))
    assert chunks == counts


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_a_small_cache_evicts_to_the_host_and_preempts(family, tmp_path):
    changes = CASES["qwen3.5" if family == "qwen3_5_text" else "gemma3"][1]
    model = save_tiny(tmp_path, family, **changes).model
    llm = start(
        tmp_path,
        num_gpu_blocks_override=40 if family == "qwen3_5_text" else 20,
        swap_space=0.1,
        max_num_batched_tokens=32,
    )
    prompts = [random_ids(100, seed % 2) + random_ids(30, seed) for seed in range(2, 8)]
    expected = [reference_greedy(model, prompt, 100) for prompt in prompts]
    assert tokens_of(llm.generate(prompts, greedy(100))) == expected
    assert metric(llm, "num_preemptions") > 0
    for prompt, tokens in zip(prompts, expected, strict=True):
        [again] = llm.generate(prompt, greedy(9))
        assert again.outputs[0].token_ids == tokens[:9] and again.num_cached_tokens >= 96


def test_a_window_lets_a_small_cache_serve_a_long_context(tmp_path):
    model, prompt = save_tiny(tmp_path, "mistral", sliding_window=20).model, random_ids(200, 0)
    llm = start(tmp_path, num_gpu_blocks_override=5, max_num_batched_tokens=32, max_model_len=256)
    assert tokens_of(llm.generate(prompt, greedy(50))) == [reference_greedy(model, prompt, 50)]


@pytest.mark.parametrize(("model_type", "changes"), [("qwen3_5_text", HYBRID), ("qwen3_5_moe_text", HYBRID_EXPERTS)])
def test_the_mtp_head_gives_the_logits_of_its_definition(model_type, changes, tmp_path, monkeypatch):
    head, seen, draw = QwenMtp(tmp_path, model_type, **changes), [], Sampler.draw_from_logits

    def draw_and_look(sampler, batch):  # no output shows a rejected draft
        logits = sampler.logits[0].clone()
        drawn = draw(sampler, batch)
        if batch.tables is not sampler._rows.tables:
            token_ids = batch.tables.token_ids[batch.rows[0], : batch.next_positions[0]].tolist()
            seen.append(([*token_ids, int(drawn[0])], logits))
        return drawn

    monkeypatch.setattr(Sampler, "draw_from_logits", draw_and_look)
    drafting = {"method": "qwen3_next_mtp", "num_speculative_tokens": 3, "adaptive": False}
    llm = start(tmp_path, speculative_config=drafting, max_num_batched_tokens=16, enforce_eager=True)
    seen.clear()  # on a GPU, the start rehearses drafting
    llm.generate(random_ids(37, 0), greedy(30, allowed_token_ids=[3, 4]), use_tqdm=False)
    assert len(seen) > 20 and metric(llm, "spec_decode_num_accepted_tokens") > 3
    for first in range(0, len(seen), 3):
        got = torch.stack([logits.cpu() for _, logits in seen[first : first + 3]])
        torch.testing.assert_close(got, head.logits(seen[first + 2][0], 3), atol=5e-4, rtol=0)


def test_a_hybrid_model_that_drafts_for_itself_is_right_even_from_a_snapshot(hybrid):
    drafting = {"model": str(hybrid.folder), "num_speculative_tokens": 3, "adaptive": False}
    llm = start(hybrid.folder, speculative_config=drafting, max_num_batched_tokens=32)
    results = llm.generate([PROMPT, [*PROMPT, 5]], greedy(40))
    assert tokens_of(results)[0] == reference_greedy(hybrid.model, PROMPT, 40) and results[1].num_cached_tokens == 48
    assert metric(llm, "spec_decode_num_accepted_tokens") == metric(llm, "spec_decode_num_draft_tokens") > 0


def test_a_hybrid_model_may_draft_for_one_without_state(hybrid, tiny):
    llm = start(tiny.folder, speculative_config={"model": str(hybrid.folder)})
    assert tokens_of(llm.generate([PROMPT] * 2, greedy(60))) == [reference_greedy(tiny.model, PROMPT, 60)] * 2


def test_states_leave_room_for_prompts(hybrid, caplog):
    def capacity(**options):
        return start(hybrid.folder, kv_cache_memory_bytes=1 << 20, **options).frontend.info.capacity

    plenty = start(hybrid.folder, max_num_seqs=1000).frontend.info.capacity
    assert plenty.num_rows == 1000 and "can run at once" not in caplog.text
    default, asked, long = capacity(max_num_seqs=None), capacity(max_num_seqs=1000), capacity(max_model_len=1800)
    assert 1 < long.num_rows < default.num_rows < asked.num_rows < 1000
    token_bytes = 2 * 2 * 32 * 4
    assert default.num_slots * token_bytes >= 1 << 19 and asked.num_slots * token_bytes >= 1 << 18
    assert f"Only {asked.num_rows} requests can run at once, not max_num_seqs=1000" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "mtp"}}, "has no MTP layers"),
        ({"hf_overrides": {"linear_num_value_heads": 6}}, "linear_num_value_heads must be a multiple"),
        ({"hf_overrides": {"output_gate_type": "tanh"}}, "output_gate_type must be"),
        ({"hf_overrides": {"partial_rotary_factor": 0.1}}, "partial_rotary_factor must give"),
        ({"hf_overrides": {"layer_types": ["mamba"] * 4}}, "layer_types may hold only"),
        ({"hf_overrides": {"linear_num_key_heads": 1}, "tensor_parallel_size": 2}, "These sizes can: 1[.]"),
        ({"kv_cache_memory_bytes": 20_000}, "No memory is left"),
    ],
)
def test_what_cannot_run_is_refused_by_name(hybrid, options, message, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    with pytest.raises(ConfigError, match=message):
        start(hybrid.folder, **options)
