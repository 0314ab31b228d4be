"""Data-parallel attention: each lane has its own requests, and the experts are spread over all."""

import random

import psutil
import pytest
from draft_heads import Mtp
from models.test_families import CASES
from parallel.test_ranks import _ranks_may_share_a_gpu, assert_same_as_one_process, drafting, forked  # noqa: F401
from servers import free_ports
from support import DEEPSEEK, greedy, metric, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lanes(count, **layout):
    return {"data_parallel_size": count, "enable_expert_parallel": True} | layout


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_lanes_of_two_stages_of_two_ranks_with_sparse_attention_and_mtp(tmp_path):
    model = Mtp(tmp_path, "glm_moe_dsa", index_topk_pattern="FFF", first_k_dense_replace=0).target
    options = drafting(method="mtp") | {"swap_space": 0.01, "num_gpu_blocks_override": 22}
    layout = lanes(2, tensor_parallel_size=2, pipeline_parallel_size=2)
    assert_same_as_one_process(tmp_path, model, layout, ["o_proj"], **options)


@pytest.mark.usefixtures("forked")
def test_three_lanes_with_uneven_shares_of_the_experts_beside_an_mlp(tmp_path):
    model = save_tiny(tmp_path, CASES["gemma4-moe"][0], **CASES["gemma4-moe"][1]).model
    more = [greedy(70)] * 6
    assert_same_as_one_process(tmp_path, model, lanes(3), ["o_proj"], more, num_gpu_blocks_override=21)


@pytest.mark.usefixtures("forked")
def test_lanes_agree_on_an_adaptive_number_of_drafts_while_requests_come_and_go(tmp_path):
    model = Mtp(tmp_path).target
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    engine = start(tmp_path, **lanes(2), speculative_config=drafts, max_num_batched_tokens=32).llm_engine
    draw, expected, outputs = random.Random(0), {}, {}
    for key in "012345":
        prompt, count = random_ids(draw.randint(1, 60), key), draw.randint(20, 70)
        expected[key] = reference_greedy(model, prompt, count)
        engine.add_request(key, prompt, greedy(count))
        for _ in range(draw.randint(1, 15)):
            outputs |= {output.request_id: output for output in engine.step()}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert {key: output.outputs[0].token_ids for key, output in outputs.items()} == expected
    engine.shutdown()


def test_an_idle_lane_and_a_lost_rank_in_a_hybrid(tmp_path):
    model = save_tiny(tmp_path, CASES["qwen3.5-moe"][0], **CASES["qwen3.5-moe"][1]).model
    earlier = psutil.Process().children(recursive=True)
    llm = start(tmp_path, **lanes(2), enable_return_routed_experts=True)
    prompts = [random_ids(70, 0), [5], random_ids(9, 1)]
    expected = [reference_greedy(model, prompt, 40) for prompt in prompts]
    [alone] = llm.generate(prompts[0], greedy(40))
    assert tokens_of([alone]) == expected[:1]

    engine, outputs = llm.llm_engine, {}
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, greedy(40))
    engine.step()
    children = set(psutil.Process().children(recursive=True)).difference(earlier)
    next(each for each in children if "tokenmill.executor.rank" in each.cmdline()).kill()
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert tokens_of([outputs[key] for key in sorted(outputs)]) == expected
    assert (outputs["0"].outputs[0].routed_experts == alone.outputs[0].routed_experts).all()
    assert sum(engine.frontend.stats.num_restarts) == 1
    assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.usefixtures("forked")
def test_each_lane_of_a_prefill_server_is_a_peer(tmp_path):
    model, port = save_tiny(tmp_path, "deepseek_v3", **DEEPSEEK).model, free_ports(2)
    settings = {"kv_connector": "TcpConnector", "kv_port": port}
    producer = start(tmp_path, **lanes(2), kv_transfer_config=settings | {"kv_role": "kv_producer"})
    prompts = [random_ids(70, seed) for seed in range(4)]
    producer.generate(prompts, greedy(1))
    expected = [reference_greedy(model, prompt, 9) for prompt in prompts]
    for ports, num_cached in (([port + 1], [0, 64, 0, 64]), ([port, port + 1], [64] * 4)):
        peers = {"peers": [f"127.0.0.1:{each}" for each in ports], "timeout": 120}
        own = {"kv_role": "kv_consumer", "kv_connector_extra_config": peers}
        results = start(tmp_path, kv_transfer_config=settings | own).generate(prompts, greedy(9))
        assert (tokens_of(results), [each.num_cached_tokens for each in results]) == (expected, num_cached)
    producer.llm_engine.shutdown()


@pytest.mark.usefixtures("forked")
def test_more_ranks_than_experts_are_refused(tmp_path):
    save_tiny(tmp_path, "mixtral", num_local_experts=2, num_experts_per_tok=1)
    with pytest.raises(ConfigError, match="at most the model's 2 experts"):
        start(tmp_path, **lanes(3))
