"""Reasoning and tool calls in any script, with any kind of space, against plain string operations."""

import json

from fuzzing import cases, damage_value, showing
from text.test_bare_parameters import call_text, calls_of
from text.test_reply_parser import LAYOUTS, MARKERS, NAMES, OFF, OPEN, OPTIONAL, TAGS, parse, write

from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall

LETTERS = [
    *" \n\r\t\x0b\x1c\x85\xa0\u2028\u3000\u200b\ufeff\0",
    *'a<>/"\\{}[]é字👩\ufffd',
    "think",
    "<think>",
    "</think>",
]


def draw_text(rng, pieces=LETTERS):
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


def cut(rng, text):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 2, len(text)])))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def split_reasoning(text, state):
    if state is OFF or (state is OPTIONAL and not text.lstrip().startswith("<think>")):
        return "", text
    thought, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return thought.strip(), answer.lstrip()


def test_reasoning_is_what_partition_finds():
    for rng in cases(2000):
        text = draw_text(rng, [*LETTERS, *["<think>", "</think>", " "] * 4])
        state = rng.choice([OFF, OPEN, OPTIONAL])
        tools = rng.choice(["none", "hermes", "mistral", "llama3_json", "qwen3_coder"])
        thought, answer = split_reasoning(text, state)
        with showing((text, state, tools)):
            assert parse(cut(rng, text), tools, state) == [p for p in (Reasoning(thought), Content(answer)) if p.text]


def test_arguments_keep_every_character():
    for rng in cases(600):
        layout, calls, expected = rng.choice(LAYOUTS), [], [Reasoning("Hm")]
        for index in range(rng.randint(1, 3)):
            value = {draw_text(rng): [draw_text(rng, LETTERS + MARKERS), rng.gauss() * 1e20, None]}
            calls.append((rng.choice(NAMES), json.dumps(value, ensure_ascii=rng.random() < 0.3)))
            expected += [ToolCall(index, calls[-1][0]), ToolArguments(index, calls[-1][1])]
        with showing(text := "Hm</think>" + write(layout, calls)):
            assert parse(cut(rng, text), layout[0], OPEN) == expected


def draw_parameter(rng):
    """Return a schema and a value that fits it."""
    text = draw_text(rng, [*LETTERS, *MARKERS, "<function=time>", "</param", "null", "1"]) * rng.choice([1, 9])
    kind, value = rng.choice(
        [
            ("string", text),
            ("integer", rng.randrange(-(10**40), 10**40) // 10 ** rng.randrange(40)),
            ("number", rng.gauss() * 10 ** rng.randrange(-30, 30)),
            ("boolean", rng.random() < 0.5),
            ("null", None),
            ("array", [text, None, True]),
            ("object", {text: [1.5]}),
        ]
    )
    other = "boolean" if kind == "string" else "string"
    forms = [{"type": kind}, {"type": [other, kind]}, {"oneOf": [{"type": other}, {"type": kind}]}, {"enum": [value]}]
    return rng.choice([*forms, {"$ref": f"#/$defs/{kind}"}]), value, {kind: {"type": kind}}


def draw_tagged_call(rng):
    schema, arguments = {"properties": {}, "$defs": {}}, {}
    for key in rng.sample(["city", "days", 'a "b"', "é\\字"], rng.randrange(4)):
        schema["properties"][key], arguments[key], definitions = draw_parameter(rng)
        schema["$defs"] |= definitions
    return schema, arguments


def test_bare_values_keep_every_character_and_their_type():
    for rng in cases(1000):
        drawn = {name: draw_tagged_call(rng) for name in rng.sample(NAMES, rng.randint(1, 2))}
        schemas = {name: schema for name, (schema, _) in drawn.items()}
        calls = [(name, arguments) for name, (_, arguments) in drawn.items()]
        text = "Hm\n</think>\n\n" + "\n".join(call_text(*call) for call in calls)
        with showing((text, schemas)):
            thought, *parts = parse(cut(rng, text), "qwen3_coder", OPEN, schemas)
            assert thought == Reasoning("Hm") and len(parts) == 2 * len(calls)
            assert repr(calls_of(parts)) == repr(calls)  # as True == 1


def test_damaged_tags_and_schemas_still_give_json_objects_however_they_are_cut():
    for rng in cases(2000):
        schema, arguments = draw_tagged_call(rng)
        schemas = {"weather": rng.choice([schema, {"anyOf": [damage_value(rng, schema)]}])}
        text = call_text("weather", arguments) * 2
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            filling = draw_text(rng, [*TAGS, *MARKERS[:4], *' \n\n"[{1', "NaN"])[: rng.choice([0, 99])]
            text = text[:start] + filling + text[start + rng.choice([0, 1, 13, 999]) :]
        with showing((text, schemas)):
            whole = parse([text], "qwen3_coder", OFF, schemas)
            assert parse(cut(rng, text), "qwen3_coder", OFF, schemas) == whole
            assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole))
