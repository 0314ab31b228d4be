"""Budgets and counts of reasoning tokens, structural tags, and GLM's calls. The models recite scripts."""

import contextlib
import json

import pytest
from call_writers import WRITERS
from conversations import PATHS, Reply, ask, request_body, stream_events
from harmony_cases import NEXT, harmony_tokenizer, on
from reciter import Reciter, byte_tokenizer
from servers import serving

from tokenmill import LLM, SamplingParams, StructuredOutputsParams

PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS}
CALL = dict(WRITERS)["glm47"]([("weather", {"days": 3})])
ANSWER = "<think>Rain?</think>Yes"
CALLING = f"<think>Rain?{CALL}"
TAGGED = "<think>Hm</think>a<n>7</n>b<n>x"
GLM_MARKERS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
RECITER = Reciter([ANSWER, CALLING, TAGGED], byte_tokenizer(["<think>", "</think>"], GLM_MARKERS))
TEMPLATE = "{# <tool_call> <arg_key> #}{{ ' ' * 300 }}{% for m in messages %}{{ m.content }}{% endfor %}"
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 32 << 20, "enforce_eager": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = RECITER.save(tmp_path_factory.mktemp("reciter"))
    with serving(folder, "--chat-template", TEMPLATE, "--reasoning-parser", "glm47") as started:
        yield started


def cue(script):
    return {"truncate_prompt_tokens": RECITER.start_of(script)}


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_call_in_the_format_of_the_template(server, protocol, is_strict):
    reply = ask(server, protocol, stream=True, tools=[WEATHER | {"strict": is_strict}], **cue(CALLING))
    assert reply == Reply("Rain?", calls=[["weather", '{"days": 3}']])


@pytest.mark.parametrize(
    ("budget", "reasoning", "content"),
    [(0, "", "ain?</think>Yes"), (3, "Rai", "?</think>Yes"), (5, "Rain?", "Yes"), (-1, "Rain?", "Yes")],
)
def test_a_budget_ends_the_reasoning(server, budget, reasoning, content):
    body = request_body("chat", thinking_token_budget=budget, **cue(ANSWER))
    whole = server.json(PATHS["chat"], body)
    message = whole["choices"][0]["message"]
    assert (message["reasoning"] or "", message["content"]) == (reasoning, content)
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(reasoning)}
    *_, last = stream_events(server, PATHS["chat"], body | {"stream_options": {"include_usage": True}})
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(reasoning)}


def test_messages_have_a_budget_and_both_protocols_count_reasoning(server):
    thinking = {"type": "enabled", "budget_tokens": 2}
    message = server.json(PATHS["messages"], request_body("messages", thinking=thinking, **cue(ANSWER)))
    assert message["content"][0]["thinking"] == "Ra"
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 2}
    response = server.json(PATHS["responses"], request_body("responses", **cue(ANSWER)))
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": len("Rain?")}


def test_a_budget_leaves_a_call_whole(server):
    reply = ask(server, "chat", tools=[WEATHER], thinking_token_budget=16, **cue(CALLING))
    assert reply == Reply("Rain?", calls=[["weather", '{"days": 3}']])


def test_a_grammar_starts_where_the_budget_ends(server):
    reply = ask(server, "chat", thinking_token_budget=2, structured_outputs={"choice": ["No"]}, **cue(ANSWER))
    assert reply == Reply("Ra", "No")


def test_a_structural_tag_binds_the_answer(server):
    tag = {"structures": [{"begin": "<n>", "schema": {"const": 7}, "end": "</n>"}], "triggers": ["<n>"]}
    tag["type"] = "structural_tag"
    for fields in ({"response_format": tag}, {"structured_outputs": {"structural_tag": json.dumps(tag)}}):
        assert ask(server, "chat", **fields, **cue(TAGGED)) == Reply("Hm", "a<n>7</n>b<n>7</n>")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"response_format": {"type": "structural_tag"}}, "structural_tag"),
        ({"structured_outputs": {"structural_tag": "{"}}, "structural_tag"),
    ],
)
def test_bad_fields_are_refused(server, fields, param):
    status, _, data = server.request(PATHS["chat"], request_body("chat", **fields))
    assert (status, json.loads(data)["error"]["param"]) == (400, param)


@contextlib.contextmanager
def running(folder, **options):
    llm = LLM(folder, **SMALL, **options)
    try:
        yield llm
    finally:
        llm.frontend.shut_down()


def recite(llm, reciter, script, prompt_end="", **options):
    end = reciter.tokenizer.encode(prompt_end, add_special_tokens=False)
    prompt = [40] * (reciter.start_of(script) - len(end)) + end
    params = SamplingParams(temperature=0, max_tokens=80, skip_special_tokens=False, **options)
    [output] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return output


def test_markers_of_several_tokens_with_drafts(tmp_path):
    start = "Here's my thought process:"
    script = f"{start}{'ab' * 8}Here's my response:{'ab' * 8}"
    reciter = Reciter([script], byte_tokenizer())
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with running(reciter.save(tmp_path), reasoning_parser="granite", speculative_config=drafts) as llm:
        cut_short = recite(llm, reciter, script, thinking_token_budget=7).outputs[0]
        assert cut_short.text.startswith(f"{start}abababaHere is my response:")
        choice = StructuredOutputsParams(choice=["No"])
        bound = recite(llm, reciter, script, "Here is my thought process:", structured_outputs=choice).outputs[0]
        assert bound.text.endswith("abHere's my response:No")
        assert recite(llm, reciter, script).num_cached_tokens > 0
        assert recite(llm, reciter, script, skip_reading_prefix_cache=True, skip_clone=True).num_cached_tokens == 0


def test_a_grammar_starts_after_any_of_a_formats_closing_tags(tmp_path):
    tags = ["<ifm|think>", "</ifm|think>", "<ifm|think_fast>", "</ifm|think_fast>"]
    script = "Hm</ifm|think_fast>Yes"
    reciter = Reciter([script], byte_tokenizer(tags, []))
    with running(reciter.save(tmp_path), reasoning_parser="k2_horizon") as llm:
        choice = StructuredOutputsParams(choice=["No"])
        [output] = recite(llm, reciter, script, "<ifm|think_fast>", structured_outputs=choice).outputs
        assert output.text == "Hm</ifm|think_fast>No"


def test_a_budget_in_harmony(tmp_path):
    script = on("analysis", "Rain?") + NEXT + on("final", "Yes")
    reciter = Reciter([script], harmony_tokenizer())
    with running(reciter.save(tmp_path)) as llm:
        assert recite(llm, reciter, script, "<|start|>assistant").outputs[0].num_reasoning_tokens == 5
        choice = StructuredOutputsParams(choice=["No"])
        for options in ({}, {"structured_outputs": choice}):
            [output] = recite(llm, reciter, script, "<|start|>assistant", thinking_token_budget=2, **options).outputs
            assert output.text.startswith(on("analysis", "Ra") + "<|end|>")
            assert output.num_reasoning_tokens == 2
