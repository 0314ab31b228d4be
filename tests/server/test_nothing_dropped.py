"""What a client asks for is obeyed on every route, and a reply is never silently wrong. The model recites scripts."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from conversations import PATHS, Reply, ask, request_body, stream_events
from reciter import BOS, CONTEXT, Reciter, byte_tokenizer
from servers import serving

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}, {"name": "clock", "parameters": {"type": "object"}}]
VERDICT = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
VERDICT |= {"additionalProperties": False}
PARIS = ("weather", {"city": "Paris"})
CLOCK = ("clock", {})


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


EVERYTHING = f"Rain?\n</think>\n\nI look.\n{call_text(*PARIS)}\n{call_text(*CLOCK)}"
NAMED = '</think>{"city": "Paris"}'
REQUIRED = '</think>[{"name": "weather", "parameters": {"city": "Paris"}}, {"name": "clock", "parameters": {}}]'
CALL_IN_REASONING = f"Rain?\n{call_text(*PARIS)}"
CALL = f"Hm</think>{call_text(*PARIS)}"
WRONG_CALL = f"Hm</think>{call_text('weather', {'city': 'Rome'})}"
ANSWER = 'Hm</think>{"wet": true}'
PROSE = "Is it wet. Hm.</think>\n\nIt is wet. Very."
LOOP = "</think>so ha" + "ha" * 20
ACCENTS = "</think>né à Zug"
MENTION = 'Use <tool_call> tags? No.</think>{"wet": true}'
SCRIPTS = [EVERYTHING, NAMED, REQUIRED, CALL_IN_REASONING, CALL, WRONG_CALL, ANSWER, PROSE, LOOP, ACCENTS, MENTION]
# The markers of calls are spelt in bytes, so that a reply can be cut inside them.
RECITER = Reciter(SCRIPTS, byte_tokenizer(markers=["<think>", "</think>"]))
TEMPLATE = """{{ ' ' * spaces }}{% for m in messages %}{{ m.role }}: {{ m.content }}
{% endfor %}{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}"""

every_protocol = pytest.mark.parametrize("protocol", PATHS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = RECITER.save(tmp_path_factory.mktemp("reciter"))
    flags = ["--chat-template", TEMPLATE, "--default-chat-template-kwargs", '{"spaces": 0}']
    flags += ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes", "--trust-request-chat-template"]
    with serving(folder, *flags) as running:
        yield running


def cue(script):
    """Return the fields that give a conversation's prompt the length at which the script starts."""
    start = RECITER.start_of(script)
    return {"chat_template_kwargs": {"spaces": start}, "truncate_prompt_tokens": start}


def prompt_for(script, ending="<think>"):
    num_taken = len(RECITER.tokenizer.encode(ending))
    return " " * (RECITER.start_of(script) - num_taken) + ending


@every_protocol
@streamed_or_not
@pytest.mark.parametrize(
    ("script", "tool_choice", "whole"),
    [
        (EVERYTHING, "auto", Reply("Rain?", "I look.", [["weather", '{"city": "Paris"}'], ["clock", "{}"]])),
        (REQUIRED, "required", Reply(calls=[["weather", '{"city": "Paris"}'], ["clock", "{}"]])),
        (NAMED, "weather", Reply(calls=[["weather", '{"city": "Paris"}']])),
    ],
    ids=["auto", "required", "named"],
)
def test_a_reply_that_is_cut_at_any_token_says_so_and_leaks_no_markup(
    server, protocol, stream, script, tool_choice, whole
):
    def reply_of(max_tokens):
        return ask(server, protocol, stream, max_tokens=max_tokens, tools=TOOLS, tool_choice=tool_choice, **cue(script))

    with ThreadPoolExecutor(32) as threads:
        *cut_replies, last = threads.map(reply_of, range(1, RECITER.num_tokens(script) + 1))
    assert last == whole
    may_show_partial_call = stream and protocol != "responses"  # what was sent cannot be taken back
    for reply in cut_replies:
        assert reply.is_cut_off
        assert whole.reasoning.startswith(reply.reasoning) and whole.content.startswith(reply.content)
        expected = whole.calls[: len(reply.calls)]
        if reply.calls and may_show_partial_call:
            name, arguments = expected[-1]
            expected[-1] = [name, arguments[: len(reply.calls[-1][1])]]
        assert reply.calls == expected
    assert (cut_replies[-1].content, cut_replies[-1].calls) == (whole.content, whole.calls)


@every_protocol
@pytest.mark.parametrize(
    "stop",
    [{"stop": ['"arguments']}, {"stop": ["_call>"]}, {"stop_token_ids": RECITER.tokenizer.encode("P")[1:]}],
    ids=["in the call", "in the marker", "token"],
)
def test_a_stop_inside_a_call_leaks_no_markup(server, protocol, stop):
    reply = ask(server, protocol, tools=TOOLS, **stop, **cue(EVERYTHING))
    assert (reply.content, reply.calls) == ("I look.", [])


@every_protocol
@streamed_or_not
@pytest.mark.parametrize("tool_choice", ["auto", "required", "weather"])
def test_a_call_ends_the_reasoning(server, protocol, stream, tool_choice):
    reply = ask(server, protocol, stream, tools=TOOLS, tool_choice=tool_choice, **cue(CALL_IN_REASONING))
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Rain?", "", [PARIS])


@pytest.mark.parametrize("fields", [{}, {"schema": VERDICT}, {"stop": ["."]}], ids=["plain", "format", "stop"])
def test_a_marker_that_is_only_mentioned_does_not(server, fields):
    reply = ask(server, "chat", tools=TOOLS, **fields, **cue(MENTION))
    assert reply == Reply("Use <tool_call> tags? No.", '{"wet": true}')


@every_protocol
@streamed_or_not
def test_stop_strings_apply_to_the_answer(server, protocol, stream):
    assert ask(server, protocol, stream, stop=["."], **cue(PROSE)) == Reply("Is it wet. Hm.", "It is wet")


def test_a_stop_string_may_be_meant_for_the_reasoning(server):
    def text_with(stop):
        body = {"prompt": prompt_for(PROSE), "max_tokens": 99, "stop": stop, "temperature": 0}
        return server.json("/v1/completions", body)["choices"][0]["text"]

    assert text_with(".") == "Is it wet. Hm.</think>\n\nIt is wet"
    assert text_with("</think>") == "Is it wet. Hm."


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("chat", {"reasoning_effort": "none"}),
        ("responses", {"reasoning": {"effort": "none"}}),
        ("messages", {"thinking": {"type": "disabled"}}),
    ],
)
def test_the_parser_starts_where_the_prompt_ends(server, protocol, fields):
    assert ask(server, protocol, **fields, **cue(PROSE)) == Reply(content=PROSE)


def test_a_reply_that_is_continued_inside_its_reasoning(server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Let me see, then. " * 2}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert ask(server, "chat", **fields, **cue(PROSE)) == Reply("Is it wet. Hm.", "It is wet. Very.")


@every_protocol
def test_a_reply_is_a_call_or_has_the_format(server, protocol):
    def reply_to(script):
        return ask(server, protocol, tools=TOOLS, schema=VERDICT, **cue(script))

    assert reply_to(ANSWER) == Reply("Hm", '{"wet": true}')
    for script in (CALL, CALL_IN_REASONING):
        assert (reply_to(script).content, reply_to(script).parsed_calls) == ("", [PARIS])
    forced = reply_to(PROSE)
    assert not forced.calls and not forced.is_cut_off, forced
    jsonschema.validate(json.loads(forced.content), VERDICT)


@every_protocol
def test_strict_binds_the_arguments_of_a_call_that_the_model_chooses(server, protocol):
    strict_tools = [TOOLS[0] | {"strict": True}, TOOLS[1]]
    assert ask(server, protocol, tools=TOOLS, **cue(WRONG_CALL)).parsed_calls == [("weather", {"city": "Rome"})]
    [(_, arguments)] = ask(server, protocol, tools=strict_tools, **cue(WRONG_CALL)).parsed_calls
    jsonschema.validate(arguments, CITY)
    for script in (EVERYTHING, PROSE, CALL_IN_REASONING):
        assert ask(server, protocol, tools=strict_tools, **cue(script)) == ask(
            server, protocol, tools=TOOLS, **cue(script)
        )


@every_protocol
def test_repetition_is_detected(server, protocol):
    detection = {"max_pattern_size": 4, "min_count": 3}
    body = request_body(protocol, repetition_detection=detection, **cue(LOOP))
    reply = server.json(PATHS[protocol], body)
    if protocol == "chat":
        [choice] = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("so hahaha", "repetition")
    else:
        reply = ask(server, protocol, repetition_detection=detection, **cue(LOOP))
        assert reply == Reply(content="so hahaha", is_cut_off=True)


def bodies_of_every_route(text):
    bodies = {path: request_body(protocol, text, max_tokens=1) for protocol, path in PATHS.items()}
    return bodies | {path: {"prompt": text, "max_tokens": 1} for path in ("/v1/completions", "/generate")}


@pytest.mark.parametrize("path", bodies_of_every_route(""))
def test_a_cache_salt_isolates_tenants(server, path):
    body = bodies_of_every_route(f"{path} holds a secret. " * 8)[path]

    def num_hits(**fields):
        before = server.metric("prefix_cache_hits_total")
        server.json(path, body | fields)
        return server.metric("prefix_cache_hits_total") - before

    assert (num_hits(cache_salt="one"), num_hits(), num_hits(cache_salt="two")) == (0, 0, 0)
    assert num_hits(cache_salt="one") > 100


@every_protocol
def test_token_ids_from_a_prefill_server_stand_in_for_the_prompt(server, protocol):
    transfer = {"prompt_token_ids": RECITER.tokenizer.encode(prompt_for(ANSWER))}
    assert ask(server, protocol, kv_transfer_params=transfer) == Reply("Hm", '{"wet": true}')


def test_embeddings_are_padded(server):
    def num_tokens(**fields):
        return server.json("/v1/embeddings", {"input": "abc"} | fields)["usage"]["prompt_tokens"]

    assert (num_tokens(), num_tokens(padding="do_not_pad"), num_tokens(padding="max_length")) == (4, 4, CONTEXT)


def test_responses_include_the_logprobs_of_their_text(server):
    body = request_body("responses", include=["message.output_text.logprobs"], top_logprobs=2, **cue(PROSE))
    events = stream_events(server, PATHS["responses"], body)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    streamed = [entry for event in deltas for entry in event["logprobs"]]
    [whole] = server.json(PATHS["responses"], body)["output"][-1]["content"]
    for entries in (streamed, whole["logprobs"]):
        assert "".join(entry["token"] for entry in entries) == whole["text"] == "It is wet. Very."
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_truncation_keeps_the_bos_and_the_echo_does_not_show_it(server):
    body = {"prompt": "abcdef", "truncate_prompt_tokens": 4, "echo": True, "max_tokens": 0, "return_token_ids": True}
    for side, kept in (("left", "def"), ("right", "abc")):
        [choice] = server.json("/v1/completions", body | {"truncation_side": side})["choices"]
        assert (RECITER.tokenizer.decode(choice["prompt_token_ids"]), choice["text"]) == (BOS + kept, kept)
        [scored] = server.json("/v1/completions", body | {"truncation_side": side, "logprobs": 0})["choices"]
        assert (scored["logprobs"]["tokens"], scored["logprobs"]["text_offset"]) == (list(kept), [0, 1, 2])


@streamed_or_not
@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_text_offsets_index_the_text(server, stream, as_ids, echo):
    prompt = prompt_for(ACCENTS, "Où? <think>")
    body = {"prompt": prompt, "max_tokens": 99, "temperature": 0, "logprobs": 1, "echo": echo}
    body |= {"return_tokens_as_token_ids": as_ids}
    chunks = server.events("/v1/completions", body) if stream else [server.json("/v1/completions", body)]
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(choice["text"] for choice in choices)
    assert text == (prompt if echo else "") + ACCENTS
    expected = RECITER.tokenizer(text, add_special_tokens=echo, return_offsets_mapping=True)["offset_mapping"]
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == [start for start, _ in expected] + [len(text)]


def test_streamed_text_offsets_stay_within_a_text_that_a_stop_string_cuts(server):
    body = {
        "prompt": prompt_for(PROSE, "</think>"),
        "max_tokens": 99,
        "temperature": 0,
        "logprobs": 0,
        "stop": "it wet",
    }
    choices = [chunk["choices"][0] for chunk in server.events("/v1/completions", body)]
    assert "".join(choice["text"] for choice in choices) == "Is "
    assert [offset for choice in choices for offset in choice["logprobs"]["text_offset"]] == [0, 1, 2] + [3] * 6


def test_a_position_holds_its_own_token_first_and_only_the_named_others(server):
    [z] = RECITER.tokenizer.encode("z", add_special_tokens=False)
    body = {"prompt": prompt_for(ANSWER), "max_tokens": 2, "temperature": 0, "logprobs": 5}
    named = server.json("/v1/completions", body | {"logprob_token_ids": [z]})["choices"][0]["logprobs"]
    assert [list(top) for top in named["top_logprobs"]] == [["H", "z"], ["m", "z"]]
    unlikely = server.json("/v1/completions", body | {"allowed_token_ids": [z]})["choices"][0]["logprobs"]
    assert [list(top)[:2] for top in unlikely["top_logprobs"]] == [["z", "H"], ["z", "m"]]
    chat = request_body("chat", max_tokens=1, logprobs=True, top_logprobs=5, logprob_token_ids=[z], **cue(ANSWER))
    [entry] = server.json(PATHS["chat"], chat)["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in entry["top_logprobs"]] == ["H", "z"]


def test_the_keys_that_vllm_sends_as_null_are_present(server):
    absent = {"prompt_logprobs": None, "prompt_token_ids": None}
    assert absent.items() <= server.json("/v1/completions", {"prompt": "Hi"})["choices"][0].items()
    assert absent.items() <= server.events("/v1/completions", {"prompt": "Hi"})[0]["choices"][0].items()
    assert absent.items() <= server.json(PATHS["chat"], request_body("chat")).items()


def test_instructions_and_a_developer_message_share_the_one_system_message(server):
    template = """{% for m in messages %}{% if m.role == 'system' and not loop.first %}
{{- raise_exception('Only one, please.') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"""
    turns = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    body = {"instructions": "Be brief.", "input": turns, "chat_template": template, "return_token_ids": True}
    prompt = RECITER.tokenizer.decode(server.json(PATHS["responses"], body)["prompt_token_ids"])
    assert prompt == "[system]Be brief.\n\nBe kind.[user]Hi"
