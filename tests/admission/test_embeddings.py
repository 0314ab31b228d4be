import pytest
import torch
from support import HIDDEN_SIZE, embed, greedy, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import InvalidRequestError, SamplingParams

PROMPT = random_ids(70, seed=4)


@pytest.fixture
def embeds(tiny):
    return embed(tiny.model, PROMPT)


def test_every_form_of_tensor_is_accepted_and_left_alone(tiny, tiny_llm, embeds):
    assert embeds.grad_fn is not None
    forms = [embeds, embeds[None], embeds.double(), embeds.T.contiguous().T, embeds.repeat_interleave(2, 0)[::2]]
    forms += [embeds.cuda()] if torch.cuda.is_available() else []
    before = [form.clone() for form in forms]
    results = tiny_llm.generate([*({"prompt_embeds": form} for form in forms), PROMPT], greedy(10))
    assert tokens_of(results) == [reference_greedy(tiny.model, PROMPT, 10)] * (len(forms) + 1)
    assert (results[0].prompt, results[0].prompt_token_ids) == (None, [0] * 70)
    assert all(map(torch.equal, forms, before))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_dtypes_are_widened(tiny_llm, embeds, dtype):
    narrow = embeds.detach().to(dtype)
    first, second = tokens_of(tiny_llm.generate([{"prompt_embeds": e} for e in (narrow, narrow.float())], greedy(10)))
    assert first == second


def test_the_cache_tells_embeddings_apart_by_their_contents(tiny, embeds):
    llm = start(tiny.folder)
    changed = [*PROMPT[:40], 5, *PROMPT[41:]]
    results = [
        llm.generate({"prompt_embeds": each}, greedy(10))[0] for each in (embeds, embeds, embed(tiny.model, changed))
    ]
    assert [result.num_cached_tokens for result in results] == [0, 64, 32]
    assert tokens_of(results) == [reference_greedy(tiny.model, ids, 10) for ids in (PROMPT, PROMPT, changed)]
    assert llm.generate({"prompt_embeds": embeds, "cache_salt": "mine"}, greedy(1))[0].num_cached_tokens == 0
    assert llm.reset_prefix_cache()
    assert llm.generate({"prompt_embeds": embeds}, greedy(1))[0].num_cached_tokens == 0


def test_repetition_penalty_sees_no_ids_in_the_prompt(tiny, tiny_llm, embeds):
    tiny_llm.generate([list(range(3, 200))] * 24, greedy(2))  # leaves other ids in every row
    options = {"max_new_tokens": 30, "repetition_penalty": 3.0, "eos_token_id": [], "pad_token_id": 0}
    expected = tiny.model.generate(inputs_embeds=embeds[None], do_sample=False, **options).tolist()
    assert tokens_of(tiny_llm.generate({"prompt_embeds": embeds}, greedy(30, repetition_penalty=3.0))) == expected


def test_ids_and_embeddings_interleave(tiny, tiny_llm, embeds):
    uses_id = [index % 20 < 7 for index in range(70)]
    prompt = {
        "prompt_embeds": embeds * ~torch.tensor(uses_id)[:, None],
        "prompt_token_ids": [token if use else -100 for token, use in zip(PROMPT, uses_id, strict=True)],
        "prompt_is_token_ids": uses_id,
    }
    whole, cut = tiny_llm.generate([prompt] * 2, [greedy(10, prompt_logprobs=0), greedy(10, truncate_prompt_tokens=33)])
    assert tokens_of([whole, cut]) == [reference_greedy(tiny.model, ids, 10) for ids in (PROMPT, PROMPT[-33:])]
    assert [len(position) for position in whole.prompt_logprobs[1:]] == uses_id[1:]


def test_the_caller_may_reuse_its_tensor_once_the_request_is_added(tiny, tiny_llm, embeds):
    engine, buffer = tiny_llm.llm_engine, embeds.detach().clone()
    engine.add_request("reused", {"prompt_embeds": buffer}, greedy(10))
    buffer.zero_()
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert tokens_of(outputs[-1:]) == [reference_greedy(tiny.model, PROMPT, 10)]


@pytest.mark.parametrize(
    "bad",
    [
        torch.ones(5, HIDDEN_SIZE + 1),
        torch.ones(0, HIDDEN_SIZE),
        torch.ones(HIDDEN_SIZE),
        torch.ones(2, 5, HIDDEN_SIZE),
        torch.ones(5, HIDDEN_SIZE).index_fill(1, torch.tensor([9]), torch.nan),
        torch.ones(5, HIDDEN_SIZE).index_fill(0, torch.tensor([4]), -torch.inf),
        torch.full((5, HIDDEN_SIZE), 1e300, dtype=torch.float64),
        torch.ones(5, HIDDEN_SIZE, dtype=torch.long),
        torch.ones(5, HIDDEN_SIZE).to_sparse(),
        [[0.0] * HIDDEN_SIZE],
    ],
)
def test_bad_tensors_are_refused_with_the_expected_shape(tiny_llm, bad):
    with pytest.raises(ValueError, match=rf"Prompt 1: prompt_embeds must be .*\[num_tokens, {HIDDEN_SIZE}\]"):
        tiny_llm.generate([PROMPT, {"prompt_embeds": bad}])
    assert not tiny_llm.llm_engine.has_unfinished_requests()


def test_n_samples_of_embeddings_are_those_of_the_ids(tiny_llm, embeds):
    from_embeds, from_ids = tiny_llm.generate([{"prompt_embeds": embeds}, PROMPT], SamplingParams(n=3, seed=1))
    assert from_embeds.outputs == from_ids.outputs


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_only_values_that_are_not_finite_are_refused(tiny, dtype):
    llm, rows = start(tiny.folder, dtype=dtype), torch.zeros(9, 64)
    for value in (torch.inf, -torch.inf, torch.nan, -torch.nan):
        with pytest.raises(InvalidRequestError, match="NaN, infinity"):
            llm.generate({"prompt_embeds": rows.index_fill(1, torch.tensor(63), value)})
    largest = torch.finfo(getattr(torch, dtype)).max
    llm.llm_engine.add_request("finite", {"prompt_embeds": torch.tensor([[largest, -largest] * 32])}, greedy(1))


def test_large_embeddings_share_exactly_their_common_blocks(tmp_path):
    model = save_tiny(tmp_path, "llama", hidden_size=2048, num_hidden_layers=1, head_dim=16).model
    llm, ids = start(tmp_path), random_ids(200, 0)
    for prompt, num_cached in ((ids, 0), (ids[:170] + ids[:30], 160)):
        [result] = llm.generate({"prompt_embeds": embed(model, prompt)}, greedy(3))
        assert (result.outputs[0].token_ids, result.num_cached_tokens) == (
            reference_greedy(model, prompt, 3),
            num_cached,
        )
