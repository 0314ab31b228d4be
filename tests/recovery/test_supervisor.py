"""An engine that is lost under `LLM`: the call goes on as if nothing had happened."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from recovery.sabotage import POISONS, arm
from servers import wait_until
from support import (
    HYBRID,
    SMOL,
    embed,
    greedy,
    metric,
    random_ids,
    reference_greedy,
    save_lora,
    save_tiny,
    start,
    tokens_of,
)
from transformers import AutoModelForCausalLM
from vision_models import START, noise, save_seeing

from tokenmill import EngineDeadError, InvalidRequestError, LoRARequest, SamplingParams, StructuredOutputsParams
from tokenmill.worker.runner import Runner

PROMPTS = [random_ids(20 + 9 * seed, seed) for seed in range(5)]


def restarts(llm):
    found = (each for each in llm.get_metrics() if each.name == "tokenmill:engine_restarts")
    return {each.labels["cause"]: each.value for each in found if each.value}


def start_child(folder, **options):
    """Return an LLM, and the function that finds its engine's process."""
    others = set(psutil.Process().children())
    llm = start(folder, engine_in_process=False, **options)
    is_engine = lambda each: "tokenmill.engine.process" in each.cmdline()  # noqa: E731
    return llm, lambda: next(each for each in set(psutil.Process().children()) - others if is_engine(each))


def test_a_restart_refuses_weights_that_have_changed(tmp_path):
    save_tiny(tmp_path, "llama")
    llm, engine = start_child(tmp_path)
    os.kill(engine().pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:  # a reset waits for the engine, until that is lost with its cache
        reset = threads.submit(llm.reset_prefix_cache)
        assert not wait([reset], timeout=0.5).done
        save_tiny(tmp_path, "llama")  # of the same shape
        engine().kill()
        assert reset.result()
    with pytest.raises(EngineDeadError, match="has changed since the first start"):
        llm.generate(PROMPTS[0], greedy(3))
    with pytest.raises(EngineDeadError):
        llm.reset_prefix_cache()


def test_every_kind_of_request_goes_on_where_it_was(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "model")
    save_lora(tmp_path / "lora", model)
    monkeypatch.chdir(tmp_path)
    llm, engine = start_child(
        "model", tokenizer=SMOL, skip_tokenizer_init=False, enable_lora=True, max_model_len=256,
        speculative_config={"method": "ngram", "adaptive": False},
    )  # fmt: skip
    monkeypatch.chdir("/")  # a new engine must still find the model
    seen, kills_at = [], []

    def killer(output_ids, logits):
        seen.append(len(output_ids))
        if len(output_ids) in kills_at:
            engine().kill()
        return logits + torch.arange(len(logits)) % 7

    common = {"max_tokens": 60, "seed": 3, "logprobs": 1}
    digits = StructuredOutputsParams(regex=r"([a-c][0-9]{2} ){40}")
    cases = [
        (PROMPTS[0], SamplingParams(**common | {"max_tokens": 8}, logits_processors=[killer]), None),
        (PROMPTS[1], SamplingParams(**common, prompt_logprobs=1, frequency_penalty=1.5, min_tokens=60), None),
        (PROMPTS[2], SamplingParams(**common, structured_outputs=digits), None),
        ({"prompt_embeds": embed(model, PROMPTS[3])}, SamplingParams(**common, n=3, ignore_eos=True), None),
        (PROMPTS[4], greedy(60, logprobs=1), LoRARequest("a", 1, tmp_path / "lora")),
        (PROMPTS[4], greedy(20, n=2, use_beam_search=True, logprobs=1), None),
    ]
    prompts, params, loras = map(list, zip(*cases, strict=True))
    expected = llm.generate(prompts, params, lora_request=loras)
    num_tokens = metric(llm, "generation_tokens")
    seen.clear()
    kills_at += [2, 5]
    results = llm.generate(prompts, params, lora_request=loras)
    assert restarts(llm) == {"killed": 2}
    assert seen == list(range(8))  # a processor sees each position once
    assert metric(llm, "generation_tokens") == 2 * num_tokens
    assert len(results[1].prompt_logprobs) == len(PROMPTS[1])
    for result, wanted in zip(results, expected, strict=True):
        for got, own in zip(result.outputs, wanted.outputs, strict=True):
            assert (got.token_ids, got.text, got.finish_reason) == (own.token_ids, own.text, own.finish_reason)
            assert got.cumulative_logprob == pytest.approx(own.cumulative_logprob, abs=0.01)


@pytest.mark.parametrize(("family", "changes"), [("qwen3_5_text", HYBRID), ("mistral", {"sliding_window": 20})])
def test_states_and_windows_are_rebuilt_in_mid_stream(family, changes, tmp_path):
    model = save_tiny(tmp_path, family, **changes).model
    llm, engine = start_child(tmp_path, speculative_config={"method": "ngram", "adaptive": False})

    def killer(output_ids, logits):
        if len(output_ids) == 3:
            engine().kill()
        return logits

    results = llm.generate(PROMPTS, [greedy(8, logits_processors=[killer]), *[greedy(90)] * 4])
    assert restarts(llm) == {"killed": 1}
    lengths = [8, *[90] * 4]
    assert tokens_of(results) == [reference_greedy(model, *pair) for pair in zip(PROMPTS, lengths, strict=True)]


def test_a_hybrid_model_sees_its_images_again_in_mid_prompt_and_in_mid_stream(tmp_path):
    seeing = save_seeing(tmp_path, "qwen3.5")
    drafting = {"method": "ngram", "adaptive": False}
    llm, engine = start_child(
        tmp_path, skip_tokenizer_init=False, max_num_batched_tokens=12, speculative_config=drafting
    )
    pictures = [noise(56, 40, seed) for seed in range(3)]
    cases = [(f"Look: {seeing.placeholder * len(shown)}", shown) for shown in (pictures[:1], pictures, pictures[::-1])]

    def killer(output_ids, logits):
        if len(output_ids) in (2, 16):  # the second prompt is half computed; then it decodes, and the third is
            engine().kill()
        return logits

    prompts = [{"prompt": text, "multi_modal_data": {"image": shown}} for text, shown in cases]
    only_text = {"allowed_token_ids": list(range(START))}  # transformers would look for one more image
    params = [greedy(20, **only_text, logits_processors=[killer]), *[greedy(40, **only_text)] * 2]
    results = llm.generate(prompts, params)
    assert restarts(llm) == {"killed": 2}
    assert [len(tokens) for tokens in tokens_of(results)] == [20, 40, 40]
    for case, tokens in zip(cases, tokens_of(results), strict=True):
        assert seeing.logits(seeing.inputs(*case), tokens[:-1])[-len(tokens) :, :START].argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    ("poison", "causes"),
    [
        ("decode", {"crashed": 2}),
        ("kill", {"killed": 3}),  # the first could have come from outside
        pytest.param("hang", {"hung": 2}, marks=pytest.mark.slow),
        pytest.param("illegal", None, marks=pytest.mark.gpu),  # torch may raise, or abort
    ],
)
def test_a_request_that_brings_the_engine_down_fails_alone(tiny, tmp_path, monkeypatch, caplog, capfd, poison, causes):
    arm(tmp_path, monkeypatch)
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "1" if poison == "hang" else "300")
    llm, prompts = start_child(tiny.folder, max_num_seqs=4)[0], [*PROMPTS[:2], POISONS[poison], *PROMPTS[2:]]
    results = llm.generate(prompts, greedy(12))
    failed = results.pop(2)
    assert "brought the engine down" in str(failed.error) and failed.outputs[0].finish_reason == "error"
    assert tokens_of(results) == [reference_greedy(tiny.model, prompt, 12) for prompt in PROMPTS]
    assert [result.outputs[0].finish_reason for result in results] == ["length"] * 5
    assert restarts(llm) == causes if causes else sum(restarts(llm).values()) == 2
    assert all(f"The engine was lost ({cause})" in caplog.text for cause in restarts(llm))
    assert causes or "illegal memory access" in caplog.text + capfd.readouterr().err


def test_a_suspect_that_hangs_up_gets_nobody_else_blamed(tiny, tmp_path, monkeypatch):
    arm(tmp_path, monkeypatch)
    llm, engine = start_child(tiny.folder)
    steps = llm.llm_engine
    steps.add_request("innocent", PROMPTS[0], greedy(200))
    steps.step()
    steps.add_request("deadly", POISONS["hang"], greedy(5))
    for num_hangs in (1, 2):  # among the others, and on trial
        wait_until(lambda count=num_hangs: len((tmp_path / "hangs").read_text()) == count)
        if num_hangs == 2:
            steps.abort_request("deadly")
        engine().send_signal(signal.SIGABRT)
    while steps.has_unfinished_requests():
        outputs = steps.step()
    assert tokens_of(outputs) == [reference_greedy(tiny.model, PROMPTS[0], 200)]


@pytest.mark.slow
def test_an_engine_that_starts_but_cannot_step_is_given_up(tiny, tmp_path, monkeypatch):
    arm(tmp_path, monkeypatch)
    llm = start_child(tiny.folder)[0]
    (tmp_path / "sick").touch()
    with pytest.raises(EngineDeadError, match=r"given up.*signal 6"):
        llm.generate(PROMPTS, greedy(3))


def test_starts_that_keep_failing_end_the_call_and_keep_what_had_finished(tiny, tmp_path, monkeypatch):
    arm(tmp_path, monkeypatch)
    llm, engine = start_child(tiny.folder)

    def breaks(output_ids, logits):
        if len(output_ids) == 6:
            (tmp_path / "broken").touch()
            engine().kill()
        return logits

    with pytest.raises(EngineDeadError, match=r"given up, after 3 restarts.*exited with status 7") as caught:
        llm.generate(PROMPTS[:2], [greedy(9, logits_processors=[breaks]), greedy(3)])
    assert caught.value.__notes__ == ["1 of 2 prompts had finished. llm.get_partial_results() returns them."]
    unfinished, finished = llm.get_partial_results()
    assert unfinished is None and tokens_of([finished]) == [reference_greedy(tiny.model, PROMPTS[1], 3)]
    with pytest.raises(EngineDeadError):
        llm.generate(PROMPTS, greedy(1))


def test_ctrl_c_or_a_bad_prompt_keeps_what_had_finished(tiny, tiny_llm):
    def interrupt(output_ids, logits):
        if len(output_ids) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        return logits

    with pytest.raises(KeyboardInterrupt):
        tiny_llm.generate(PROMPTS[:3], [greedy(2), greedy(200, logits_processors=[interrupt]), greedy(3)])
    first, second, third = tiny_llm.get_partial_results()
    assert second is None
    assert tokens_of([first, third]) == [
        reference_greedy(tiny.model, PROMPTS[n], count) for n, count in [(0, 2), (2, 3)]
    ]
    with pytest.raises(InvalidRequestError, match="Prompt 1"):
        tiny_llm.generate([PROMPTS[0], [10**6]], greedy(2))
    assert tiny_llm.get_partial_results() == [None, None]


@pytest.mark.fails_steps
def test_steps_shrink_until_they_fit_in_memory(tiny, monkeypatch, caplog):
    llm, launch, sizes, hopeless = start(tiny.folder), Runner.launch_forward, [], random_ids(30, seed=9)

    room = 40

    def launch_forward(runner, step):
        sizes.append(sum(step.counts))
        if sizes[-1] > room or any(row.token_ids == hopeless for row in step.new_rows):
            torch.empty(1 << 42, device=runner._device)
        launch(runner, step)

    monkeypatch.setattr(Runner, "launch_forward", launch_forward)
    expected = [reference_greedy(tiny.model, prompt, 6) for prompt in PROMPTS]
    assert tokens_of(llm.generate(PROMPTS, greedy(6))) == expected
    assert max(sizes) > 80 and "A step ran out of memory" in caplog.text and "A step with" not in caplog.text
    room = 256
    *results, failed = llm.generate([*PROMPTS, hopeless], greedy(6))
    assert tokens_of(results) == expected and "memory" in str(failed.error)
    sizes.clear()
    llm.generate([random_ids(200, seed=10)], greedy(1))
    assert sizes == [200]  # one hopeless request has not left the steps tiny


@pytest.mark.slow
def test_ranks_that_run_out_of_memory_restart_with_smaller_steps(tiny, tmp_path, monkeypatch):
    arm(tmp_path, monkeypatch)
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    llm, prompt = start(tiny.folder, pipeline_parallel_size=2), POISONS["memory"] + random_ids(200, seed=0)
    assert tokens_of(llm.generate(prompt, greedy(5))) == [reference_greedy(tiny.model, prompt, 5)]
    assert restarts(llm) == {"out_of_memory": 2}
