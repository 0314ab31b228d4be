"""Qwen's calls hold bare text, which becomes JSON of the types that the tool's schema gives."""

import json
from itertools import pairwise

import pytest
from text.test_reply_parser import BOTH, OFF, OPEN, OPTIONAL, SCHEMAS, WEATHER, parse_both_ways

from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall
from tokenmill.text.parsers.reply import ReplyParser

STRING, INTEGER, NUMBER, BOOLEAN, NULL, ARRAY, OBJECT = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean", "null", "array", "object")
)
DEFINITIONS = {"count": INTEGER, "a/b": {"$ref": "#/$defs/count"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, NULL]}}


def call_text(name, arguments):
    """Write a call as Qwen3.5's template does."""
    text = f"<tool_call>\n<function={name}>\n"
    for key, value in arguments.items():
        written = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        text += f"<parameter={key}>\n{written}\n</parameter>\n"
    return text + "</function>\n</tool_call>"


def calls_of(parts):
    calls = [(call, after) for call, after in pairwise(parts) if isinstance(call, ToolCall)]
    return [(call.name, json.loads(after.text, parse_constant=pytest.fail)) for call, after in calls]


def arguments_of(texts, schema):
    [(_, arguments)] = calls_of(parse_both_ways(call_text("f", texts), "qwen3_coder", OFF, {"f": schema}))
    return arguments


PARIS = call_text("weather", {"city": "Paris", "days": [1, 2]})
TIME = call_text("time", {})


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_xml"])
@pytest.mark.parametrize(
    ("state", "lead"), [(OFF, ""), (OPTIONAL, "\n"), (OPEN, "Hm.\n</think>\n\n"), (OPEN, "Hm.\n\n")]
)
def test_calls_after_reasoning(name, state, lead):
    assert parse_both_ways(f"{lead}{PARIS}\n{TIME}", name, state) == [Reasoning("Hm.")] * ("Hm." in lead) + BOTH


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *((STRING, text, text) for text in ("", "\n", "\n  a\n\n", "42", "null", '"a"', "[1]", '\\n\t"é\0')),
        (INTEGER, " -42 ", -42),
        (INTEGER, "3.0", 3),
        (INTEGER, "1" * 50, int("1" * 50)),
        *((INTEGER, text, text) for text in ("3.5", "007", "true", "null", "", "1 2", "٣", '"1"')),
        pytest.param(INTEGER, "9" * 5000, "9" * 5000, id="endless integer"),
        (NUMBER, "2", 2),
        (NUMBER, "-1.5e3", -1500.0),
        *((NUMBER, text, text) for text in ("NaN", "Infinity", "1e999", "1,5")),
        (BOOLEAN, "true", True),
        (BOOLEAN, "True", True),
        (BOOLEAN, "False", False),
        (BOOLEAN, " " * 30 + "false", False),
        (BOOLEAN, "1", "1"),
        (NULL, "None", None),
        (ARRAY, '[\n  1,\n  "</parameter>"\n]', [1, "</parameter>"]),
        *((ARRAY, text, text) for text in ("[1,", "[NaN]", "{}", "[1] and more")),
        pytest.param(ARRAY, "[" * 20_000, "[" * 20_000, id="endless nesting"),
        (OBJECT, '{"a": {"b": null}}', {"a": {"b": None}}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "float"}, "1.5", 1.5),
        ({"anyOf": [STRING, ARRAY]}, "[1]", [1]),
        ({"anyOf": [STRING, ARRAY]}, "[a](b)", "[a](b)"),
        ({"oneOf": [{"anyOf": [BOOLEAN]}, NUMBER]}, "True", True),
        ({"allOf": [STRING, {"minLength": 1}]}, "1", "1"),
        ({"enum": [1, "2"]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"anyOf": [{"enum": ["None"]}, NULL]}, "None", "None"),
        ({"const": True}, "True", True),
        ({"$ref": "#/$defs/a~1b"}, "5", 5),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "5", 5),
        ({"$ref": "#/$defs/loop"}, "null", None),
        ({"description": "Anything."}, "[1]", [1]),
        ({"description": "Anything."}, "a", "a"),
    ],
)
def test_a_value_has_its_type_or_stays_a_string(schema, text, expected):
    arguments = arguments_of({"a": text}, {"properties": {"a": schema}, "$defs": DEFINITIONS})
    assert repr(arguments) == repr({"a": expected})  # as True == 1


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({}, "1"),
        ({"properties": {"b": INTEGER}}, "1"),
        ({"additionalProperties": INTEGER}, 1),
        ({"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"a": INTEGER}}}}, 1),
        ({"type": "object", "anyOf": [{"properties": {"b": STRING}}, {"properties": {"a": INTEGER}}]}, 1),
    ],
)
def test_where_a_parameter_is_declared(schema, expected):
    assert arguments_of({"a": "1"}, schema) == {"a": expected}


@pytest.mark.parametrize(
    "text",
    [
        "<a>\n</parameter>\n</a>",
        "a</parameter>",
        "<function>\n</function>\nmore",
        "<tool_call>a</tool_call></think>",
        "\n<parameter=other>\n<parameter=city>\nUse <parameter=days>",
    ],
)
def test_a_value_may_hold_tags(text):
    assert arguments_of({"city": text, "days": "[]"}, SCHEMAS["weather"]) == {"city": text, "days": []}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me look.\n\n{PARIS}\nDone.", [Content("Let me look."), *WEATHER, Content("\n\nDone.")]),
        (PARIS.replace("\n", ""), WEATHER),
        (PARIS.replace("</parameter>\n", ""), WEATHER),
        (PARIS.replace("</function>\n", ""), WEATHER),
        (PARIS.removesuffix("</tool_call>") + TIME, BOTH),
        (PARIS.removesuffix("</function>\n</tool_call>") + TIME, BOTH),
        (PARIS.removesuffix("</tool_call>") + TIME.removeprefix("<tool_call>"), BOTH),
        (PARIS[: PARIS.index("ris")], [WEATHER[0], ToolArguments(0, '{"city": "Pa"}')]),
        (call_text("other", {"a": 1}), [ToolCall(0, "other"), ToolArguments(0, '{"a": "1"}')]),
    ],
)
def test_calls_among_content_and_mistakes(text, expected):
    assert parse_both_ways(text, "qwen3_coder") == expected


@pytest.mark.parametrize("schema", [STRING, {"anyOf": [STRING, NULL]}, {"type": ["array", "string"]}, {}])
def test_a_long_string_streams(schema):
    parser = ReplyParser(OFF, TOOL_FORMATS["qwen3_coder"], {"f": {"properties": {"a": schema}}})
    start = "None of this is held back for very long"
    sent = parser.feed(f"<tool_call>\n<function=f>\n<parameter=a>\n{start}")
    assert sent == [ToolCall(0, "f"), ToolArguments(0, f'{{"a": "{start}')]
    fragments = [parser.feed(piece) for piece in (' "b"\n', "<", "c\n</parameter>\n", "</function>")]
    assert [[part.text for part in parts] for parts in fragments] == [[' \\"b\\"'], [], ["\\n<c"], ['"}']]
