"""Reasoning and tool calls in any script, with any kind of space, against plain string operations."""

import json

from fuzzing import cases, showing
from text.test_reply_parser import LAYOUTS, MARKERS, NAMES, OFF, OPEN, OPTIONAL, parse, write

from tokenmill.text.reply_parser import Content, Reasoning, ToolArguments, ToolCall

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
        state, tools = rng.choice([OFF, OPEN, OPTIONAL]), rng.choice(["none", "hermes", "mistral", "llama3_json"])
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
