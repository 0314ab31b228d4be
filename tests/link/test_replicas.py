"""Data parallelism against a single engine, and the choice of a replica."""

import msgspec
import psutil
import pytest
from routers import replay
from support import embed, greedy, metric, random_ids, reference_greedy, save_lora, start, tokens_of

from tokenmill import ConfigError, LoRARequest, SamplingParams
from tokenmill.core.affinity import Affinity

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDLE = {0: 0, 1: 0, 2: 0}


def test_the_longest_prefix_wins_unless_its_holder_is_clearly_busier():
    affinity = Affinity()
    assert affinity.choose("", "abcd", {1: 0}) == 1
    assert affinity.choose("", "abxy", {2: 0}) == 2
    assert affinity.choose("", "abcz", {0: 0, 1: 2, 2: 0}) == 1
    assert affinity.choose("", "abcz", {0: 100, 1: 120, 2: 100}) == 1
    assert affinity.choose("", "abcz", {0: 0, 1: 9, 2: 1}) == 2  # the next longest
    assert affinity.choose("", "zbcd", {0: 0, 1: 1, 2: 1}) == 0
    assert affinity.choose("salt", "abcd", {0: 0, 1: 1, 2: 1}) == 0


def test_equals_take_turns_and_old_prompts_are_forgotten_from_their_ends():
    affinity = Affinity(max_chunks=4)
    assert [affinity.choose("", "", IDLE) for _ in range(4)] == [0, 1, 2, 0]
    affinity.choose("", "abc", {1: 0})
    affinity.choose("", "xyz", {2: 0})
    assert affinity.choose("", "abc", {0: 0, 1: 1}) == 1
    affinity.choose("", "wxyz", {2: 0})
    assert affinity.choose("", "abc", {0: 0, 1: 1}) == 0


@pytest.fixture(scope="module", autouse=True)
def _one_gpu_is_enough():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_SHARE_GPUS", "1")
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def pair(tiny, folder):
    addresses = {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
    events = {"enable_kv_cache_events": True} | addresses
    return start(tiny.folder, data_parallel_size=2, enable_lora=True, kv_events_config=events)


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    save_lora(folder := tmp_path_factory.mktemp("lora"), tiny.model)
    return LoRARequest("mine", 1, folder)


def work_done(llm, *arguments, **options):
    """Return the results, and the tokens that each replica generated for them."""
    stats = llm.frontend._client._stats
    before = [stats[replica].num_generated_tokens for replica in (0, 1)]
    results = llm.generate(*arguments, use_tqdm=False, **options)
    return results, [stats[replica].num_generated_tokens - before[replica] for replica in (0, 1)]


def test_a_mixed_batch_gives_the_tokens_of_a_single_engine(tiny, pair, lora):
    def ban_the_best(output_ids, logits):
        logits[logits.argmax()] = -1e9
        return logits

    kinds = [
        greedy(8),
        SamplingParams(n=7, seed=1, max_tokens=8),
        greedy(8, logits_processors=[ban_the_best]),
        greedy(5, n=3, use_beam_search=True),
    ]
    cases = [(params, embeds, adapter) for params in kinds for embeds in (False, True) for adapter in (None, lora)]
    ids = [random_ids(20 + seed, seed) for seed in range(len(cases))]
    prompts = [
        {"prompt_embeds": embed(tiny.model, each)} if case[1] else each for each, case in zip(ids, cases, strict=True)
    ]
    params, _, adapters = map(list, zip(*cases, strict=True))

    single = start(tiny.folder, enable_lora=True)
    expected = single.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    results, counts = work_done(pair, prompts, params, lora_request=adapters)
    for got, wanted in zip(results, expected, strict=True):
        assert [each.token_ids for each in got.outputs] == [each.token_ids for each in wanted.outputs]
    assert min(counts) > 0
    assert metric(pair, "generation_tokens") >= sum(counts) == metric(single, "generation_tokens")
    ours, theirs = pair.frontend.info.capacity, single.frontend.info.capacity
    assert (ours.num_rows, ours.num_blocks) == (2 * theirs.num_rows, 2 * theirs.num_blocks)


def test_a_repeated_prefix_goes_where_it_is_cached(tiny, pair, lora):
    ids = random_ids(70, seed=100)
    variants = [
        ({"prompt_token_ids": ids, "cache_salt": "mine"}, None),
        (ids, None),
        (ids, lora),
        ({"prompt_embeds": embed(tiny.model, ids)}, None),
        ({"prompt_embeds": embed(tiny.model, ids[::-1])}, None),
    ]
    places = []
    for num_cached in (0, 64):
        for prompt, adapter in variants:  # an odd number, so that taking turns would miss
            [result], counts = work_done(pair, [prompt], greedy(1), lora_request=adapter)
            assert result.num_cached_tokens == num_cached
            places.append(counts.index(1))
    assert places[:5] in ([0, 1, 0, 1, 0], [1, 0, 1, 0, 1])  # none was taken for its neighbour

    pair.reset_prefix_cache()
    assert [each.num_cached_tokens for each in pair.generate([each for each, _ in variants[:2]], greedy(1))] == [0, 0]


def test_each_replica_publishes_its_own_cache_events(pair, folder):
    prompt = random_ids(16, seed=102)
    _, counts = work_done(pair, prompt, greedy(1))
    for replica, name in enumerate(["replay", "replay_dp1"]):
        batches = [msgspec.msgpack.decode(payload) for _, _, payload in replay(f"ipc://{folder}/{name}", 0)]
        assert {rank for _, _, rank in batches} == {replica}
        assert sum(event.get("token_ids") == prompt for _, events, _ in batches for event in events) == counts[replica]


def test_a_beam_search_stays_on_one_replica(pair):
    _, counts = work_done(pair, random_ids(5, seed=101), greedy(4, n=8, use_beam_search=True))
    assert sorted(counts) == [0, 1 + 3 * 8]


def test_aborts_and_failures_reach_their_replicas(pair):
    def fail(output_ids, logits):
        raise ValueError("no")

    for index in range(4):
        pair.llm_engine.add_request(str(index), random_ids(5, index), greedy(240))
    pair.llm_engine.abort_request(["0", "1", "2", "3"])
    results = pair.generate([[5], [6]], greedy(3, logits_processors=[fail]))
    assert [each.outputs[0].finish_reason for each in results] == ["error"] * 2
    _, counts = work_done(pair, [[5], [6]], greedy(1))
    assert min(counts) > 0
    assert metric(pair, "num_requests_running") == metric(pair, "kv_cache_usage_perc") == 0


def test_a_killed_replica_restarts_alone(tiny, pair):
    first, second = (psutil.Process(client._client._process.pid) for client in pair.frontend._client._clients)
    second.kill()
    prompts = [[5], [6], [7], [8]]
    assert tokens_of(pair.generate(prompts, greedy(3))) == [reference_greedy(tiny.model, each, 3) for each in prompts]
    assert first.is_running() and not second.is_running()
    assert pair.frontend.is_ready and sum(pair.frontend.stats.num_restarts) == 1
    pair.frontend.shut_down()
    assert not first.is_running()


def test_a_failed_start_leaves_no_replica(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(ConfigError, match=r"Replica \d: .*256 positions"):
        start(tiny.folder, data_parallel_size=2, max_model_len=999)
    assert set(psutil.Process().children()) <= before
