"""Real ranks, over gloo or NCCL, against one process. Each start is slow, so each test asks for many features."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import forked_ranks
import pytest
import torch
from draft_heads import Eagle3
from models.test_families import save_internlm2
from models.test_formats import save_quantized, save_quantized_experts
from support import SMOL, embed, greedy, metric, random_ids, reference_greedy, save_lora, save_tiny, start, tokens_of
from transformers import AutoTokenizer

from tokenmill import ConfigError, EngineArgs, LoRARequest, SamplingParams, StructuredOutputsParams
from tokenmill.cli import parsing, serve, shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PAGE = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
LAYOUTS = re.findall(r"^tokenmill serve MODEL (.*?) +#", PAGE.split("\n## ")[1], re.MULTILINE)
assert LAYOUTS
FEW = list(range(3, 7))
SMALL = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 30, "block_size": 4, "max_model_len": 80}


@pytest.fixture(autouse=True)
def _ranks_may_share_a_gpu(monkeypatch):
    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")


@pytest.fixture
def forked(monkeypatch):
    forked_ranks.install(monkeypatch)


def assert_same_as_one_process(folder, model, layout, targets="all-linear", more=(), **options):
    """Run ids, embeddings, an adapter, sampling and scores, with chunks, shared prefixes and preemption."""
    if targets:
        save_lora(folder / "lora", model, target_modules=targets)
    ids = random_ids(40, 0)
    prompts = [ids, ids[:33], {"prompt_embeds": embed(model, ids[:9])}, ids[:21], [5], ids[:30], *[[6, 7]] * len(more)]
    params = [greedy(20, logprobs=2, prompt_logprobs=0), greedy(20, allowed_token_ids=FEW, logprobs=0)]
    params += [greedy(20, temperature=0.9, seed=1, top_p=0.9, n=2), greedy(20, repetition_penalty=1.5, logprobs=0)]
    params += [greedy(9, logits_processors=[lambda ids, logits: logits.roll(len(ids))]), greedy(20), *more]
    loras = [
        LoRARequest("a", 1, folder / "lora") if targets and index % 3 == 0 else None for index in range(len(prompts))
    ]
    options = SMALL | {"enable_lora": True} | options
    llm, outcomes = start(folder, **options | layout), []
    for each in (llm, start(folder, **options | {"speculative_config": None, "swap_space": 0})):
        results = each.generate(prompts, params, lora_request=loras, use_tqdm=False)
        results += each.generate(ids, greedy(5), use_tqdm=False)
        outputs = [output for result in results for output in result.outputs]
        vector = each.embed(ids, use_tqdm=False)[0].outputs.embedding
        outcomes.append(
            ([out.token_ids for out in outputs], [out.cumulative_logprob or 0.0 for out in outputs] + vector)
        )
    assert outcomes[0][0] == outcomes[1][0]
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1], atol=5e-3, rtol=0)
    assert metric(llm, "num_preemptions") > 0
    assert metric(llm, "prefix_cache_hits") > 0
    if options.get("speculative_config"):
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
    if "profiler_config" in layout:
        llm.start_profile()
        llm.generate(ids, greedy(2), use_tqdm=False)
        llm.stop_profile()
    llm.llm_engine.shutdown()


def drafting(**config):
    return {"speculative_config": config | {"adaptive": False, "num_speculative_tokens": 2}}


def test_tp2_with_act_order_gptq_and_a_draft_model(tmp_path):
    model = save_quantized(tmp_path, "gptq-asymmetric-act-order")
    save_tiny(tmp_path / "draft", "llama")
    profiler = {"profiler": "torch", "torch_profiler_dir": tmp_path / "traces", "torch_profiler_with_stack": False}
    layout = {"tensor_parallel_size": 2, "profiler_config": profiler}
    assert_same_as_one_process(tmp_path, model, layout, **drafting(model=tmp_path / "draft"))
    assert sorted(path.name.partition(".")[0] for path in (tmp_path / "traces").iterdir()) == ["dp0_rank0", "dp0_rank1"]


@pytest.mark.usefixtures("forked")
def test_tp4_with_copied_kv_heads_grouped_projections_and_a_host_tier(tmp_path):
    model, changes = save_internlm2(tmp_path)
    options = {"hf_overrides": changes, "swap_space": 0.01} | drafting(method="ngram")
    assert_same_as_one_process(tmp_path, model, {"tensor_parallel_size": 4}, None, **options)


@pytest.mark.usefixtures("forked")
def test_pp3_with_eagle_and_a_grammar(tmp_path):
    model = save_tiny(tmp_path, "llama", num_hidden_layers=7, tie_word_embeddings=True).model
    AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(["ab"], 280).save_pretrained(tmp_path)
    Eagle3(tmp_path / "head", model)
    more = [SamplingParams(seed=3, structured_outputs=StructuredOutputsParams(regex="[ab]{12}"))]
    options = drafting(model=tmp_path / "head") | {"skip_tokenizer_init": False}
    assert_same_as_one_process(tmp_path, model, {"pipeline_parallel_size": 3}, ["v_proj", "up_proj"], more, **options)


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("flags", LAYOUTS)
def test_each_layout_in_the_docs_with_quantized_experts(tmp_path, flags):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    given = shared.engine_args(parsing.parse(parser, ["MODEL", *re.sub(r"\d+", "2", flags).split()]))
    layout = {name: value for name, value in vars(given).items() if value != getattr(EngineArgs("MODEL"), name)}
    assert layout
    name = "awq" if given.enable_expert_parallel else "gptq-asymmetric-act-order"
    model = save_quantized_experts(tmp_path, name, moe_intermediate_size=64)
    more = [greedy(70)] * 4 * ("data_parallel_size" in layout)  # enough to fill two caches
    assert_same_as_one_process(tmp_path, model, layout, ["o_proj"], more)


@pytest.mark.usefixtures("forked")
def test_a_split_that_cannot_work_names_those_that_can(tiny):
    with pytest.raises(ConfigError, match=r"tensor_parallel_size=3 cannot split.*These sizes can: 1, 2, 4"):
        start(tiny.folder, tensor_parallel_size=3)


@pytest.mark.slow
def test_a_rank_that_hangs_in_a_step_is_named(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("""
import sys, time
if "tokenmill.executor.rank" in sys.orig_argv and sys.orig_argv[-2] == "1":
    from tokenmill.worker.runner import Runner
    def hang(self, step): time.sleep(600)
    Runner.launch_forward = hang
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "4")
    [result] = start(tiny.folder, tensor_parallel_size=2).generate([5], greedy(3))
    assert str(result.error).endswith("4 s (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS). Rank 1 is stuck in hang.")


@pytest.mark.gpu
def test_sums_through_symmetric_memory_give_the_same_tokens(tiny, tmp_path, monkeypatch, capfd):
    """Ranks that share a card take turns on it, so the timer is told what to find."""
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if "tokenmill.executor.rank" in sys.orig_argv:
    from tokenmill.kernels import fast_sums
    timer = fast_sums._time_in_a_graph
    def biased(each, x):
        name = getattr(each, "func", each).__name__
        return timer(each, x) * 0 + (name != ("_in_one_shot" if x.nbytes <= 16384 else "_in_two_shots"))
    fast_sums._time_in_a_graph, fast_sums._TRIED_BYTES = biased, (16384, 65536)
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    prompts = [random_ids(100, 0), [5]]
    results = start(tiny.folder, tensor_parallel_size=2).generate(prompts, greedy(12))
    assert tokens_of(results) == [reference_greedy(tiny.model, prompt, 12) for prompt in prompts]
    assert re.search("one shot up to 16 KiB.*two shots up to 64 KiB", "".join(capfd.readouterr()))


@pytest.mark.gpu
def test_nccl_collectives_are_captured_and_replayed(tmp_path):
    save_quantized_experts(tmp_path, "awq")
    code = f"""
import torch
from support import greedy, random_ids, start, tokens_of
from tokenmill.kernels.collectives import Group
from tokenmill.models.sharding import Shard
from tokenmill.worker import start as worker_start
from torch import distributed

prompts = [random_ids(30, 0), [5], [6, 7]]
expected = tokens_of(start({str(tmp_path)!r}).generate(prompts, greedy(12)))
distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
worker_start.Shard, captured = lambda: Shard(Group(distributed.group.WORLD)), []
for name in ("all_reduce", "all_gather_into_tensor"):
    def counted(*args, name=name, call=getattr(distributed, name), **options):
        captured.append((name, torch.cuda.is_current_stream_capturing()))
        return call(*args, **options)
    setattr(distributed, name, counted)
llm = start({str(tmp_path)!r})
assert {{("all_reduce", True), ("all_gather_into_tensor", True)}} <= set(captured)
captured.clear()
assert tokens_of(llm.generate(prompts, greedy(12))) == expected
assert not captured, "the graphs should hold every collective"
llm.llm_engine.shutdown()
"""
    subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
        timeout=120,
    )
