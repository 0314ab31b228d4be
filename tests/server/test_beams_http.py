"""Beam search over HTTP."""

import http.client
import json

import openai
import pytest
import torch
from servers import serving, wait_until
from support import embed
from transformers import AutoModelForCausalLM

BEAMS = {"use_beam_search": True}
MESSAGES = [{"role": "user", "content": "Name a river."}]


@pytest.fixture(scope="module")
def server(wordy):
    """Its defaults are for sampling, and a search must not take them up."""
    with serving(wordy, "--override-generation-config", '{"temperature": 0.6, "top_p": 0.9}') as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def model(wordy):
    return AutoModelForCausalLM.from_pretrained(wordy)


def reference(model, ids, width, **options):
    out = model.generate(torch.tensor([ids]), num_beams=width, num_return_sequences=width, max_new_tokens=5, **options)
    return out[:, len(ids) :].tolist()


def test_completions_match_transformers_whole_and_streamed(client, model, smol_tokenizer):
    ids = smol_tokenizer.encode("The longest river is")
    expected = smol_tokenizer.batch_decode(reference(model, ids, 4)[:2])
    extra = BEAMS | {"prompt_embeds": embed(model, ids).tolist()}
    ask = {"model": "", "prompt": ids, "n": 2, "best_of": 4, "max_tokens": 5, "extra_body": extra}
    whole = client.completions.create(**ask)
    assert [choice.text for choice in whole.choices] == expected * 2
    assert whole.usage.completion_tokens == 20
    streamed = [choice for chunk in client.completions.create(**ask, stream=True) for choice in chunk.choices]
    assert sorted((choice.index, choice.text) for choice in streamed) == list(enumerate(expected * 2))


@pytest.mark.parametrize(("penalty", "early"), [(0.0, False), (3.0, "never"), (3.0, True)])
def test_chat_takes_the_length_penalty_and_early_stopping(client, model, smol_tokenizer, penalty, early):
    options, eos = {"length_penalty": penalty, "early_stopping": early}, smol_tokenizer.eos_token_id
    reply = client.chat.completions.create(
        model="", messages=MESSAGES, n=3, max_tokens=5, logprobs=True, logit_bias={str(eos): 10},
        extra_body=BEAMS | options | {"return_token_ids": True},
    )  # fmt: skip
    padded = reference(
        model, reply.prompt_token_ids, 3, sequence_bias={(eos,): 10.0}, renormalize_logits=True, **options
    )
    expected = [row[: row.index(eos) + 1] if eos in row else row for row in padded]
    assert [choice.token_ids for choice in reply.choices] == expected
    assert [len(choice.logprobs.content) for choice in reply.choices] == list(map(len, expected))


def test_a_setting_for_draws_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="top_p must be left out of a beam search"):
        client.completions.create(model="", prompt="Hi", n=2, top_p=0.5, extra_body=BEAMS)


def test_hanging_up_ends_the_search(server):
    before = server.metric("generation_tokens_total")
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = BEAMS | {"prompt": "Hi", "n": 3, "max_tokens": 150_000, "ignore_eos": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_until(lambda: server.metric("generation_tokens_total") > before + 10)
    connection.close()
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 3)
    wait_until(lambda: server.metric("kv_cache_usage_perc") == server.metric("num_requests_running") == 0)
