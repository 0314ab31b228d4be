"""Beam search, against transformers'."""

import asyncio
import itertools
import json

import pytest
import torch
from support import ENGINE, EOS, VOCAB_SIZE, embed, greedy, metric, random_ids, reference_logits, save_tiny, start
from tokenmill.beam_search import BeamSearchOutput
from tokenmill.sampling_params import BeamSearchParams, StructuredOutputsParams

from tokenmill import AsyncEngineArgs, AsyncLLMEngine, InvalidRequestError, RequestOutputKind, SamplingParams

PROMPTS = [random_ids(length, seed=length) for length in (5, 20, 21)]
PROMPT = PROMPTS[0]
ENDS = [EOS, *range(10, 22)]


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A model with so many end tokens that beams end at all lengths."""
    return save_tiny(tmp_path_factory.mktemp("terse"), "llama", eos_token_id=ENDS)


@pytest.fixture(scope="module")
def llm(terse):
    return start(terse.folder, max_logprobs=2)


def beams(width=4, max_tokens=12, **options):
    return SamplingParams(**{"use_beam_search": True, "n": width, "temperature": 0, "max_tokens": max_tokens} | options)


def search(llm, prompt, params):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs


@torch.no_grad()
def reference(model, prompt, width=4, max_tokens=12, length_penalty=1.0, **options):
    """Return transformers' sequences, best first, and their summed logprobs."""
    ids = torch.tensor([prompt])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), num_beams=width, num_return_sequences=width, do_sample=False,
        max_new_tokens=max_tokens, length_penalty=length_penalty, pad_token_id=0, renormalize_logits=True,
        return_dict_in_generate=True, output_scores=True, **options,
    )  # fmt: skip
    lengths = (out.beam_indices >= 0).sum(1)
    sequences = [row[len(prompt) :][:length].tolist() for row, length in zip(out.sequences, lengths, strict=True)]
    return sequences, pytest.approx((out.sequences_scores * lengths**length_penalty).tolist(), abs=1e-3)


def found(outputs):
    return [each.token_ids for each in outputs], [each.cumulative_logprob for each in outputs]


def test_length_penalties_and_early_stopping_match_transformers(terse, llm):
    results = {}
    for penalty, early in [(1.0, False), (1.0, True), (1.0, "never"), (2.0, False), (0.0, "never"), (-1.0, False)]:
        options = {"length_penalty": penalty, "early_stopping": early}
        got = llm.generate(PROMPTS, beams(max_tokens=24, **options), use_tqdm=False)
        for prompt, result in zip(PROMPTS, got, strict=True):
            assert found(result.outputs) == reference(terse.model, prompt, max_tokens=24, **options)
            for each in result.outputs:
                assert each.finish_reason == ("stop" if each.token_ids[-1] in ENDS else "length")
        results[penalty, early] = repr([found(result.outputs)[0] for result in got])
    assert len({results[1.0, early] for early in (False, True, "never")}) == 3
    assert len({results[penalty, False] for penalty in (1.0, 2.0, -1.0)}) == 3


@pytest.mark.parametrize("limit", [None, 1])
def test_beam_search_takes_ids_and_embeddings(terse, llm, limit):
    prompts = [*PROMPTS, *({"prompt_embeds": embed(terse.model, prompt)} for prompt in PROMPTS)]
    results = llm.beam_search(prompts, BeamSearchParams(3, 20, length_penalty=1.5), concurrency_limit=limit)
    for index, (prompt, result) in enumerate(zip(PROMPTS * 2, results, strict=True)):
        sequences, totals = reference(terse.model, prompt, 3, 20, length_penalty=1.5)
        shown = prompt if index < len(PROMPTS) else [0] * len(prompt)
        assert isinstance(result, BeamSearchOutput)
        assert [each.tokens for each in result.sequences] == [shown + sequence for sequence in sequences]
        assert [each.cum_logprob for each in result.sequences] == totals


def test_the_widest_search_needs_no_larger_vocabulary(terse, llm):
    assert found(search(llm, PROMPT, beams(256, 1))) == reference(terse.model, PROMPT, 256, 1)


def test_best_of_is_the_width(terse, llm):
    assert found(search(llm, PROMPT, beams(2, best_of=6)))[0] == reference(terse.model, PROMPT, 6)[0][:2]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"ignore_eos": True}, {"eos_token_id": None}),
        ({"ignore_eos": True, "stop_token_ids": list(range(50, 90))}, {"eos_token_id": list(range(50, 90))}),
        ({"min_tokens": 9, "length_penalty": 0.0}, {"min_new_tokens": 9, "length_penalty": 0.0}),
        ({"logit_bias": {EOS: 4, 77: 3}}, {"sequence_bias": {(EOS,): 4.0, (77,): 3.0}}),
        ({"allowed_token_ids": list(range(60))}, {"suppress_tokens": list(range(60, VOCAB_SIZE))}),
        ({"temperature": 0.5}, {"logits_processor": [lambda _, scores: scores * 2]}),
        ({"logits_processors": [lambda ids, logits: logits.roll(len(ids))]},
         {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1] - len(PROMPT), 1)]}),
    ],
)  # fmt: skip
def test_options_steer_the_search_as_in_transformers(terse, llm, ours, theirs):
    expected = reference(terse.model, PROMPT, **theirs)
    assert found(search(llm, PROMPT, beams(**ours))) == expected
    assert expected[0] != reference(terse.model, PROMPT)[0]


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 0.6}, {"frequency_penalty": -1}, {"presence_penalty": -2}])
def test_one_penalised_beam_is_greedy(llm, penalty):
    [plain], [expected] = (search(llm, PROMPT, greedy(20, **options)) for options in ({}, penalty))
    assert search(llm, PROMPT, beams(1, 20, ignore_eos=True, **penalty))[0].token_ids == expected.token_ids
    assert expected.token_ids != plain.token_ids


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_follow_the_mode_and_the_search_does_not(terse, mode):
    llm = start(terse.folder, logprobs_mode=mode, max_logprobs=2)
    for bias, named in itertools.product((0.0, 3.0), (None, [9])):
        params = beams(logprobs=2, logprob_token_ids=named, prompt_logprobs=0, logit_bias={77: bias} if bias else None)
        [result] = llm.generate([PROMPT], params, use_tqdm=False)
        assert found(result.outputs) == reference(terse.model, PROMPT, sequence_bias={(77,): bias})
        assert [list(each) for each in result.prompt_logprobs[1:]] == [[token] for token in PROMPT[1:]]
        for beam in result.outputs:
            logits = reference_logits(terse.model, PROMPT + beam.token_ids)[len(PROMPT) - 1 : -1]
            logits[:, 77] += bias * mode.startswith("processed")
            rows = logits.log_softmax(-1) if mode.endswith("logprobs") else logits
            for token, row, got in zip(beam.token_ids, rows, beam.logprobs, strict=True):
                assert got.keys() == {token, *(named or row.topk(2).indices.tolist())}
                assert [each.logprob for each in got.values()] == pytest.approx(row[list(got)].tolist(), abs=1e-3)
                assert [each.rank for each in got.values()] == [(row > row[each]).sum() + 1 for each in got]


@pytest.mark.parametrize("caches", [True, False])
def test_beams_compute_their_prompt_once(terse, caches):
    llm, prompt = start(terse.folder, enable_prefix_caching=caches, block_size=16), random_ids(160, seed=1)
    for given in (prompt, {"prompt_embeds": embed(terse.model, prompt)}):
        before = metric(llm, "prefix_cache_queries") - metric(llm, "prefix_cache_hits")
        assert found(search(llm, given, beams(8, 4, ignore_eos=True))) == reference(
            terse.model, prompt, 8, 4, eos_token_id=None
        )
        num_computed = metric(llm, "prefix_cache_queries") - metric(llm, "prefix_cache_hits") - before
        assert num_computed == 160 + 8 * (1 + 2 + 3)


@pytest.mark.parametrize("options", [{}, {"logit_bias": {77: 0.0}}])
def test_more_beams_than_rows_or_blocks(terse, options):
    llm = start(terse.folder, max_num_seqs=3, max_model_len=48, block_size=16, num_gpu_blocks_override=4)
    results = llm.generate(PROMPTS, beams(5, 8, **options), use_tqdm=False)
    assert [found(each.outputs) for each in results] == [reference(terse.model, each, 5, 8) for each in PROMPTS]


def test_masks_may_leave_few_sequences_or_none(llm):
    assert sorted(found(search(llm, PROMPT, beams(8, 2, allowed_token_ids=[EOS, 40])))[0]) == [
        [EOS],
        [40, EOS],
        [40, 40],
    ]
    [result] = llm.generate([PROMPT], beams(allowed_token_ids=[EOS], min_tokens=1), use_tqdm=False)
    assert "rule out every token" in str(result.error)
    assert [each.finish_reason for each in result.outputs] == ["error"]


def test_a_search_runs_beside_other_requests_and_can_be_aborted(terse, llm):
    engine = llm.llm_engine
    engine.add_request("left", PROMPT, beams(max_tokens=200, ignore_eos=True))
    engine.add_request("kept", PROMPT, beams(output_kind=RequestOutputKind.DELTA))
    engine.add_request("plain", PROMPT, greedy(3))
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
        if "plain" in outputs and outputs["plain"].finished:
            engine.abort_request("left")
    assert outputs.keys() == {"kept", "plain"}
    assert found(outputs["kept"].outputs) == reference(terse.model, PROMPT)


def test_the_async_engine_searches_and_aborts(terse):
    engine = AsyncLLMEngine(AsyncEngineArgs(terse.folder, **ENGINE))

    async def collect(request_id, params):
        return [output async for output in engine.beam_search(PROMPT, request_id, params)]

    async def main():
        endless = asyncio.create_task(collect("endless", BeamSearchParams(4, 250, ignore_eos=True)))
        [whole] = await collect("whole", BeamSearchParams(4, 12))
        await engine.abort("endless")
        return whole, *await endless

    whole, aborted = asyncio.run(main())
    engine.shutdown()
    assert found(whole.outputs) == reference(terse.model, PROMPT)
    assert {each.finish_reason for each in aborted.outputs} == {"abort"}


@pytest.fixture(scope="module")
def wordy(tmp_path_factory, smol_tokenizer):
    tiny = save_tiny(tmp_path_factory.mktemp("wordy"), "llama", vocab_size=len(smol_tokenizer))
    smol_tokenizer.save_pretrained(tiny.folder)
    return start(tiny.folder, skip_tokenizer_init=False)


def test_each_beam_has_its_own_text_and_stop_strings(wordy, smol_tokenizer):
    plain = search(wordy, "Hello", beams(max_tokens=6))
    assert [each.text for each in plain] == [smol_tokenizer.decode(each.token_ids) for each in plain]
    [result] = wordy.beam_search("Hello", BeamSearchParams(4, 6))
    assert [each.text for each in result.sequences] == ["Hello" + each.text for each in plain]

    stop = smol_tokenizer.decode(plain[0].token_ids[1:3])[1:]  # it spans two tokens
    best, *others = search(wordy, "Hello", beams(max_tokens=6, stop=stop, length_penalty=0.0))
    assert (best.token_ids, best.text) == (plain[0].token_ids[:3], plain[0].text.partition(stop)[0])
    assert (best.finish_reason, best.stop_reason) == ("stop", stop)
    assert len(others) == 3 and not any(stop in each.text for each in others)


def test_bad_words_are_banned_where_their_start_was_written(wordy, smol_tokenizer):
    ids = smol_tokenizer.encode("red blue")
    for words, expected in [(None, True), (["red blue"], False)]:
        outputs = search(wordy, "Hello", beams(4, 2, allowed_token_ids=ids, bad_words=words))
        assert (ids in found(outputs)[0]) == expected
        assert [ids[1]] * 2 in found(outputs)[0]


def test_every_beam_follows_the_grammar(wordy):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2, 3]}}, "required": ["a"]}
    structure = StructuredOutputsParams(json=schema | {"additionalProperties": False}, disable_any_whitespace=True)
    outputs = search(wordy, "Hello", beams(3, 16, structured_outputs=structure))
    assert sorted(json.loads(each.text)["a"] for each in outputs) == [1, 2, 3]
    assert {each.finish_reason for each in outputs} == {"stop"}


class Stateful:
    def __call__(self, ids, logits):
        return logits

    def clone(self):
        return Stateful()


@pytest.mark.parametrize(
    "options",
    [
        {"n": 257},
        {"best_of": 257},
        {"top_p": 0.9},
        {"top_k": 5},
        {"min_p": 0.1},
        {"length_penalty": 1e9},
        {"early_stopping": "soon"},
        {"stop_token_ids": list(range(257))},
        {"logits_processors": [Stateful()]},
    ],
)
def test_what_a_search_cannot_honour_is_refused(options):
    with pytest.raises(InvalidRequestError) as refusal:
        beams(**options)
    assert [refusal.value.param] == list(options)


def test_beam_search_checks_its_arguments(llm):
    for params, limit, message in [
        (BeamSearchParams(257, 4), None, r"beam_width must be an integer in \[1, 256\]"),
        (beams(), None, "must be a BeamSearchParams"),
        (BeamSearchParams(2, 4), 0, "concurrency_limit"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.beam_search([PROMPT], params, concurrency_limit=limit)
