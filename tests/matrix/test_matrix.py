"""Every pair of features gives the reference's result, on requests where both took effect."""

import contextlib

import psutil
import pytest
import torch
from matrix.cases import CASES, EXCEPTED, FEATURES, pairs
from matrix.checkpoints import save_case
from matrix.jobs import NUM_COMMON, NUM_KEPT, STEP_TOKENS, make_wave
from matrix.page import PAGE, updated_page
from matrix.reference import Reference
from matrix.witness import Witness
from servers import free_port
from support import metric, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:`past_key_values` is deprecated")
TOLERANCE = 2e-3
# Now and then, a value lies so near the middle of two FP8 values that the engine and the reference round it apart.
FP8_TOLERANCE = 0.25


def test_the_cases_cover_every_pair():
    assert set().union(*(case.pairs for case in CASES)) == pairs(FEATURES) - EXCEPTED


def test_the_docs_show_these_cases():
    assert PAGE.read_text() == updated_page(), "Run `PYTHONPATH=tests python -m matrix.page`."


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] if case.is_split else []) for case in CASES], ids=str
)
@pytest.mark.usefixtures("poisoned_blocks")
def test_each_pair_takes_effect_and_gives_the_references_result(case, tmp_path, monkeypatch):
    checkpoint, witness, replays = save_case(tmp_path, case), Witness(monkeypatch, case.drafter), []
    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    with engines(case, checkpoint) as (llm, producer):
        outcomes = run_waves(llm, producer, checkpoint, witness, "recurrent state" in case.builds)
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")
    if torch.cuda.is_available() and not case.is_split:
        assert len(replays) >= witness.num_steps

    reference, covered, errors = Reference(checkpoint, case.has_fp8_cache), set(), []
    for job, result, seeds, events in outcomes:
        errors.append(check(reference, job, result, seeds))
        covered |= pairs(
            events | (case.builds - {"images"}) | effective_options(reference, job, result, seeds, errors[-1])
        )
    assert sum(error < TOLERANCE for error in errors) > 0.75 * len(errors), "rounding apart should be rare"
    assert sorted(map(sorted, case.pairs - covered)) == [], "these never took effect on one request"
    assert sorted(map(sorted, covered & EXCEPTED)) == [], "these are no longer exceptions"


@contextlib.contextmanager
def engines(case, checkpoint):
    """Start the case's engine, with a cache too small for a wave, and a single rank that prefills for it."""
    peer = {"kv_connector": "TcpConnector", "kv_port": free_port(), "kv_connector_extra_config": {"timeout": 120}}
    both = {
        "skip_tokenizer_init": False, "enable_lora": True, "max_loras": 2, "block_size": 4, "max_model_len": 128,
        "kv_cache_dtype": "fp8" if case.has_fp8_cache else "auto", "speculative_config": checkpoint.speculative_config,
    }  # fmt: skip
    own = {"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 12, "num_gpu_blocks_override": 128, "swap_space": 0.1}
    own |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2} if case.is_split else {}
    with contextlib.ExitStack() as stack:
        started, others = [], set(psutil.Process().children())
        for role, options in (("kv_producer", {"enforce_eager": True}), ("kv_consumer", own)):
            started.append(start(checkpoint.folder, kv_transfer_config=peer | {"kv_role": role}, **both, **options))
            stack.callback(started[-1].llm_engine.shutdown)
        producer, llm = started
        children = set(psutil.Process().children()) - others
        ranks = [each for each in children if "tokenmill.executor.rank" in each.cmdline()]
        assert (len(ranks), llm.frontend.info.capacity.num_stages) == ((4, 2) if case.is_split else (0, 1))
        yield llm, producer


def run_waves(llm, producer, checkpoint, witness, has_state):
    """Return each job with its result, the seeds of its samples, and the events that it met."""

    def run(engine, jobs):
        requests = [job.prepare(engine.frontend, str(index), checkpoint) for index, job in enumerate(jobs)]
        sequences = [request.sequences for request in requests]
        for job, own in zip(jobs, sequences, strict=True):
            witness.to_interrupt.update(each.id for each in own if job.is_interrupted)
        engine.frontend.submit(requests)
        while engine.llm_engine.has_unfinished_requests():
            engine.llm_engine.step()
        return [
            (job, request.output(), [each.sampling.seed for each in own], witness.events[own[0].id])
            for job, request, own in zip(jobs, requests, sequences, strict=True)
        ]

    def run_primed(jobs):
        return run(llm, [each for job in jobs for each in (job.primer(NUM_COMMON), job)])[1::2]

    # The first wave finds its starts at the peer. The second pushes them to the host, where the third finds them.
    # A recurrent state is saved near a prompt's end, so there, they find whole prompts.
    first = make_wave(checkpoint, 0)
    run(producer, [job.primer(len(job.ids) if has_state else NUM_KEPT) for job in first])
    outcomes = run_primed(first)
    producer.reset_prefix_cache()
    outcomes += run(llm, make_wave(checkpoint, 1, is_cold=True))
    return outcomes + run_primed(make_wave(checkpoint, 3, repeats_first=has_state))


def check(reference, job, result, seeds):
    """Assert that the result is right, and return its error."""
    params, tolerance = job.params, FP8_TOLERANCE if reference.has_fp8_cache else TOLERANCE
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


def effective_options(reference, job, result, seeds, error):
    """Return the job's options that show in its result: a reference that lacks one of them must disagree."""
    shown = job.options & {"logprobs", "beam search", "repetition detection"}  # `check` has seen their effects
    if len({tuple(each.token_ids) for each in result.outputs}) > 1:
        shown |= {"n"}
    others = job.options - shown - {"n"}
    return shown | {each for each in others if reference.error(job.without(each), result, seeds) > error + 0.05}
