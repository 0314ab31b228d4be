"""MiniMax M3's nested elements get their types from the tool's schema, and its grammar keeps them to it."""

import json

import jsonschema
import pytest
from call_writers import WRITERS
from fuzzing import cases, showing
from text.test_call_grammar import grammars  # noqa: F401
from text.test_tool_formats import CLOSED, NOISE, OFF, Bound, calls_of, check_any_cutting_agrees, damaged, parse

from tokenmill.text.formats.reasoning import THINK
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.parsers.choice import new_parser
from tokenmill.text.parsers.parts import Content

NAMESPACE = "]<]minimax[>["
FORMAT = TOOL_FORMATS["minimax_m3"]
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
POINT = CLOSED | {"properties": {"x": INTEGER, "label": STRING}, "required": ["x"]}
TREE = CLOSED | {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
POINTS = {"type": "array", "items": {"$ref": "#/$defs/point"}}
# A parameter's schema, values that fit it, and values that do not.
NESTED = [
    (STRING, ["", " <a>1</a>\n", "]<]"], []),
    (POINTS, [[], [{"x": 1, "label": "2"}, {"x": 3}]], [[{}], [{"x": "a"}], {"x": 1}]),
    ({"anyOf": [POINT, {"type": "null"}]}, [{"x": 1}, None], [{}, 1]),
    ({"type": ["array", "null"], "items": STRING, "minItems": 1, "maxItems": 2}, [["1", ""], None], [[], ["a"] * 3]),
    ({"type": "array", "items": {"type": "array", "items": INTEGER}}, [[[1, 2], []]], [[1]]),
    ({"type": "object", "additionalProperties": POINT}, [{}, {"item": {"x": 1}, "a": {"x": 2}}], [{"b": 1}]),
    (CLOSED | {"properties": {"a": INTEGER, "invoke": STRING}}, [{"a": 1, "invoke": "2"}], [{"c": 1}]),
    ({"type": "object"}, [{}, {"b": ["c", {"d": "e"}]}], ["text"]),
    ({}, [1, "a", ["b"], {"c": "d"}], []),
]
# Elements could break these, so the arguments are a JSON object.
UNNESTED = [
    ({"$ref": "#/$defs/tree"}, {"kids": [{"kids": []}]}, {"kids": [1]}),
    ({"anyOf": [STRING, POINTS]}, [], 1),
    (CLOSED | {"properties": {"/a": INTEGER}}, {"/a": 1}, {"/a": "b"}),
]


def tools_with(schema):
    properties = {"a": schema, "b": INTEGER}
    return {"f": CLOSED | {"properties": properties, "required": ["a", "b"], "$defs": {"point": POINT, "tree": TREE}}}


def written(value):
    return dict(WRITERS)["minimax_m3"]([("f", {"a": value, "b": 1})])


def call_with(body):
    return f'<tool_call>\n<invoke name="f">{body}</invoke>\n</tool_call>'.replace("<", f"{NAMESPACE}<")


@pytest.mark.parametrize("has_tokens", [False, True], ids=["spelt", "tokens"])
@pytest.mark.parametrize(("schema", "good", "bad"), NESTED, ids=str)
def test_nested_values_are_read_and_bound(grammars, schema, good, bad, has_tokens):  # noqa: F811
    tools = tools_with(schema)
    bound = Bound(grammars, "minimax_m3", has_tokens, tools)
    for value in good:
        assert bound.accepts(written(value)), value
        for each in (FORMAT, bound.format):
            assert calls_of(parse(written(value), each, schemas=tools)) == [("f", {"a": value, "b": 1})]
    assert [value for value in bad if bound.accepts(written(value))] == []
    for rng in cases(3):
        with showing(reply := bound.stray_from(rng, written(rng.choice(good))) or ""):
            parts = [part for part in parse([reply], bound.format, schemas=tools) if not isinstance(part, Content)]
            for _, arguments in calls_of(parts):
                assert jsonschema.Draft202012Validator(tools["f"]).is_valid(arguments)


@pytest.mark.parametrize(("schema", "good", "bad"), UNNESTED, ids=str)
def test_what_elements_cannot_promise_is_json(grammars, schema, good, bad):  # noqa: F811
    tools = tools_with(schema)
    bound = Bound(grammars, "minimax_m3", True, tools)
    text = call_with(json.dumps({"a": good, "b": 1}))
    assert bound.accepts(text)
    assert calls_of(parse(text, bound.format, schemas=tools)) == [("f", {"a": good, "b": 1})]
    assert not bound.accepts(call_with(json.dumps({"a": bad, "b": 1})))


@pytest.mark.parametrize(
    ("schema", "body", "expected"),
    [
        (POINTS, "\n<a>\n <point>\n  <x>1</x>\n </point>\n</a>\n", [{"x": 1}]),
        (POINTS, '<a>[{"x": 1}]</a>', [{"x": 1}]),
        (POINTS, "<a><item><x>1</a>", [{"x": 1}]),
        (POINT, "<a><x>1", {"x": 1}),
        (POINT, "<a><x>1</y></a>", {"x": 1}),
        (POINT, "<a><x>1</x><x>2</x>and</a>", {"x": [1, 2], "$text": "and"}),
        ({"type": "array", "items": {"type": ["integer", "null"]}}, "<a><item></item></a>", [None]),
        ({"type": "array", "prefixItems": [STRING], "items": INTEGER}, "<a><i>1</i><i>2</i></a>", ["1", 2]),
    ],
)
def test_other_ways_to_write_a_value(schema, body, expected):
    assert calls_of(parse(call_with(body), FORMAT, schemas=tools_with(schema))) == [("f", {"a": expected})]


@pytest.mark.parametrize("name", ["'f'", "f"])
def test_a_name_needs_no_double_quotes(name):
    assert calls_of(parse(call_with("").replace('"f"', name), FORMAT)) == [("f", {})]


def test_a_string_is_sent_while_it_is_written():
    text = written("Dear Ann")
    parts = new_parser(THINK, OFF, FORMAT, tools_with(STRING)).feed(text[: text.index("Ann")])
    assert parts[-1].text == '{"a": "Dear '


def test_endless_nesting_still_gives_an_object():
    [(_, arguments)] = calls_of(parse([call_with("<a>" * 2000)], FORMAT))
    assert list(arguments) == ["a"]


def test_damaged_elements_give_one_object_however_they_are_cut():
    valid = written([{"x": 1, "label": "a"}, {"b": [[], "c"]}])
    fragments = (
        NOISE + [NAMESPACE + tag for tag in ("", "<", "</", "<a>", "</a>", "<item>", "</item>", "</invoke>")] * 4
    )
    for rng in cases(100):
        parts = check_any_cutting_agrees(rng, damaged(rng, valid, fragments), FORMAT, OFF, THINK, tools_with(POINTS))
        calls = calls_of([part for part in parts if not isinstance(part, Content)])
        assert all(isinstance(arguments, dict) for _, arguments in calls)
