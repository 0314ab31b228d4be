"""Whatever the grammar of Qwen's strict tools allows is read as arguments that fit the tool's schema."""

import json

import jsonschema
import llguidance
import pytest
from fuzzing import cases, showing, walk_grammar
from reciter import byte_tokenizer
from text.test_bare_parameters import ARRAY, BOOLEAN, INTEGER, NULL, STRING, call_text, calls_of
from text.test_call_grammar import acceptor, grammars  # noqa: F401

from tokenmill import StructuredOutputsParams
from tokenmill.text.formats.reasoning import ReasoningState
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.parsers.parts import merge_parts
from tokenmill.text.parsers.reply import ReplyParser
from tokenmill.text.tokens.tokenizer import Tokenizer

FORMAT = TOOL_FORMATS["qwen3_coder"].under_grammar()
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"], "additionalProperties": False}
DEFINITIONS = {"point": POINT, "unit": {"type": "string", "enum": ["°C", "°F"]}}
# A parameter's schema, values that fit it, and values that do not.
TAGGED = [
    (STRING, ["", "a\n<b>\n", '"é"', "</function>"], ["a</parameter>b", "\n<parameter=b>\n1"]),
    (STRING | {"minLength": 2}, ["é\n", "a\n<b>\n</function>\n" * 9], ["é", "ab</parameter>b"]),
    (STRING | {"minLength": 16}, ["a" * 16], ["a" * 15]),
    (INTEGER | {"minimum": 1}, [1, 20], [0, "a", 1.5]),
    (BOOLEAN, [True, False], ["yes", 1]),
    ({"const": True}, [], [False]),
    ({"type": ["integer", "null"]}, [1, None], ["a"]),
    ({"anyOf": [STRING, NULL], "default": None}, ["a", None], []),
    ({"anyOf": [STRING | {"minLength": 9}, NULL]}, ["a" * 9, None], ["a"]),
    ({"anyOf": [{"const": "auto"}, INTEGER | {"maximum": 5}]}, ["auto", 5], ["other", 6]),
    ({"enum": ["1", 2, None]}, ["1", 2, None], [3]),
    (ARRAY | {"items": {"$ref": "#/$defs/point"}}, [[], [{"x": 1}, {"x": 2}]], [[{}], "a"]),
    ({"$ref": "#/$defs/unit"}, ["°C"], ["K", '"°C"']),
    ({"anyOf": [{"$ref": "#/$defs/point"}, NULL]}, [{"x": 1}, None], [{"x": "1"}]),
    ({}, ["a", [1]], []),
]
# Bare text could break these, so the arguments are a JSON object.
UNTAGGED = [
    (STRING | {"pattern": "^a+$"}, "aa", "b"),
    (STRING | {"maxLength": 200}, "a" * 200, "a" * 201),
    (STRING | {"format": "date"}, "2024-01-02", "today"),
    ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, "3", 3),
    ({"anyOf": [STRING, {"enum": [1]}]}, "2", 2),
    ({"enum": ["</parameter></function>"]}, "</parameter></function>", "a"),
    ({"allOf": [STRING, {"maxLength": 1}]}, "a", "ab"),
]


def tool_with(schema):
    properties = {"a": schema, "b": INTEGER}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": ["a"], "$defs": DEFINITIONS}


def json_call(arguments):
    return f"<tool_call>\n<function=f>\n{json.dumps(arguments)}\n</function>\n</tool_call>"


def read(text, tool):
    parser = ReplyParser(ReasoningState.OFF, FORMAT, {"f": tool})
    return calls_of(merge_parts(parser.feed(text) + parser.finish()))


@pytest.fixture
def acceptor_of(grammars):  # noqa: F811
    return lambda tool: acceptor(grammars, "qwen3_coder", "markers", tools={"f": tool})


@pytest.mark.parametrize(("schema", "good", "bad"), TAGGED, ids=str)
def test_values_are_bound(acceptor_of, schema, good, bad):
    accepts = acceptor_of(tool := tool_with(schema))
    for value in good:
        text = call_text("f", {"a": value, "b": 1})
        assert accepts(text), value
        assert read(text, tool) == [("f", {"a": value, "b": 1})]
    assert [value for value in bad if accepts(call_text("f", {"a": value}))] == []


@pytest.mark.parametrize(("schema", "good", "bad"), UNTAGGED, ids=str)
def test_what_bare_text_cannot_promise_is_json(acceptor_of, schema, good, bad):
    accepts = acceptor_of(tool := tool_with(schema))
    assert accepts(json_call({"a": good}))
    assert read(json_call({"a": good}), tool) == [("f", {"a": good})]
    assert not accepts(json_call({"a": bad})) and not accepts(call_text("f", {"a": bad}))


def test_keys_are_bound(acceptor_of):
    def accepted(tool):
        accepts = acceptor_of(tool)
        return [keys for keys in ("", "a", "b", "ab", "ac") if accepts(call_text("f", dict.fromkeys(keys, 1)))]

    tool = tool_with(STRING)
    assert accepted(tool) == accepted({"$ref": "#/$defs/all", "$defs": {"all": tool}}) == ["a", "ab"]
    assert accepted(tool | {"additionalProperties": True}) == ["a", "ab", "ac"]
    assert accepted({"type": "object"}) == ["", "a", "b", "ab", "ac"]
    assert accepted({"type": "object", "properties": {}, "additionalProperties": False}) == [""]
    assert not acceptor_of(tool | {"additionalProperties": True})(call_text("f", {"a": 1, "b": "text"}))
    either = acceptor_of({"type": "object", "anyOf": [tool_with(STRING), POINT]})
    assert either(json_call({"x": 1})) and not either(json_call({"b": 1}))


def test_many_references_do_not_make_the_grammar_too_long(acceptor_of):
    properties = {f"p{index}": {"$ref": "#/$defs/point"} for index in range(100)}
    tool = {"type": "object", "properties": properties, "$defs": {"point": POINT | {"description": "a" * 20_000}}}
    assert acceptor_of(tool)(json_call({"p7": {"x": 1}}))


@pytest.mark.parametrize("schema", [case[0] for case in TAGGED + UNTAGGED if "format" not in case[0]], ids=str)
def test_random_walks_through_the_grammar_fit_the_schema(grammars, schema):  # noqa: F811
    tool = tool_with(schema)
    tokenizer = Tokenizer(hf := byte_tokenizer())
    calls = OptionalCalls(FORMAT, {"f": tool}, allows_several=False)
    grammar = grammars.compile(StructuredOutputsParams(choice=["no"]), calls, tokenizer)
    start = llguidance.LLMatcher(llguidance.LLTokenizer(tokenizer.to_json(), len(hf), [hf.eos_token_id]), grammar)
    pieces = ["\n", "</parameter>", "\n</parameter>", "<parameter=b>", "</function>", "</tool_call>", "null", "True"]
    pieces = [tokenizer.encode(piece) for piece in [*pieces, *'"[]{}13a ']]
    for rng in cases(20):
        token_ids = walk_grammar(start, tokenizer.encode("<tool_call>"), pieces, rng)
        with showing(text := hf.decode(token_ids)):
            [(_, arguments)] = read(text, tool)
            jsonschema.validate(arguments, tool)
