"""What a trainer gets with its samples, and what becomes of open requests when it pauses."""

import asyncio
import copy

import numpy as np
import pytest
import torch
from models.test_families import CASES
from support import ENGINE, greedy, metric, random_ids, reference_greedy, reference_logits, save_tiny, start
from training.test_updates import retrained

from tokenmill import AsyncEngineArgs, AsyncLLMEngine, ConfigError, InvalidRequestError, RequestFailedError

PROMPT = random_ids(40, seed=0)


def reference_routes(model, token_ids):
    """Return each token's experts in the last layer, sorted. The first is dense."""
    chosen = []
    hook = model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: chosen.append(out[-1]))
    reference_logits(model, token_ids)
    hook.remove()
    return chosen[0].sort().values.numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}},
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "drafted", "split"],
)
def test_routed_experts_are_transformers_when_chunked_cached_and_preempted(options, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    tiny = save_tiny(tmp_path, "qwen3_moe", **CASES["qwen3-moe"][1])
    tight = {"max_num_batched_tokens": 25, "block_size": 4, "num_gpu_blocks_override": 60, "max_model_len": 128}
    llm = start(tmp_path, enable_return_routed_experts=True, **tight, **options)
    few = {"temperature": 2, "allowed_token_ids": [5, 6, 7], "n": 3}  # so that drafts are found, and some fail
    starts = [0, 17, 40, 0]
    params = [greedy(50, seed=seed, routed_experts_prompt_start=start, **few) for seed, start in enumerate(starts)]
    params[-1].logits_processors = [lambda _, logits: logits]
    for result, first in zip(llm.generate([PROMPT] * 4, params), starts, strict=True):
        for output in result.outputs:
            expected = reference_routes(tiny.model, PROMPT + output.token_ids[:-1])[first:]
            assert output.routed_experts.shape == (len(expected), 2, 3)
            assert not output.routed_experts[:, 0].any()
            np.testing.assert_array_equal(np.sort(output.routed_experts[:, 1]), expected)
    assert metric(llm, "num_preemptions")
    assert metric(llm, "prefix_cache_hits")
    if "speculative_config" in options:
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
    with pytest.raises(InvalidRequestError, match="routed_experts_prompt_start"):
        llm.generate(PROMPT, greedy(1, routed_experts_prompt_start=41))
    llm.llm_engine.shutdown()


def test_a_dense_model_has_no_routes(tiny):
    with pytest.raises(ConfigError, match="needs a built-in family with experts"):
        start(tiny.folder, enable_return_routed_experts=True)


def test_the_sampling_mask_is_what_transformers_filters_leave(tiny):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    drafting = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
    llm = start(tiny.folder, return_sampling_mask=True, logprobs_mode="processed_logprobs", speculative_config=drafting)
    params = greedy(30, temperature=0.7, top_k=12, top_p=0.8, seed=0, logprobs=0, n=2)
    for output in llm.generate(PROMPT * 2, params)[0].outputs:
        logits = reference_logits(tiny.model, PROMPT * 2 + output.token_ids[:-1])[-30:]
        for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(12), TopPLogitsWarper(0.8)):
            logits = warper(None, logits)
        assert output.sampling_mask.token_ids == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
        expected = logits.log_softmax(1).gather(1, torch.tensor(output.token_ids)[:, None]).sum()
        assert output.cumulative_logprob == pytest.approx(expected.item(), abs=1e-3)
    with pytest.raises(InvalidRequestError, match="a top_k to bound the mask"):
        llm.generate(PROMPT, greedy(1, temperature=1))


def test_workers_run_a_trainers_methods_on_plain_data(tiny):
    llm = start(tiny.folder, worker_extension_cls="training.extension.Trainer")
    assert llm.collective_rpc("describe", kwargs={"prefix": "rank "})[0]["name"] == "rank 0"
    with pytest.raises(RequestFailedError, match="KeyError: 'on purpose'"):
        llm.collective_rpc("fail")
    for call, message in [
        (["descibe"], "no method descibe. Did you mean describe"),
        (["__init__"], "no method __init__"),
        ([print], "no code travels"),
        (["describe", None, [torch.ones(1)]], "plain data"),
        (["get_model"], "must return plain data"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.collective_rpc(*call)
    assert llm.generate(PROMPT, greedy(3))[0].outputs[0].token_ids == reference_greedy(tiny.model, PROMPT, 3)
    with pytest.raises(ConfigError, match="must name a class that workers can import"):
        start(tiny.folder, worker_extension_cls="training.extension.Absent")


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_open_requests_across_a_pause_and_an_update(mode, tiny):
    new, count = retrained(tiny.model), 200

    async def last_output(stream):
        return [each async for each in stream][-1].outputs[0]

    async def run():
        engine = AsyncLLMEngine(AsyncEngineArgs(tiny.folder, **ENGINE))
        stream = engine.generate({"prompt_token_ids": PROMPT}, greedy(count), "open")
        await anext(stream)
        is_open = asyncio.ensure_future(last_output(stream))
        pausing = asyncio.ensure_future(engine.pause_generation(mode=mode, clear_cache=False))
        await asyncio.sleep(0)
        late = asyncio.ensure_future(last_output(engine.generate({"prompt_token_ids": PROMPT}, greedy(5), "late")))
        await pausing
        await engine.load_weights(copy.deepcopy(new).state_dict(), "1")
        assert await engine.is_paused()
        with pytest.raises(TimeoutError):
            await engine.wait_for_requests_to_drain(0.05)
        await engine.resume_generation()
        await engine.wait_for_requests_to_drain()
        outputs = await is_open, await late
        engine.shutdown()
        return outputs

    output, late = asyncio.run(run())
    assert late.token_ids == reference_greedy(new, PROMPT, 5)
    spans = [(span.version, span.start, span.end) for span in output.weight_versions]
    switch = spans[0][2]
    assert output.token_ids[:switch] == reference_greedy(tiny.model, PROMPT, switch)
    if mode == "keep":
        assert spans == [("default", 0, switch), ("1", switch, count)]
        assert output.token_ids[switch:] == reference_greedy(new, PROMPT + output.token_ids[:switch], count - switch)
    else:
        assert (len(spans), output.finish_reason) == (1, "abort" if mode == "abort" else "length")
