"""Every pair of features gives the reference's result, on requests where both took effect."""

import contextlib
import math

import forked_ranks
import numpy as np
import pytest
import torch
from matrix.cases import CASES, EXCEPTED, FEATURES, PAST, pairs
from matrix.checkpoints import save_case
from matrix.jobs import STEP_TOKENS
from matrix.page import PAGE, updated_page
from matrix.reference import Reference
from matrix.waves import Waves
from matrix.witness import Witness
from servers import free_ports
from support import metric, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:`past_key_values` is deprecated")
TOLERANCE = 2e-3
# Now and then, a value lies so near the middle of two FP8 values that the engine and the reference round it apart.
FP8_TOLERANCE = 0.25
_MAX_ROUNDS = 3


def test_the_cases_cover_every_pair():
    assert set().union(*(case.pairs for case in CASES)) == pairs(FEATURES) - EXCEPTED


def test_the_docs_show_these_cases():
    assert PAGE.read_text() == updated_page(), "Run `PYTHONPATH=tests python -m matrix.page`."


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] if max(case.sizes) > 1 else []) for case in CASES], ids=str
)
@pytest.mark.usefixtures("poisoned_blocks")
def test_each_pair_takes_effect_and_gives_the_references_result(case, tmp_path, monkeypatch):
    checkpoint, witness, replays = save_case(tmp_path, case), Witness(monkeypatch, case.drafter), []
    forked_ranks.install(monkeypatch)
    num_ranks = math.prod(case.sizes)
    if torch.cuda.device_count() < num_ranks:
        monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    reference, covered = Reference(checkpoint, "FP8 cache" in case.builds), set()
    with engines(case, checkpoint) as (llm, producer):
        assert llm.get_world_size() == num_ranks
        waves = Waves(case, checkpoint, witness, llm, producer)
        errors = check_all(waves.through_sleep_and_update(), case, reference, covered)
        for _ in range(_MAX_ROUNDS):  # who gets which blocks depends on when the peer answers. One round is usual
            if case.pairs - covered:
                errors += check_all(waves.through_the_caches(), case, reference, covered)
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
    if torch.cuda.is_available() and num_ranks == 1:
        assert len(replays) >= witness.num_steps

    assert sum(error < TOLERANCE for error in errors) > 0.75 * len(errors), "rounding apart should be rare"
    assert sorted(map(sorted, case.pairs - covered)) == [], "these never took effect on one request"
    assert sorted(map(sorted, covered & EXCEPTED)) == [], "these are no longer exceptions"


@contextlib.contextmanager
def engines(case, checkpoint):
    """Start the case's engine, with a cache too small for a wave, and another that prefills for it.

    That one has a single rank, unless batch invariance calls for the same layout.
    """
    tensor, pipeline, lanes = case.sizes
    layout = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, "data_parallel_size": lanes}
    layout["enable_expert_parallel"] = lanes > 1
    producing = {"enforce_eager": True} | (layout if "batch invariance" in case.builds else {})
    port = free_ports(lanes)
    peers = [f"127.0.0.1:{port + lane}" for lane in range(producing.get("data_parallel_size", 1))]
    peer = {"kv_connector": "TcpConnector", "kv_port": port}
    roles = (
        {"kv_role": "kv_consumer", "kv_connector_extra_config": {"timeout": 120, "peers": peers}},
        {"kv_role": "kv_producer"},
    )
    both = {
        "skip_tokenizer_init": False, "enable_lora": True, "max_loras": 2, "block_size": 4, "max_model_len": 128,
        "kv_cache_dtype": "fp8" if "FP8 cache" in case.builds else "auto", "reasoning_parser": "qwen3",
        "speculative_config": checkpoint.speculative_config, "batch_invariant": "batch invariance" in case.builds,
    }  # fmt: skip
    num_blocks = 72 if case.has_short_waves else 128
    own = {
        "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 12 // lanes, "swap_space": 0.1,
        "num_gpu_blocks_override": num_blocks // lanes, "enable_return_routed_experts": "routes" in case.builds,
    }  # fmt: skip
    with contextlib.ExitStack() as stack:
        started = []
        for role, options in zip(roles, (own | layout, producing), strict=True):
            started.append(start(checkpoint.folder, kv_transfer_config=peer | role, **both, **options))
            stack.callback(started[-1].llm_engine.shutdown)
        yield started


def check_all(outcomes, case, reference, covered):
    """Return each outcome's error, and add the pairs that took effect to `covered`."""
    for_all = {*PAST, *case.builds} - {"images", "lanes", "routes", "batch invariance"}  # those must show
    errors = []
    for job, result, seeds, events in outcomes:
        errors.append(check(reference, job, result, seeds))
        if "routes" in case.builds and not job.options & {"beam search", "pooling"}:
            check_routes(reference, job, result)
            events.add("routes")
        if pairs(events | for_all | job.options) - covered:  # each option costs a run of the reference
            covered |= pairs(events | for_all | effective_options(reference, job, result, seeds, errors[-1]))
    return errors


def check(reference, job, result, seeds):
    """Assert that the result is right, and return its error."""
    params, tolerance = job.params, FP8_TOLERANCE if reference.has_fp8_cache else TOLERANCE
    if "pooling" not in job.options:
        assert result.error is None
        assert [(len(each.token_ids), each.finish_reason) for each in result.outputs] == [job.ending] * params.n, job
    error = reference.error(job, result, seeds)
    assert error < tolerance, job
    if params.use_beam_search:
        beams, margin = reference.search(job)
        # A larger error shows that something was rounded apart, which may swap beams that are further from a tie.
        is_tied = margin < (TOLERANCE if error < TOLERANCE / 10 else tolerance)
        assert is_tied or [each.token_ids for each in result.outputs] == beams, job
    return error


def check_routes(reference, job, result):
    for output in result.outputs:
        expected = reference.routes(job, output.token_ids)
        assert expected
        for layer, experts in expected.items():
            np.testing.assert_array_equal(np.sort(output.routed_experts[:, layer]), experts)


def effective_options(reference, job, result, seeds, error):
    """Return the job's options that show in its result: a reference that lacks one of them must disagree."""
    shown = job.options & {"logprobs", "beam search", "repetition detection", "pooling"}  # `check` saw their effects
    if "n" in job.options and len({tuple(each.token_ids) for each in result.outputs}) > 1:
        shown |= {"n"}
    others = job.options - shown - {"n"}
    return shown | {each for each in others if reference.error(job.without(each), result, seeds) > error + 0.05}
