"""LLM at scale, LLMEngine and AsyncLLMEngine, and the process that they run in."""

import asyncio
import io
import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import ENGINE, SMOL, greedy, metric, random_ids, reference_greedy, start, tokens_of
from tqdm import tqdm

from tokenmill import (
    AsyncEngineArgs,
    AsyncLLMEngine,
    ConfigError,
    EngineArgs,
    EngineDeadError,
    LLMEngine,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
)
from tokenmill.worker.runner import Runner

PROMPT = random_ids(30, seed=5)


def engine_processes(parent=None):
    children = psutil.Process(parent).children()
    return {child for child in children if child.status() != "zombie" and "tokenmill.engine.process" in child.cmdline()}


def start_child(make, *args, **options):
    before = engine_processes()
    engine = make(*args, **options)
    [child] = engine_processes() - before
    return engine, child


@pytest.mark.parametrize("in_process", [True, False])
def test_thousands_of_prompts_then_an_interrupt_then_more(tiny, in_process):
    llm = start(tiny.folder, max_num_seqs=256, max_num_batched_tokens=2048, engine_in_process=in_process)
    rng, stops = random.Random(0), list(range(10, 20))
    prompts = [random_ids(rng.randint(1, 120), seed) for seed in range(3549)]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    params = SamplingParams(temperature=0, max_tokens=24, stop_token_ids=stops, **penalties)
    results = llm.generate(prompts, params)
    assert [result.prompt_token_ids for result in results] == prompts
    assert {result.outputs[0].stop_reason for result in results} == {None, *stops}
    checked = range(0, 3549, 300)
    alone = [tokens_of(llm.generate(prompts[index], params, use_tqdm=False))[0] for index in checked]
    assert tokens_of(results[index] for index in checked) == alone

    num_before = metric(llm, "generation_tokens")

    def interrupt(output_ids, logits):
        if len(output_ids) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return logits

    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, [greedy(99)] * 500 + [greedy(99, logits_processors=[interrupt])] + [greedy(99)] * 3048)
    assert metric(llm, "generation_tokens") - num_before < 1000 * 99  # it did not wait for the rest
    assert not llm.llm_engine.has_unfinished_requests()
    assert tokens_of(llm.generate([prompts[index] for index in checked], params)) == alone


def test_old_call_forms_and_the_progress_bar(tiny, tiny_llm, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    expected = reference_greedy(tiny.model, PROMPT, 4)
    assert tokens_of(tiny_llm.generate(prompt_token_ids=[PROMPT] * 2, sampling_params=greedy(4))) == [expected] * 2
    bar = capsys.readouterr().err
    assert "2/2" in bar and "output:" in bar and "toks/s" in bar
    assert tokens_of(tiny_llm.generate(None, greedy(4), PROMPT, False)) == [expected]
    assert tiny_llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_priorities_decide_who_runs_first(tiny):
    llm = start(tiny.folder, max_num_seqs=1, scheduling_policy="priority")
    results = llm.generate([PROMPT] * 4, greedy(5), priority=[3, -1, 7, 0])
    assert sorted(range(4), key=lambda index: results[index].metrics.first_token_time) == [1, 3, 0, 2]


@pytest.mark.fails_steps
def test_a_step_that_raises_fails_only_its_cause(tiny, tiny_llm, monkeypatch):
    prompts, launch = [random_ids(20, seed) for seed in range(6)], Runner.launch_forward

    def failing_launch(runner, step):
        launch(runner, step)
        if any(row.token_ids == prompts[4] for row in step.new_rows):
            raise IndexError("a bug that one prompt meets")

    monkeypatch.setattr(Runner, "launch_forward", failing_launch)
    results = tiny_llm.generate(prompts, greedy(10))
    assert tokens_of(results) == [reference_greedy(tiny.model, p, 10) * (p is not prompts[4]) for p in prompts]
    assert "a bug that one prompt meets" in str(results[4].error)


def test_llm_engine_steps_and_aborts(tiny):
    engine = LLMEngine.from_engine_args(EngineArgs(model=tiny.folder, **ENGINE))
    expected, outputs = reference_greedy(tiny.model, PROMPT, 8), {kind: [] for kind in RequestOutputKind}
    for kind in RequestOutputKind:
        engine.add_request(kind.name, {"prompt_token_ids": PROMPT}, greedy(8, output_kind=kind))
    engine.add_request("dropped", PROMPT, greedy(200))
    with pytest.raises(ValueError, match="'dropped' is in use"):
        engine.add_request("dropped", PROMPT, greedy(1))
    engine.abort_request("dropped")
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs[RequestOutputKind[output.request_id]].append(output)
    assert tokens_of(outputs[RequestOutputKind.CUMULATIVE]) == [expected[:count] for count in range(1, 9)]
    assert tokens_of(outputs[RequestOutputKind.DELTA]) == [[token] for token in expected]
    assert tokens_of(outputs[RequestOutputKind.FINAL_ONLY]) == [expected]
    assert [output.finished for output in outputs[RequestOutputKind.DELTA]] == [False] * 7 + [True]
    assert engine.step() == []


@pytest.fixture(scope="module")
def async_engine():
    options = ENGINE | {"skip_tokenizer_init": False, "engine_in_process": None, "max_model_len": 4096}
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=SMOL, **options))
    yield engine
    engine.shutdown()


async def collect(stream):
    return [output async for output in stream]


def test_streamed_text_equals_whole_text(async_engine, smol_llm):
    text, options = "こんにちは、世界! 🙂🙂🙂", {"n": 3, "seed": 1, "max_tokens": 24, "stop": ["\n\n", "。あ"]}
    [whole] = smol_llm.generate(text, SamplingParams(**options))

    async def both():
        kinds = (RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE)
        streams = [async_engine.generate(text, SamplingParams(**options, output_kind=k), k.name) for k in kinds]
        return await asyncio.gather(*map(collect, streams))

    deltas, cumulative = asyncio.run(both())
    assert cumulative[-1].outputs == whole.outputs
    for expected in whole.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [expected.finish_reason]


def test_aborting_leaving_and_failing_concern_one_stream(async_engine):
    release = threading.Event()

    def stalls_then_fails(output_ids, logits):
        release.wait()
        raise ValueError("out of ideas")

    async def scenario():
        params = greedy(5, logits_processors=[stalls_then_fails])
        stalled = asyncio.create_task(collect(async_engine.generate("Hi", params, "stalled")))
        aborted, left = (async_engine.generate("Hi", greedy(4000), name) for name in ("aborted", "left"))
        await anext(aborted), await anext(left)
        await async_engine.abort("aborted")
        await left.aclose()
        assert (await collect(aborted))[-1].outputs[0].finish_reason == "abort"
        assert not stalled.done()
        release.set()
        with pytest.raises(RequestFailedError, match="out of ideas"):
            await stalled
        assert len((await collect(async_engine.generate("Hi", greedy(3), "left")))[-1].outputs[0].token_ids) == 3
        await async_engine.check_health()

    try:
        asyncio.run(scenario())
    finally:
        release.set()
    assert async_engine.frontend.stats.cache_usage == 0


def test_an_engine_that_is_shut_down_is_reported_instead_of_awaited(tiny):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny.folder, **ENGINE))
    engine.shutdown()
    with pytest.raises(EngineDeadError, match="shut down"):
        asyncio.run(collect(engine.generate(PROMPT, greedy(200), "open")))
    with pytest.raises(EngineDeadError):
        asyncio.run(engine.check_health())


def test_the_child_ends_with_its_llm_or_with_a_failed_start(tiny):
    before = engine_processes()
    llm, child = start_child(start, tiny.folder, engine_in_process=False)
    assert len(llm.generate(PROMPT, greedy(2))) == 1
    del llm
    assert not child.is_running()
    with pytest.raises(ConfigError, match="longer than the model's 256 positions"):
        start(tiny.folder, engine_in_process=False, max_model_len=999)
    assert engine_processes() == before


def test_the_child_dies_with_a_killed_parent_that_has_no_main_guard(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, tokenmill\n"
        f"llm = tokenmill.LLM({str(tiny.folder)!r}, **{ENGINE | {'engine_in_process': False}})\n"
        "print(len(llm.generate([5, 6])), 'torch' in sys.modules, flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"1 False\n"
        assert len(engine_processes(parent.pid)) == 1
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the child shares the pipe, which ends only when it does


def test_generate_leaves_the_outputs_of_requests_added_by_hand(tiny, tiny_llm):
    tiny_llm.llm_engine.add_request("mine", PROMPT, greedy(3))
    tiny_llm.generate(PROMPT, greedy(20))
    assert tiny_llm.llm_engine.has_unfinished_requests()
    assert tokens_of(tiny_llm.llm_engine.step()) == [reference_greedy(tiny.model, PROMPT, 3)]


def test_an_abort_reaches_a_request_that_is_still_being_prepared(async_engine):
    async def scenario():
        reading = asyncio.create_task(collect(async_engine.generate(PROMPT, greedy(200), "early")))
        await asyncio.sleep(0)
        await async_engine.abort("early")
        return await reading

    assert asyncio.run(scenario())[-1].outputs[0].finish_reason == "abort"


def test_an_interrupt_while_the_bar_is_drawn_leaves_tqdm_usable_from_other_threads(tiny_llm, monkeypatch):
    def interrupt(*args, **options):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stderr", io.StringIO())  # like a notebook's; pytest's is a file, which gets no bar
    monkeypatch.setattr(tqdm, "display", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny_llm.generate(PROMPT, greedy(2))
    other = threading.Thread(target=lambda: tqdm(disable=True), daemon=True)  # as the next engine's loader does
    other.start()
    other.join(timeout=10)
    assert not other.is_alive()
