"""NaN at one position spoils its whole chunk, but must not fail others that share the chunk's blocks."""

import pytest
from support import HYBRID, greedy, metric, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import RequestFailedError
from tokenmill.engine.plan import Plan
from tokenmill.engine.scheduler import Scheduler

PREFIX = random_ids(48, seed=0)


FAMILIES = {"llama": {}, "mistral": {"sliding_window": 20}, "qwen3_5_text": HYBRID}


@pytest.fixture(scope="module", params=FAMILIES)
def spoilt(tmp_path_factory, request):
    """Token 0's embedding is NaN."""
    made = save_tiny(tmp_path_factory.mktemp("spoilt"), request.param, **FAMILIES[request.param])
    made.model.get_input_embeddings().weight.data[0] = float("nan")
    made.model.save_pretrained(made.folder)
    return made


def test_nan_in_one_request_does_not_fail_another_with_the_same_prefix(spoilt):
    llm = start(spoilt.folder)
    results = llm.generate([[*PREFIX, 0, 5], [*PREFIX, 7, 8]], greedy(5))
    assert tokens_of(results) == [[], reference_greedy(spoilt.model, [*PREFIX, 7, 8], 5)]
    assert metric(llm, "corrupted_requests") == 1


def test_nan_does_not_stay_in_a_row(spoilt):
    llm, prompts = start(spoilt.folder, max_num_seqs=1), [[*PREFIX, 7], [7]]
    for prompt in prompts:
        failed, result = llm.generate([[*PREFIX[:30], 0, *PREFIX, 0], prompt], greedy(5))
        assert failed.error and tokens_of([result]) == [reference_greedy(spoilt.model, prompt, 5)]


def test_a_spoilt_embedding_leaves_nothing_in_the_cache(spoilt):
    llm = start(spoilt.folder)
    [cold] = llm.embed([[*PREFIX, 7]])
    llm.reset_prefix_cache()
    with pytest.raises(RequestFailedError, match="not finite"):
        llm.embed([[*PREFIX, 0], [*PREFIX, 7]])
    for result in (llm.get_partial_results()[1], *llm.embed([[*PREFIX, 7]])):
        assert result.outputs.embedding == pytest.approx(cold.outputs.embedding, abs=1e-5)


def test_a_preempted_request_that_comes_back_to_spoilt_blocks_is_recomputed(spoilt, monkeypatch):
    llm, plan, victims = start(spoilt.folder, scheduling_policy="priority"), Scheduler.plan, []

    def preempt_for_the_newcomer(scheduler, num_drafts):
        if scheduler.running and scheduler.waiting.peek() and not victims:
            victims.append(scheduler.running[0])
            scheduler._preempt(victims[0])
            scheduler.forget_prefixes()
        running = scheduler.running[0] if scheduler.running and not victims else None
        return Plan(budget=0) if running and len(running.token_ids) > 52 else plan(scheduler, num_drafts)

    monkeypatch.setattr(Scheduler, "plan", preempt_for_the_newcomer)
    steps, outputs = llm.llm_engine, {}
    steps.add_request("innocent", [*PREFIX, 7], greedy(12))
    while not outputs or len(outputs["innocent"].outputs[0].token_ids) < 4:
        outputs |= {each.request_id: each for each in steps.step()}
    steps.add_request("spoilt", [*PREFIX, 0], greedy(12), priority=-1)
    while steps.has_unfinished_requests():
        outputs |= {each.request_id: each for each in steps.step()}
    assert victims[0].has_used_cache and outputs["spoilt"].error
    assert tokens_of([outputs["innocent"]]) == [reference_greedy(spoilt.model, [*PREFIX, 7], 12)]
