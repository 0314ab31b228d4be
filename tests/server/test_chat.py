"""The three conversation protocols, through the openai and anthropic clients."""

import json

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from servers import serving
from support import SMOL, embed, reference_greedy

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Paris", "Oslo"]}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
TOOLS.append({"type": "function", "function": {"name": "clock"}})


@pytest.fixture(scope="module")
def expected(smol, smol_tokenizer):
    ids = smol_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    return smol_tokenizer.decode(reference_greedy(smol, ids, 7))


def claude_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key or "none", max_retries=0)


def test_chat_whole_and_streamed(client, expected):
    options = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 7, "max_tokens": 99}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    [choice], entries = whole.choices, whole.choices[0].logprobs.content
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected, "length")
    assert "".join(entry.token for entry in entries) == expected
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    deltas = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    assert (deltas[0].delta.role, deltas[0].delta.content, deltas[-1].finish_reason) == ("assistant", "", "length")
    assert "".join(each.delta.content or "" for each in deltas) == expected


def test_logprob_bytes_spell_characters_that_span_tokens(client):
    options = {"logprobs": True, "extra_body": {"guided_choice": ["🙂é"]}}
    [choice] = client.chat.completions.create(model="smol", messages=QUESTION, **options).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "🙂é<|im_end|>"


def test_an_embeddings_part_is_spliced_into_the_template(client, smol, smol_tokenizer, expected):
    part = {"type": "prompt_embeds", "data": embed(smol, smol_tokenizer.encode(QUESTION[0]["content"])).tolist()}
    options = {"model": "smol", "temperature": 0, "max_tokens": 7}
    reply = client.chat.completions.create(messages=[{"role": "user", "content": [part]}], **options)
    assert reply.choices[0].message.content == expected
    assert reply.usage.prompt_tokens == client.chat.completions.create(messages=QUESTION, **options).usage.prompt_tokens


def test_response_format(client):
    class Answer(pydantic.BaseModel):
        is_in_europe: bool

    options = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    assert isinstance(
        client.chat.completions.parse(response_format=Answer, **options).choices[0].message.parsed, Answer
    )
    reply = client.chat.completions.create(response_format={"type": "json_object"}, **options | {"max_tokens": 2})
    assert reply.choices[0].message.content.startswith("{")
    assert isinstance(
        client.responses.parse(model="smol", input="Is Paris?", temperature=0, text_format=Answer).output_parsed, Answer
    )


def test_forced_tool_calls(client):
    options = {"model": "smol", "messages": QUESTION, "tools": TOOLS, "seed": 0, "parallel_tool_calls": False}
    for choice, reason in [("required", "tool_calls"), (TOOLS[0], "stop")]:
        [reply] = client.chat.completions.create(tool_choice=choice, **options).choices
        [call] = reply.message.tool_calls
        assert (reply.finish_reason, reply.message.content) == (reason, None)
        schema = {"weather": CITY, "clock": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)
    assert call.function.name == "weather"
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        client.chat.completions.create(**options)


def test_responses(client, expected):
    options = {"model": "smol", "input": QUESTION[0]["content"], "temperature": 0, "max_output_tokens": 7}
    whole = client.responses.create(**options)
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (expected, "incomplete", 7)
    with client.responses.stream(**options) as stream:
        events = list(stream)
    assert (events[-1].type, events[-1].response.output_text) == ("response.incomplete", expected)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_messages(server, expected):
    claude, options = claude_client(server), {"model": "smol", "messages": QUESTION}
    greedy = {"max_tokens": 7, "extra_body": {"temperature": 0}, **options}
    whole = claude.messages.create(**greedy)
    assert (whole.content[0].text, whole.stop_reason, whole.usage.output_tokens) == (expected, "max_tokens", 7)
    num_prompt_tokens = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**options).input_tokens == num_prompt_tokens
    with claude.messages.stream(**greedy, stop_sequences=[" is"]) as stream:
        assert "".join(stream.text_stream) == expected.partition(" is")[0]
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == ("stop_sequence", " is")
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        claude.messages.create(**options, max_tokens=0)


# A template in the manner of Qwen's, which opens the reasoning itself.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }}: <tool_call>{"name": .., "arguments": .}{% endfor %}
{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}|{{ m.content }}|{{ m.tool_call_id }}
{%- for call in m.tool_calls %}<tool_call>{{ call.id }} {{ call.function.arguments.city }}</tool_call>{% endfor %}
{% endfor %}{% if add_generation_prompt %}assistant: <think>
{% endif %}"""
CALLS = [("weather", {"city": "Paris"}), ("clock", {})]
SCRIPT = "It may rain.\n</think>\n\nLet me look." + "".join(
    f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>" for name, arguments in CALLS
)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model that recites SCRIPT and ends: each token's embedding points at the next, through an empty decoder."""
    import torch
    from support import save_tiny
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("scripted"), AutoTokenizer.from_pretrained(SMOL)
    pieces = [SCRIPT[start : start + 13] for start in range(0, len(SCRIPT), 13)]  # cut across every marker
    assert len(set(pieces)) == len(pieces) and tokenizer.add_tokens(pieces) == len(pieces)
    chain = [*tokenizer.convert_tokens_to_ids(pieces), tokenizer.eos_token_id]
    model = save_tiny(folder, "llama", vocab_size=len(tokenizer), max_position_embeddings=1024).model
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.embed_tokens.weight[chain[:-1]] = torch.eye(64)[1 : len(chain)]
        model.lm_head.weight[chain] = 20 * torch.eye(64)[: len(chain)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "own.jinja").write_text(TEMPLATE)
    flags = ["--chat-template", folder / "own.jinja", "--enable-reasoning", "--reasoning-parser", "deepseek_r1"]
    with serving(folder, *flags, "--served-model-name", "m", "--enable-log-requests") as running:
        yield running


def test_reasoning_and_calls_in_chat(scripted):
    client, options = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none"), {"model": "m", "messages": QUESTION}
    whole = client.chat.completions.create(**options, tools=TOOLS)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, tools=TOOLS, stream=True):
        state.handle_chunk(chunk)
    for [choice] in (whole.choices, state.get_final_completion().choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("It may rain.", "It may rain.")
        assert (message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS

    message = client.chat.completions.create(**options, tools=TOOLS, tool_choice="none").choices[0].message
    assert (message.content, message.tool_calls) == (SCRIPT.partition("</think>\n\n")[2], None)
    call = whole.choices[0].message.tool_calls[0]
    turns = [*QUESTION, whole.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Wet"}]
    client.chat.completions.create(model="m", messages=turns, max_tokens=1)
    assert_history_was_rendered(scripted, call.id)


def assert_history_was_rendered(server, call_id):
    prompt = [line for line in server.log.read_text().splitlines() if "Request '" in line][-1]
    assert f"assistant: It may rain.|Let me look.|<tool_call>{call_id} Paris</tool_call>" in prompt
    assert f"tool: |Wet|{call_id}" in prompt


def test_reasoning_and_calls_in_messages(scripted):
    claude, options = claude_client(scripted), {"model": "m", "max_tokens": 50}
    options["tools"] = [
        {"name": "weather", "input_schema": CITY},
        {"name": "clock", "input_schema": {"type": "object"}},
    ]
    with claude.messages.stream(messages=QUESTION, **options) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, claude.messages.create(messages=QUESTION, **options)):
        thinking, text, *calls = reply.content
        assert (thinking.thinking, text.text, reply.stop_reason) == ("It may rain.", "Let me look.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": calls[0].id, "content": "Wet"}]}
    claude.messages.create(messages=[*QUESTION, {"role": "assistant", "content": reply.content}, result], **options)
    assert_history_was_rendered(scripted, calls[0].id)


def test_reasoning_and_calls_in_responses(scripted):
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none")
    options = {"model": "m", "tools": [{"type": "function", **tool["function"]} for tool in TOOLS]}
    with client.responses.stream(input=QUESTION, **options) as stream:
        events = list(stream)
    arguments = "".join(event.delta for event in events if event.type == "response.function_call_arguments.delta")
    assert arguments == '{"city": "Paris"}{}'
    for reply in (events[-1].response, client.responses.create(input=QUESTION, **options)):
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text, reply.status) == (
            "It may rain.",
            "Let me look.",
            "completed",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Wet"}
    client.responses.create(input=[*QUESTION, *reply.output, result], **options)
    assert_history_was_rendered(scripted, calls[0].call_id)


def test_forced_calls_take_ordinary_schemas_and_invent_no_arguments(client):
    tags = {"type": "array", "uniqueItems": True, "maxItems": 1, "items": {"$ref": "#/$defs/tag"}}
    schema = {"$id": "urn:f", "properties": {"tags": tags}, "required": ["tags"], "$defs": {"tag": {"const": "a"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    [call] = client.chat.completions.create(model="smol", messages=QUESTION, **options).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"tags": []}, {"tags": ["a"]})


def test_a_developer_message_is_a_system_message(server):
    developer, system = ({"messages": [{"role": role, "content": "Be brief."}]} for role in ("developer", "system"))
    assert server.json("/tokenize", developer) == server.json("/tokenize", system)


def test_a_response_has_every_field_that_the_client_requires(server):
    openai.types.responses.Response.model_validate(
        server.json("/v1/responses", {"input": "Hi", "max_output_tokens": 2})
    )
