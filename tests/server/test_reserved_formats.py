"""The conversations of gpt-oss and Gemma 4 on every route, with no flag. The models recite scripts."""

import io
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import anthropic
import gemma_cases
import harmony_cases
import jsonschema
import openai
import pytest
from conversations import PATHS, Reply, ask, request_body
from harmony_cases import NEXT, on, quoted
from reciter import APART, Reciter
from servers import serving

from tokenmill import LLM, SamplingParams, StructuredOutputsParams
from tokenmill.cli.main import main

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
TOOLS = [WEATHER, {"name": "clock", "parameters": {"type": "object"}}]
STRICT_TOOLS = [WEATHER | {"strict": True}, TOOLS[1]]
ARGUMENTS = {"city": '"Oslo"\n', "days": 3}
CALLS = [("weather", ARGUMENTS), ("clock", {})]
VERDICT = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
PADDING = "a" * 1700  # the prompt is cut to the length at which a script starts
ENGINE = ["--dtype", "float32", "--kv-cache-memory-bytes", "128M", "--enforce-eager", "--temperature", "0"]


@dataclass
class Family:
    tokenizer: Any
    reply: Callable[..., str]  # from the reasoning, the text and the calls
    marker: str
    parsers: dict[str, str]
    history: str  # how a prompt ends that has the reply "everything", and a result for each call

    def __post_init__(self):
        self.scripts = {
            "answer": self.reply("Rain? Hm.", "Yes. Take a hat."),
            "everything": self.reply("Rain?", "I look.", CALLS),
            "call": self.reply("Rain?", "", CALLS[:1]),
            "wrong call": self.reply("Hm", "", [("weather", {"city": "Oslo", "days": 9})]),
            "verdict": self.reply("No JSON", '{"wet": true}'),
            "quotes": self.reply(
                f"A {quoted(self.marker)}?", quoted(self.marker), [("clock", {"a": quoted(self.marker)})]
            ),
        }
        self.reciter = Reciter(self.scripts.values(), self.tokenizer)

    def start_of(self, name):
        return self.reciter.start_of(self.scripts[name])

    def cue(self, name):
        return {"truncate_prompt_tokens": self.start_of(name), "chat_template_kwargs": {"enable_thinking": True}}

    def ask(self, server, name, protocol="chat", stream=False, **fields):
        return ask(server, protocol, stream, text=PADDING, **self.cue(name), **fields)


def harmony_reply(reasoning, text, calls=()):
    messages = [on("analysis", reasoning)]
    if text:
        messages.append(on("commentary" if calls else "final", text))
    messages += [harmony_cases.call_text(name, json.dumps(each).replace("\\u0000", APART)) for name, each in calls]
    return NEXT.join(messages) + ("<|call|>" if calls else "")


def gemma_reply(reasoning, text, calls=()):
    written = "".join(gemma_cases.call_text(*call) for call in calls)
    return gemma_cases.thought(reasoning) + text + written + ("<|tool_response>" if calls else "<turn|>")


GPT_OSS = Family(
    harmony_cases.harmony_tokenizer(),
    harmony_reply,
    marker="<|end|>",
    parsers={"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"},
    history=f"{NEXT}{on('analysis', 'Rain?')}{NEXT}{on('commentary', 'I look.')}"
    f"{NEXT} to=functions.weather{on('commentary json', json.dumps(ARGUMENTS))}<|call|>"
    f"<|start|>assistant to=functions.clock{on('commentary json', '{}')}<|call|>"
    f"<|start|>functions.weather to=assistant{on('commentary', 'Wet')}<|end|>"
    f"<|start|>functions.clock to=assistant{on('commentary', 'Wet')}{NEXT}",
)
GEMMA = Family(
    gemma_cases.gemma_tokenizer(),
    gemma_reply,
    marker=gemma_cases.QUOTE,
    parsers={"reasoning_parser": "gemma4", "tool_call_parser": "gemma4"},
    history='<|turn>model\n<|channel>thought\nRain?\n<channel|>I look.<|tool_call>call:weather{city:<|"|>"Oslo"\n<|"|>'
    'days:<|"|>3<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>' + "<|tool_response>Wet<tool_response|>" * 2,
)

every_protocol = pytest.mark.parametrize("protocol", PATHS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
each_protocol_once = pytest.mark.parametrize(
    ("protocol", "stream"), [("chat", False), ("messages", True), ("responses", True)]
)


@pytest.fixture(scope="module", params=[GPT_OSS, GEMMA], ids=["gpt-oss", "gemma"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return family.reciter.save(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--served-model-name", "model") as running:
        yield running


def summary(reply):
    return reply.reasoning, reply.content, reply.parsed_calls


@every_protocol
@streamed_or_not
def test_reasoning_and_an_answer(family, server, protocol, stream):
    assert family.ask(server, "answer", protocol, stream) == Reply("Rain? Hm.", "Yes. Take a hat.")


@every_protocol
@streamed_or_not
def test_reasoning_text_and_calls(family, server, protocol, stream):
    assert summary(family.ask(server, "everything", protocol, stream, tools=TOOLS)) == ("Rain?", "I look.", CALLS)


def test_parallel_calls_can_be_turned_off(family, server):
    assert family.ask(server, "everything", tools=TOOLS, parallel_tool_calls=False).parsed_calls == CALLS[:1]


@each_protocol_once
@pytest.mark.parametrize(
    "fields",
    [{"tool_choice": "required"}, {"tool_choice": "weather"}, {"tools": STRICT_TOOLS}, {"schema": VERDICT}],
    ids=str,
)
def test_a_grammar_lets_the_model_think_and_call(family, server, protocol, stream, fields):
    reply = family.ask(server, "call", protocol, stream, **{"tools": TOOLS} | fields)
    assert summary(reply) == ("Rain?", "", CALLS[:1])


@pytest.mark.parametrize("fields", [{"tools": STRICT_TOOLS}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_grammar_binds_the_arguments(family, server, fields):
    assert family.ask(server, "wrong call", tools=TOOLS).parsed_calls[0][1]["days"] == 9
    [(_, arguments)] = family.ask(server, "wrong call", **fields).parsed_calls
    assert arguments["city"] == "Oslo"
    jsonschema.validate(arguments, WEATHER["parameters"])


@every_protocol
def test_a_call_is_forced_on_a_model_that_would_answer(family, server, protocol):
    tools = [WEATHER, {"name": "clock", "parameters": {}}]
    reply = family.ask(server, "answer", protocol, tools=tools, tool_choice="clock")
    assert summary(reply) == ("Rain? Hm.", "", [("clock", {})])


@every_protocol
def test_a_call_is_ruled_out_for_a_model_that_would_make_one(family, server, protocol):
    reply = family.ask(server, "call", protocol, tools=TOOLS, tool_choice="none")
    assert (reply.reasoning[:5], reply.calls, reply.is_cut_off) == ("Rain?", [], False)
    assert family.ask(server, "answer", protocol, tools=TOOLS, tool_choice="none").content == "Yes. Take a hat."


@each_protocol_once
def test_structured_output_binds_only_the_answer(family, server, protocol, stream):
    assert family.ask(server, "verdict", protocol, stream, schema=VERDICT) == Reply("No JSON", '{"wet": true}')
    forced = family.ask(server, "answer", protocol, stream, schema={"enum": ["wet"]})
    assert forced == Reply("Rain? Hm.", '"wet"')


@streamed_or_not
def test_stop_strings_apply_only_to_the_answer(family, server, stream):
    assert family.ask(server, "answer", stream=stream, stop=["Hm", "final", "Take"]) == Reply("Rain? Hm.", "Yes. ")


@each_protocol_once
def test_a_marker_that_the_model_spells_is_text(family, server, protocol, stream):
    fields = {"logprobs": True, "stop": "unsaid"} if protocol == "responses" else {}  # these hold text back
    marker = family.marker
    expected = (f"A {marker}?", marker, [("clock", {"a": marker})])
    assert summary(family.ask(server, "quotes", protocol, stream, tools=TOOLS, **fields)) == expected


def test_a_marker_that_the_user_spells_is_text(family, server):
    def tokens_of(text):
        return server.json("/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]

    spelt = tokens_of(family.marker)
    assert len(spelt) == len(tokens_of("a" * len(family.marker)))
    reply = server.json(PATHS["chat"], request_body("chat", family.marker, max_tokens=1, return_token_ids=True))
    assert reply["prompt_token_ids"] == spelt


@streamed_or_not
def test_a_reply_that_is_cut_anywhere_leaks_no_markup(family, server, stream):
    def reply_of(max_tokens):
        return family.ask(server, "everything", stream=stream, max_tokens=max_tokens, tools=TOOLS)

    limits = range(1 + stream, family.reciter.num_tokens(family.scripts["everything"]) - 1, 5)
    with ThreadPoolExecutor(32) as threads:
        for reply in threads.map(reply_of, limits):
            assert reply.is_cut_off and "Rain?".startswith(reply.reasoning) and "I look.".startswith(reply.content)
            for (name, sent), (expected_name, arguments) in zip(reply.calls, CALLS, strict=False):
                whole = json.dumps(arguments)
                assert name == expected_name and (whole.startswith(sent) if stream else sent == whole)


def prompt_of(family, server, protocol, **fields):
    body = request_body(protocol, max_tokens=1, tools=TOOLS, return_token_ids=True, **fields)
    return family.tokenizer.decode(server.json(PATHS[protocol], body)["prompt_token_ids"])


def test_the_openai_client_sends_a_chat_back(family, server):
    messages = [{"role": "user", "content": PADDING}]
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        options = {"model": "model", "temperature": 0, "extra_body": family.cue("everything")}
        [choice] = client.chat.completions.create(messages=messages, tools=tools, **options).choices
    assert choice.finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in choice.message.tool_calls]
    history = [{"role": "user", "content": "Hi"}, choice.message.model_dump(exclude_none=True), *results]
    assert prompt_of(family, server, "chat", messages=history).endswith(family.history)


def test_the_openai_client_sends_a_response_back(family, server):
    tools = [{"type": "function", **tool} for tool in TOOLS]
    options = {"model": "model", "temperature": 0, "extra_body": family.cue("everything")}
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        client.responses.stream(input=PADDING, tools=tools, **options) as stream,
    ):
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet"} for call in output[2:]]
    history = [{"role": "user", "content": "Hi"}, *(item.model_dump(exclude_none=True) for item in output), *results]
    assert prompt_of(family, server, "responses", input=history).endswith(family.history)


def test_the_anthropic_client_sends_a_message_back(family, server):
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]
    options = {"model": "model", "max_tokens": 400, "extra_body": family.cue("everything") | {"temperature": 0}}
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client,
        client.messages.stream(messages=[{"role": "user", "content": PADDING}], tools=tools, **options) as stream,
    ):
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Wet"} for block in message.content[2:]]
    blocks = [block.model_dump(exclude_none=True) for block in message.content]
    turns = [("user", "Hi"), ("assistant", blocks), ("user", results)]
    history = [{"role": role, "content": content} for role, content in turns]
    assert prompt_of(family, server, "messages", messages=history).endswith(family.history)


@pytest.mark.parametrize(
    ("protocol", "on_fields", "off_fields"),
    [
        ("chat", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ("responses", {"reasoning": {"effort": "high"}}, {"reasoning": {"effort": "none"}}),
        ("messages", {"output_config": {"effort": "high"}}, {"thinking": {"type": "disabled"}}),
    ],
)
def test_effort_reaches_the_prompt(family, server, protocol, on_fields, off_fields):
    sign = "Reasoning: high" if family is GPT_OSS else "<|think|>"
    no_thought = on("analysis", "") + NEXT if family is GPT_OSS else gemma_cases.thought("")
    thinking = prompt_of(family, server, protocol, **on_fields)
    direct = prompt_of(family, server, protocol, **off_fields)
    assert sign in thinking and not thinking.endswith(no_thought)
    assert sign not in direct and direct.endswith(no_thought)


def test_the_python_api_takes_the_parsers_names_and_binds_only_the_answer(family, folder):
    llm = LLM(str(folder), dtype="float32", kv_cache_memory_bytes=1 << 27, enforce_eager=True, **family.parsers)
    structure = StructuredOutputsParams(choice=["wet"])
    cue = family.cue("answer")
    template_options = cue.pop("chat_template_kwargs")
    params = SamplingParams(
        temperature=0, max_tokens=99, skip_special_tokens=False, structured_outputs=structure, **cue
    )
    [output] = llm.chat([{"role": "user", "content": PADDING}], params, chat_template_kwargs=template_options)
    assert output.outputs[0].text == family.reply("Rain? Hm.", "wet").removesuffix("<turn|>")


def test_the_terminal_shows_the_reasoning_apart(family, folder, capsys, monkeypatch):
    template = "{{ messages[-1].content }}" + ("<|start|>assistant" if family is GPT_OSS else "<|turn>assistant")
    line = "a" * (family.start_of("answer") - 1 - len("assistant"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    assert main(["chat", str(folder), *ENGINE, "--chat-template", template]) == 0
    out, err = capsys.readouterr()
    assert out == "Yes. Take a hat.\n"
    assert "Rain? Hm.\n" in err
