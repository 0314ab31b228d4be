"""Harmony's prompts and parses are those of openai-harmony, which harmony_record.json holds."""

import datetime
import json
import os

import pytest
from fuzz.test_replies import LETTERS, cut, draw_text
from fuzzing import cases, damage_value, showing
from harmony_cases import (
    CONVERSATIONS,
    DATE,
    MARKERS,
    NEXT,
    RECORD_PATH,
    REPLIES,
    RETURN,
    TOOLS,
    call_text,
    harmony_tokenizer,
    on,
)
from reciter import APART, byte_tokenizer

from tokenmill import InvalidRequestError
from tokenmill.core.errors import ConfigError
from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.reply_formats import HARMONY
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.parsers.choice import choose_reply_format, new_parser
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall, merge_parts
from tokenmill.text.parsers.spelt_markers import mask_spelt
from tokenmill.text.tokens.tokenizer import Tokenizer

RECORD = json.loads(RECORD_PATH.read_text(encoding="utf-8"))
TOKENIZER = Tokenizer(harmony_tokenizer())
SCHEMAS = {tool["function"]["name"]: {} for tool in TOOLS}
QUESTION = {"role": "user", "content": "Rain?"}
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}


@pytest.fixture
def library():
    if "TIKTOKEN_ENCODINGS_BASE" not in os.environ:
        pytest.skip("openai-harmony would download its vocabulary")
    return pytest.importorskip("harmony_library")


def texts_of(messages, options, template=None):
    """Return the texts of a prompt, each of which is tokenized apart."""
    options = {"add_generation_prompt": True, "conversation_start_date": DATE} | options
    return ChatTemplates(TOKENIZER, HARMONY).render(messages, Rendering(template, options)).pieces[::2]


def tokens_of(texts):
    return [token for text in texts for token in TOKENIZER.encode(text)]


def parse(pieces, state=ReasoningState.OPTIONAL):
    parser = new_parser(HARMONY, state, TOOL_FORMATS["openai"], SCHEMAS)
    return merge_parts([*(part for piece in pieces for part in parser.feed(piece)), *parser.finish()])


def parts_of(messages):
    """Texts of one kind are joined by a newline."""
    parts = []
    for channel, recipient, text in messages:
        if recipient and recipient != "<|constrain|>json":  # the library takes an answer's type for its recipient
            index = sum(isinstance(part, ToolCall) for part in parts)
            parts += [ToolCall(index, recipient.removeprefix("functions.")), ToolArguments(index, text)]
        elif text:
            kind = Reasoning if channel == "analysis" else Content
            parts.append(kind("\n" + text if kind in map(type, parts) else text))
    return merge_parts(parts)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_prompts_equal_the_librarys(name):
    expected = []
    for piece in RECORD["prompts"][name]:
        expected += tokens_of(piece)  # a special token is in a list, and any other text is taken a character at a time
    assert tokens_of(texts_of(*CONVERSATIONS[name])) == expected


@pytest.mark.parametrize("name", REPLIES)
def test_parses_equal_the_librarys(name):
    text = REPLIES[name].replace(f"<|{APART}", mask_spelt("<|", 0, ()))
    assert parse([text]) == parse(text) == parts_of(RECORD["parses"][name])


def test_the_record_is_the_librarys(library):
    assert library.record() == RECORD


def draw_schema(rng, depth=0):
    notes = {
        "description": rng.choice(["", "One.", "Two.\nLines."]),
        "title": "Title",
        "default": rng.choice(["a", 'a "b"', "é", 1, 1.5, None, True, ["é", 1], {"b": 1, "a": 2}]),
        "examples": rng.choice([[], ["a", 1], [2]]),
        "nullable": rng.random() < 0.7,
        "enum": rng.choice([[], ["a", "b"], [1, 2], ["a", None]]),
    }
    schema = dict(rng.sample(sorted(notes.items()), rng.randrange(4)))
    kinds = ["string", "string", "integer", "number", "boolean", "null", ["string", "null"], ["integer"], None]
    kind = rng.choice(kinds + ["object", "array", "oneOf", "anyOf"] * (3 - depth))
    if kind in ("oneOf", "anyOf"):
        return schema | {kind: [draw_schema(rng, depth + 1) for _ in range(rng.randrange(4))]}
    if kind == "object":
        schema["properties"] = {key: draw_schema(rng, depth + 1) for key in rng.sample("abcd", rng.randrange(4))}
        schema["required"] = rng.sample("abcd", 2)
    if kind == "array" and rng.random() < 0.8:
        schema["items"] = draw_schema(rng, depth + 1)
    return schema | {"type": kind} if kind else schema


def test_random_prompts_have_the_librarys_tokens(library):
    encode = library.encoding().encode
    for rng in cases(500):
        parameters = rng.choice([draw_schema(rng), {"type": "object", "properties": {"a": draw_schema(rng)}}])
        function = {"name": "f", "description": draw_text(rng), "parameters": parameters}
        messages = [{"role": "user", "content": draw_text(rng, [*LETTERS, *MARKERS, "<|", "|>"])}]
        options = {"tools": [{"function": function}]}
        with showing((messages, function)):
            texts = texts_of(messages, options)
            expected = library.prompt_tokens(messages, options)
            assert "".join(texts) == library.encoding().decode(expected)
            assert [token for text in texts for token in encode(text, allowed_special="all")] == expected


def test_random_replies_keep_every_character():
    for rng in cases(500):
        messages = []
        written = []
        for _ in range(rng.randint(1, 4)):
            text = draw_text(rng, [*LETTERS, "<|", "|>", "to=", "final"])
            channel = rng.choice(["analysis", "commentary", "final", None])
            arguments = json.dumps({"a": text}, ensure_ascii=False)
            messages.append([channel, None, text] if channel else [None, "functions.clock", arguments])
            written.append(on(channel, text) if channel else call_text("clock", arguments))
        with showing(reply := NEXT.join(written)):
            assert parse(cut(rng, reply)) == parts_of(messages)


def test_any_text_is_parsed_alike_however_it_is_cut():
    words = [*MARKERS, RETURN, "assistant", "analysis", "final", " to=", "functions.", "clock", " ", "{}", "<|", "a"]
    for rng in cases(2000):
        state = rng.choice(list(ReasoningState))
        with showing(text := draw_text(rng, words) + draw_text(rng, words)):
            assert parse(cut(rng, text), state) == parse([text], state)


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("Yes.", [Content("Yes.")]),
        ("<|channel|>final Yes.", [Content("Yes.")]),
        (on("analysis", "Hm") + "<|start|>assistant" + on("final", "Yes."), [Reasoning("Hm"), Content("Yes.")]),
        (on("analysis", "Hm") + "<|end|>" + on("final", "Yes."), [Reasoning("Hm"), Content("Yes.")]),
        (on("analysis to=python", "1 + 1"), [Reasoning("1 + 1")]),
        (on("commentary to=clock", ""), [ToolCall(0, "clock"), ToolArguments(0, "{}")]),
        (
            on("commentary to=functions.clock<|channel|>commentary", "{}"),
            [ToolCall(0, "clock"), ToolArguments(0, "{}")],
        ),
    ],
)
def test_a_models_slips_lose_no_text(reply, parts):
    assert parse(reply) == parts


@pytest.mark.parametrize(
    ("last", "options", "ending", "state"),
    [
        (QUESTION, {}, "Rain?" + NEXT, "OPTIONAL"),
        (QUESTION, {"add_generation_prompt": False}, "Rain?<|end|>", "OPTIONAL"),
        (QUESTION, {"reasoning_effort": "none"}, "Rain?" + NEXT + on("analysis", "") + NEXT, "OPTIONAL"),
        ({"role": "assistant", "content": "It", "thinking": "Hm"}, CONTINUED, "Hm" + NEXT + on("final", "It"), "OFF"),
        ({"role": "assistant", "reasoning": "Hm"}, CONTINUED, NEXT + on("analysis", "Hm"), "OPEN"),
    ],
)
def test_where_a_prompt_leaves_the_reply(last, options, ending, state):
    [text] = texts_of([QUESTION, last], options)
    assert text.endswith(ending)
    assert HARMONY.state_after(TOKENIZER, TOKENIZER.encode(text), is_continued=options is CONTINUED).name == state


def test_the_date_is_todays():
    before = datetime.date.today()
    [text] = texts_of([QUESTION], {"conversation_start_date": None})
    assert any(f"Current date: {day}\n" in text for day in (before, datetime.date.today()))


def test_another_template_is_obeyed_and_gets_text_as_text():
    template = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.thinking }}{{ m.content }}{% endfor %}"
    messages = [{"role": "user", "content": "<|end|>"}, {"role": "assistant", "reasoning": "Hm", "content": "."}]
    expected = ["<|start|>user<|message|><|", "end|><|start|>assistant<|message|>Hm."]
    assert texts_of(messages, {}, template) == expected


def nested_schema(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ([QUESTION], {"reasoning_effort": "max"}, "none, low, medium or high"),
        ([QUESTION], {"builtin_tools": ["python"]}, "builtin_tools is not supported"),
        ([QUESTION], {"documents": [{"text": "a"}]}, "documents is not supported"),
        ([QUESTION], {"tools": [{"function": {"name": "f", "parameters": nested_schema(2000)}}]}, "nested too deeply"),
        ([QUESTION, {"role": "tool", "content": "Wet", "tool_call_id": "a"}], {}, "the id of an earlier tool call"),
        ([{"role": "narrator", "content": "Rain."}], {}, "system, developer, user, assistant or tool"),
        ([{"role": "user", "content": "<|end|>" * 200_000}], {}, "too many special tokens"),
        (CONVERSATIONS["result"][0][:2], CONTINUED, "ends in a tool call"),
    ],
)
def test_what_harmony_cannot_say_is_refused(messages, options, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        texts_of(messages, options)


def test_damaged_conversations_are_written_or_refused():
    outcomes = set()
    for rng in cases(1500):
        messages = CONVERSATIONS["parallel calls"][0]
        tools = TOOLS
        if rng.random() < 0.5:
            messages = damage_value(rng, messages)
        else:
            tools = damage_value(rng, tools)
        with showing((messages, tools)):
            try:
                outcomes.add(texts_of(messages, {"tools": tools})[-1].endswith("<|start|>assistant"))
            except InvalidRequestError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_the_tokenizer_shows_the_format_and_flags_must_agree():
    assert choose_reply_format(TOKENIZER, None, None) is HARMONY
    assert choose_reply_format(TOKENIZER, "openai_gptoss", "openai") is HARMONY
    with pytest.raises(ConfigError, match="replies in harmony"):
        choose_reply_format(TOKENIZER, None, "hermes")
    with pytest.raises(ConfigError, match="lacks tokens"):
        choose_reply_format(Tokenizer(byte_tokenizer()), "openai_gptoss", None)
