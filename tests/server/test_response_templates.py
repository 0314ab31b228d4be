"""A model whose tokenizer describes its replies, served under a parser name that is not known. It recites scripts."""

import pytest
from conversations import PATHS, Reply, ask, request_body
from reciter import Reciter
from servers import serving
from text.test_parser_choice import RESPONSE_TEMPLATE, tokenizer_with

TEMPLATE = "{{ ' ' * 300 }}{% for m in messages %}{{ m.content }}{% endfor %}<|bot|><|muse|>"
TOOLS = [{"name": "weather", "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}}}]
CALLING = 'Rain?<|done|><|say|>I look.<|done|><|use|>weather {"days": 3}<|done|>'
BARE = 'Hm<|done|>{"days": 3}'
CALLS = [["weather", '{"days": 3}']]


@pytest.fixture(scope="module")
def reciter():
    return Reciter([CALLING, BARE], tokenizer_with(TEMPLATE, RESPONSE_TEMPLATE).hf)


@pytest.fixture(scope="module")
def server(reciter, tmp_path_factory):
    with serving(reciter.save(tmp_path_factory.mktemp("reciter")), "--tool-call-parser", "brand_new") as running:
        yield running


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls(server, reciter, protocol, stream):
    reply = ask(server, protocol, stream, tools=TOOLS, truncate_prompt_tokens=reciter.start_of(CALLING))
    assert reply == Reply("Rain?", "I look.", CALLS)


def test_forced_calls_and_structured_output(server, reciter):
    cue = {"truncate_prompt_tokens": reciter.start_of(BARE)}
    assert ask(server, "chat", tools=TOOLS, tool_choice="weather", **cue) == Reply("Hm", calls=CALLS)
    assert ask(server, "chat", schema={"type": "object"}, **cue) == Reply("Hm", '{"days": 3}')


def test_the_prompt_text_is_returned(server):
    reply = server.json(PATHS["chat"], request_body("chat", max_tokens=1, return_prompt_text=True))
    assert reply["prompt_text"].endswith("Hi<|bot|><|muse|>")
    token_ids = server.json("/tokenize", {"prompt": "abc", "add_special_tokens": False})["tokens"]
    by_ids = server.json("/v1/completions", {"prompt": token_ids, "max_tokens": 1, "return_prompt_text": True})
    assert by_ids["choices"][0]["prompt_text"] == "abc"
