"""/v1/messages, as Claude Code uses it."""

import json
import re

import anthropic
import pytest
from actor import KEY, prompt_of
from reciter import CONTEXT

PATH = "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def text(value):
    return {"type": "text", "text": value}


def result(*blocks):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}]}


@pytest.fixture
def claude(actor):
    with anthropic.Anthropic(base_url=actor.url, api_key=KEY, max_retries=0) as client:
        yield client


def test_the_billing_header_does_not_defeat_the_cache(claude):
    def request(number):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("A prompt that only this test has.")]
        return {"model": "actor", "system": system, "messages": HI}

    num_tokens = claude.messages.count_tokens(**request(0)).input_tokens
    cold = claude.messages.create(**request(1), max_tokens=50).usage
    assert (cold.input_tokens, cold.cache_read_input_tokens, cold.cache_creation_input_tokens) == (num_tokens, 0, 0)
    assert cold.output_tokens_details.thinking_tokens > 0
    first, *_, last_delta, _ = claude.messages.create(**request(2), max_tokens=50, stream=True)
    for warm in (first.message.usage, last_delta.usage):
        assert warm.input_tokens <= 16 and warm.input_tokens + warm.cache_read_input_tokens == num_tokens


def test_with_details_the_tokens_that_fill_blocks_count_as_written(forgetful):
    body = {"messages": [{"role": "user", "content": "z" * 30}], "max_tokens": 1}
    usages = [forgetful.json(PATH, body)["usage"] for _ in range(2)]
    names = ("cache_creation_input_tokens", "cache_read_input_tokens", "input_tokens")
    assert [[usage[name] for name in names] for usage in usages] == [[32, 0, 4], [0, 32, 4]]


def test_text_after_the_billing_header_stays(actor):
    body = {"system": "x-anthropic-billing-header: cch=1;\n\nBe brief.", "messages": HI}
    assert prompt_of(actor, PATH, body) == "[system]Be brief.[user]Hi"


@pytest.mark.parametrize("kind", ["enabled", "adaptive", "disabled", "between_tools", "of_next_year"])
def test_every_type_of_thinking_is_taken(actor, kind):
    body = {"messages": HI, "max_tokens": 50, "thinking": {"type": kind, "display": "omitted"}}
    assert actor.json(PATH, body)["content"][-1]["text"].endswith("Hello.")


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "tool_reference", "tool_name": "grep"}, "The tool grep is available."),
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Terms"}}, "Terms"),
        ({"type": "document", "source": {"type": "content", "content": [text("Terms")]}}, "Terms"),
        ({"type": "search_result", "title": "Rivers", "source": "atlas", "content": [text("Po")]}, "Rivers\natlas\nPo"),
        ({"type": "of_next_year", "text": "Words"}, "Words"),
        (IMAGE, "[image left out: only text can be shown]"),
    ],
)
def test_a_block_of_any_type_gives_its_text(actor, block, shown):
    messages = [{"role": "user", "content": [block]}, result(text("See:"), block)]
    assert prompt_of(actor, PATH, {"messages": messages}) == f"[user]{shown}[tool]See:\n{shown}"


def test_a_history_from_anthropics_own_servers_is_read(actor):
    found = {"type": "web_search_result", "title": "Po", "url": "atlas", "encrypted_content": "AAAA"}
    blocks = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "rivers"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [found]},
        {"type": "web_search_tool_result", "tool_use_id": "b", "content": {"type": "error", "error_code": "busy"}},
        text("The Po."),
    ]
    messages = [*HI, {"role": "assistant", "content": blocks}, *HI]
    assert prompt_of(actor, PATH, {"messages": messages}) == "[user]Hi[assistant]Po\natlas\nThe Po.[user]Hi"


def shown_tools(actor, tools, *turns):
    return re.findall(r"\[tool (\w+)]", prompt_of(actor, PATH, {"tools": tools, "messages": [*HI, *turns]}))


def test_server_tools_are_left_out_and_named_once_in_the_log(actor):
    assert shown_tools(actor, [SEARCH, tool("grep")]) == ["grep"]
    assert shown_tools(actor, [SEARCH]) == []
    assert actor.log.read_text().count("/v1/messages has a web_search tool") == 1


def test_tools_come_and_go_during_a_conversation(actor):
    def change(kind, **named):
        return {"role": "system", "content": [{"type": kind, "tool": named}]}

    tools = [tool("grep"), tool("sed", defer_loading=True)]
    assert shown_tools(actor, tools) == ["grep"]
    assert shown_tools(actor, tools, result({"type": "tool_reference", "tool_name": "sed"})) == ["grep", "sed"]
    assert shown_tools(actor, [*tools, {"type": "tool_search_tool_bm25_20251119", "name": "find"}]) == ["grep", "sed"]
    changes = [
        change("tool_addition", type="tool_reference", name="sed"),
        change("tool_addition", type="tool_definition", definition=tool("awk")),
        change("tool_removal", type="tool_reference", name="grep"),
    ]
    assert shown_tools(actor, tools, *changes) == ["sed", "awk"]


@pytest.mark.parametrize(
    ("fields", "key", "status", "kind", "message"),
    [
        ({}, "wrong", 401, "authentication_error", "API key"),
        ({"model": "other"}, KEY, 404, "not_found_error", "does not exist"),
        ({"max_tokens": "many"}, KEY, 400, "invalid_request_error", "max_tokens"),
        ({"metadata": [[]] * 400_000}, KEY, 413, "request_too_large", "--max-json-objects"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, KEY, 400, "invalid_request_error", "input_schema"),
        (
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            KEY,
            400,
            "invalid_request_error",
            "cannot run",
        ),
    ],
)
def test_errors_have_anthropics_shape(actor, fields, key, status, kind, message):
    got, _, data = actor.request(PATH, {"messages": HI, "max_tokens": 1} | fields, {"x-api-key": key})
    body = json.loads(data)
    assert (got, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert message in body["error"]["message"]


@pytest.mark.parametrize("path", [PATH, "/v1/responses", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("num_characters", "max_tokens", "for_claude_code"),
    [
        (3000, 1, f"prompt is too long: 3006 tokens > {CONTEXT - 1} maximum"),
        (200_000, 1, "prompt is too long"),
        (2000, 100, f"input length and `max_tokens` exceed context limit: 2006 + 100 > {CONTEXT}"),
    ],
)
def test_a_long_prompt_gets_the_words_that_clients_look_for(actor, path, num_characters, max_tokens, for_claude_code):
    messages = [{"role": "user", "content": "a" * num_characters}]
    body = {"messages": messages, "input": messages, "max_tokens": max_tokens}
    message = actor.json(path, body, 400)["error"]["message"]
    assert f"This model's maximum context length is {CONTEXT} tokens" in message
    assert message.startswith(for_claude_code) == (path == PATH)
