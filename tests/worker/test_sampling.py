"""The sampling options, through LLM.generate."""

from collections import Counter

import pytest
import torch
from support import EOS, VOCAB_SIZE, greedy, metric, random_ids, reference_greedy, reference_logits, start, tokens_of
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenmill import RequestFailedError, SamplingParams

PROMPT = random_ids(37, seed=2)


def seeded(seed, **options):
    return SamplingParams(**{"seed": seed, "max_tokens": 20, "ignore_eos": True} | options)


def filtered(logits, temperature, min_p, top_k, top_p):
    scores = logits[None] / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return scores[0]


def test_options_that_transformers_has_too(tiny, tiny_llm):
    plain = reference_greedy(tiny.model, PROMPT, 30)
    allowed = list(range(10, 60))
    cases = [
        (greedy(30, repetition_penalty=1.7), {"repetition_penalty": 1.7}),
        (greedy(30, logit_bias={"7": 3.5, plain[0]: -9}), {"sequence_bias": [[[7], 3.5], [[plain[0]], -9.0]]}),
        (greedy(30, allowed_token_ids=allowed), {"prefix_allowed_tokens_fn": lambda *_: allowed}),
        (
            greedy(30, stop_token_ids=plain[2:4], min_tokens=6),
            {"eos_token_id": [*plain[2:4], EOS], "min_new_tokens": 6},
        ),
    ]
    results = tiny_llm.generate([PROMPT] * len(cases), [params for params, _ in cases])
    for tokens, (_, options) in zip(tokens_of(results), cases, strict=True):
        assert tokens == reference_greedy(tiny.model, PROMPT, 30, **options) != plain


def test_frequency_and_presence_count_only_the_output(tiny, tiny_llm):
    output = []
    for _ in range(40):
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=VOCAB_SIZE)
        output.append(
            int((reference_logits(tiny.model, PROMPT + output)[-1] - 0.4 * counts + 1.9 * (counts > 0)).argmax())
        )
    assert max(Counter(output).values()) > 2
    assert tokens_of(tiny_llm.generate(PROMPT, greedy(40, frequency_penalty=0.4, presence_penalty=-1.9))) == [output]


def test_end_of_sequence(tiny_llm):
    def run(**options):
        [result] = tiny_llm.generate(PROMPT, SamplingParams(max_tokens=5, logit_bias={EOS: 100}, **options))
        return len(result.outputs[0].token_ids), result.outputs[0].finish_reason, result.outputs[0].stop_reason

    assert run() == (1, "stop", None)
    assert run(min_tokens=3) == (4, "stop", None)
    assert run(ignore_eos=True) == (5, "length", None)
    assert run(ignore_eos=True, stop_token_ids=[EOS]) == (1, "stop", EOS)


def test_output_ends_with_the_context(tiny, tiny_llm):
    prompt = random_ids(250, seed=3)
    for result in tiny_llm.generate([prompt, prompt], [greedy(None), greedy(100)]):
        assert result.outputs[0].token_ids == reference_greedy(tiny.model, prompt, 6)
        assert result.outputs[0].finish_reason == "length"


def test_samples_follow_the_filtered_distribution(tiny, tiny_llm):
    options = {"temperature": 1.3, "min_p": 0.02, "top_k": 15, "top_p": 0.8}
    expected = filtered(reference_logits(tiny.model, PROMPT[:3])[-1], **options).softmax(0) * 4000
    [result] = tiny_llm.generate(PROMPT[:3], SamplingParams(n=4000, max_tokens=1, seed=0, **options))
    found = torch.bincount(torch.tensor([output.token_ids[0] for output in result.outputs]), minlength=VOCAB_SIZE)
    assert torch.equal(found > 0, expected > 0)
    assert ((found - expected) ** 2 / expected).nansum() < 36  # 14 degrees of freedom exceed it once in 1,000


def test_a_seed_gives_the_same_tokens_alone_batched_and_preempted(tiny, tiny_llm):
    prompts = [random_ids(5 + 7 * index, index) for index in range(10)]
    params = [seeded(index, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3) for index in range(10)]
    alone = [tokens_of(tiny_llm.generate(*pair))[0] for pair in zip(prompts, params, strict=True)]
    cramped = start(tiny.folder, num_gpu_blocks_override=7, max_model_len=100, max_num_batched_tokens=11, seed=5)
    assert tokens_of(tiny_llm.generate(prompts, params)) == alone
    assert tokens_of(cramped.generate(prompts, params)) == alone
    assert metric(cramped, "num_preemptions") > 0


def test_requests_without_a_seed_differ_but_the_engines_seed_repeats_them(tiny):
    runs = [tokens_of(start(tiny.folder, seed=seed).generate([PROMPT] * 2, seeded(None))) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("caches", [True, False])
def test_n_samples_share_their_prompt(tiny, caches):
    llm = start(tiny.folder, enable_prefix_caching=caches)
    [first], [second] = (llm.generate(PROMPT, seeded(3, n=4)) for _ in range(2))
    assert [output.index for output in first.outputs] == [0, 1, 2, 3]
    assert len({tuple(output.token_ids) for output in first.outputs}) == 4
    assert first.outputs == second.outputs
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32 * caches)
    assert metric(llm, "prefix_cache_hits") == 32 * (6 + caches)


def test_best_of_keeps_the_likeliest(tiny_llm):
    everyone, best = tiny_llm.generate([PROMPT] * 2, [seeded(4, n=6, logprobs=0), seeded(4, n=2, best_of=6)])
    ranked = sorted(everyone.outputs, key=lambda output: -output.cumulative_logprob)
    assert [(o.index, o.token_ids, o.logprobs) for o in best.outputs] == [
        (n, ranked[n].token_ids, None) for n in (0, 1)
    ]


@pytest.mark.parametrize("named", [None, [9]])
def test_logprobs_come_from_untouched_logits(tiny, tiny_llm, named):
    tiny_llm.generate(PROMPT, greedy(1))  # a cached prompt must still be scored
    options = {"logprobs": 3, "prompt_logprobs": 2, "logprob_token_ids": named}
    params = seeded(5, **options, logit_bias={9: 2}, repetition_penalty=1.5)
    result, _ = tiny_llm.generate([PROMPT, PROMPT[:5]], [params, seeded(6, logprobs=1)])
    output = result.outputs[0]
    tokens = PROMPT + output.token_ids
    assert result.prompt_logprobs[0] is None
    expected = reference_logits(tiny.model, tokens[:-1]).log_softmax(-1)
    for place, (got, row) in enumerate(zip(result.prompt_logprobs[1:] + output.logprobs, expected, strict=True), 1):
        order = row.argsort(descending=True).tolist()
        assert got.keys() == {tokens[place], *(order[:2] if place < len(PROMPT) else named or order[:3])}
        for token, entry in got.items():
            assert (entry.logprob, entry.rank) == (pytest.approx(row[token].item(), abs=1e-4), order.index(token) + 1)
    total = sum(position[token].logprob for position, token in zip(output.logprobs, output.token_ids, strict=True))
    assert output.cumulative_logprob == pytest.approx(total)


def test_processed_logprobs(tiny):
    llm = start(tiny.folder, logprobs_mode="processed_logprobs", max_logprobs=-1)
    options = {"temperature": 0.7, "min_p": 0.01, "top_k": 30, "top_p": 0.9}
    [result] = llm.generate(PROMPT, seeded(1, logprobs=-1, logit_bias={5: 4.0}, **options))
    logits = reference_logits(tiny.model, PROMPT)[-1] + 4.0 * (torch.arange(VOCAB_SIZE) == 5)
    got = torch.tensor([result.outputs[0].logprobs[0][token].logprob for token in range(VOCAB_SIZE)])
    torch.testing.assert_close(got, filtered(logits, **options).log_softmax(0), atol=1e-4, rtol=0)


def test_logits_processors_of_two_and_three_arguments(tiny, tiny_llm):
    def ban_even(output_ids, logits):
        logits[::2] = -torch.inf
        return logits

    def copy_prompt(prompt_ids, output_ids, logits):
        return logits + 100 * (torch.arange(VOCAB_SIZE) == prompt_ids[len(output_ids)])

    params = [greedy(12, logits_processors=[each], logprobs=0) for each in (ban_even, copy_prompt)]
    odd, copied = tiny_llm.generate([PROMPT] * 2, params)
    assert odd.outputs[0].token_ids == reference_greedy(tiny.model, PROMPT, 12, suppress_tokens=range(0, VOCAB_SIZE, 2))
    assert copied.outputs[0].token_ids == PROMPT[:12]
    raw = reference_logits(tiny.model, PROMPT)[-1].log_softmax(0)[PROMPT[0]].item()
    assert copied.outputs[0].logprobs[0][PROMPT[0]].logprob == pytest.approx(raw, abs=1e-4)


def raises_on_the_fourth_token(output_ids, logits):
    if len(output_ids) == 3:
        raise KeyError("no such state")
    return logits


@pytest.mark.parametrize(
    ("options", "message", "num_tokens"),
    [
        ({"logits_processors": [raises_on_the_fourth_token]}, "KeyError: 'no such state'", 3),
        ({"logits_processors": [lambda ids, logits: None]}, "must return a tensor of shape [300]", 0),
        ({"logits_processors": [lambda ids, logits: logits * torch.nan]}, "not finite", 0),
        ({"allowed_token_ids": [EOS], "min_tokens": 2}, "rule out every token", 0),
    ],
)
def test_a_failing_request_fails_alone(tiny_llm, options, message, num_tokens):
    prompts = [random_ids(9 + index, index) for index in range(5)]
    params = [seeded(index) for index in range(5)]
    undisturbed = tokens_of(tiny_llm.generate(prompts, params))
    params[1], params[2] = seeded(1, logits_processors=[lambda ids, logits: logits]), seeded(2, **options)
    results = tiny_llm.generate(prompts, params)
    undisturbed[2] = undisturbed[2][:num_tokens]
    assert tokens_of(results) == undisturbed
    assert [result.outputs[0].finish_reason for result in results] == ["length", "length", "error", "length", "length"]
    assert isinstance(results[2].error, RequestFailedError)
    assert message in str(results[2].error)


def test_defaults_come_from_the_generation_config_only_without_params(tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.5, "max_new_tokens": 3}')
    llm = start(tiny.folder, generation_config=str(tmp_path), override_generation_config={"max_new_tokens": 5})
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, temperature=0.5, max_tokens=5)
    assert tokens_of(llm.generate(PROMPT)) == [reference_greedy(tiny.model, PROMPT, 5)]
    assert tokens_of(llm.generate(PROMPT, seeded(0))) != [reference_greedy(tiny.model, PROMPT, 20)]
