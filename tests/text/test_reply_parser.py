"""A reply splits into the same reasoning, content and tool calls, however its text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.text.formats.reasoning import ReasoningState, reasoning_state
from tokenmill.text.formats.tool_detection import detect_tool_format
from tokenmill.text.formats.tool_formats import REQUIRED, TOOL_FORMATS, named
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall, merge_parts
from tokenmill.text.parsers.reply import ReplyParser

OFF, OPEN, OPTIONAL = ReasoningState.OFF, ReasoningState.OPEN, ReasoningState.OPTIONAL
# test_tool_formats.py has the others.
FORMAT_NAMES = (
    "qwen3_xml",
    "hermes",
    "llama3_json",
    "llama4_json",
    "mistral",
    "deepseek_v3",
    "deepseek_v31",
    "qwen3_coder",
    "gemma4",
)
OWN_FORMATS = {name: TOOL_FORMATS[name] for name in FORMAT_NAMES}
FORMATS = OWN_FORMATS | {"required": REQUIRED, "named": named("weather"), "none": None}
NAMES = ("weather", "time")
SCHEMAS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": ["array", "string"]}}}, "time": {}}
CALLS, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
PARIS = '{"city": "Paris", "days": [1, 2]}'
WEATHER = [ToolCall(0, "weather"), ToolArguments(0, PARIS)]
BOTH = [*WEATHER, ToolCall(1, "time"), ToolArguments(1, "{}")]
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {PARIS}}}'

# Per format: the text before the calls, one call, the text between two, and the text after.
LAYOUTS = [
    ("hermes", "", '<tool_call>\n{"name": "NAME", "arguments": VALUE}\n</tool_call>', "\n", "\n"),
    ("hermes", "", '<tool_call>{"arguments":VALUE,"name":"NAME"}</tool_call>', "", ""),
    ("llama3_json", "", '{"name": "NAME", "parameters": VALUE}', "; ", ""),
    ("llama3_json", "<|python_tag|>", '{"type": "function", "name": "NAME", "arguments": VALUE}', ";", ";"),
    ("llama4_json", "<|python_start|>", '{"name": "NAME", "parameters": VALUE}', "\n", "<|python_end|>"),
    ("mistral", "[TOOL_CALLS] [", '{"name": "NAME", "arguments": VALUE, "id": "a1b2c3d4e"}', ", ", "]"),
    ("mistral", "", "[TOOL_CALLS]NAME[ARGS]VALUE", "", ""),
    ("mistral", "", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]VALUE", "", ""),
    ("mistral", "", "[TOOL_CALLS]NAMEVALUE", "", ""),
    ("deepseek_v3", CALLS, f"{CALL}function{SEP}NAME\n```json\nVALUE\n```{CALL_END}", "\n", CALLS_END),
    ("deepseek_v31", CALLS, f"{CALL}NAME{SEP}VALUE{CALL_END}", "", CALLS_END),
    ("required", "[ ", '{"name": "NAME", "parameters": VALUE}', ",\n", " ]"),
]
MARKERS = sorted({marker for tools in OWN_FORMATS.values() for marker in tools.markers} | {"<think>", "</think>"})
TAGS = ["<function=time>", "</function>", "<parameter=city>", "<parameter=days>", "<parameter=", "</parameter>", ">"]
FRAGMENTS = st.sampled_from(
    [
        *MARKERS,
        *(marker[:4] for marker in MARKERS),
        *'{}[]":,;\\ \né',
        *('{"name":', '"weather"', '"arguments":', '{"name": "time"', "function", "time", "```json", "```", "null"),
        *TAGS,
    ]
)
SOUPS = st.lists(FRAGMENTS, max_size=20).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.lists(FRAGMENTS, max_size=3).map("".join),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(FRAGMENTS, values, max_size=3),
    max_leaves=5,
)


def write(layout, calls):
    _, before, call, between, after = layout
    return before + between.join(call.replace("NAME", name).replace("VALUE", value) for name, value in calls) + after


def parse(pieces, tools="none", state=OFF, schemas=SCHEMAS):
    parser = ReplyParser(state, FORMATS[tools], schemas)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    assert all(part.name if isinstance(part, ToolCall) else part.text for part in parts)
    assert parser.finish() == []
    merged = merge_parts(parts)
    calls = [(part, after) for part, after in pairwise([*merged, None]) if isinstance(part, ToolCall)]
    assert [part for part in merged if isinstance(part, ToolArguments)] == [after for _, after in calls]
    assert all(call.index == arguments.index == index for index, (call, arguments) in enumerate(calls))
    return merged


def parse_both_ways(text, tools="none", state=OFF, schemas=SCHEMAS):
    whole = parse([text], tools, state, schemas)
    assert parse(text, tools, state, schemas) == whole
    return whole


@pytest.mark.parametrize(
    ("state", "text", "expected"),
    [
        (OFF, " <think>a</think> b\n", [Content(" <think>a</think> b\n")]),
        (OPEN, "So 1 < 2.\n\nYes.\n</think>\n\nIt is. ", [Reasoning("So 1 < 2.\n\nYes."), Content("It is. ")]),
        (OPEN, "\n<think>\na</think>b</think>", [Reasoning("a"), Content("b</think>")]),
        (OPEN, "cut off </thi", [Reasoning("cut off </thi")]),
        (OPEN, "I could use <tool_call> tags.</think>", [Reasoning("I could use <tool_call> tags.")]),
        (OPTIONAL, "\n<think>\n\n</think>\n\nHi", [Content("Hi")]),
        (OPTIONAL, "<think> cut off\n", [Reasoning("cut off")]),
        (OPTIONAL, "\n a <think>b</think>", [Content("\n a <think>b</think>")]),
        (OPTIONAL, " <thin", [Content(" <thin")]),
        (OPTIONAL, " \n", [Content(" \n")]),
        (OPTIONAL, "", []),
    ],
)
@pytest.mark.parametrize("tools", ["none", "hermes", "llama3_json", "qwen3_coder"])
def test_reasoning(state, text, expected, tools):
    assert parse_both_ways(text, tools, state) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("state", "lead"), [(OFF, ""), (OPTIONAL, "\n"), (OPTIONAL, "<think>\nHm.\n</think>\n\n"), (OPEN, "Hm.</think>")]
)
def test_calls_in_every_format(layout, state, lead):
    text = lead + write(layout, [("weather", PARIS), ("time", "{}")])
    assert parse_both_ways(text, layout[0], state) == [Reasoning("Hm.")] * ("Hm." in lead) + BOTH


@pytest.mark.parametrize(
    ("tools", "text", "expected"),
    [
        ("hermes", f"Let me look.\n\n{HERMES}\n", [Content("Let me look."), *WEATHER]),
        ("hermes", f"One.\n{HERMES}\nTwo.", [Content("One."), *WEATHER, Content("\nTwo.")]),
        ("hermes", f"One.{HERMES} Two.", [Content("One."), *WEATHER, Content(" Two.")]),
        ("hermes", f'{HERMES}<tool_call>{{"name": "time"}}</tool_call>', BOTH),
        ("hermes", f"Use <tool_call> so: {HERMES}", [Content("Use <tool_call> so:"), *WEATHER]),
        ("hermes", HERMES.replace("}}", "}"), WEATHER),
        ("hermes", HERMES.replace("}}", "}}}"), WEATHER),
        ("hermes", HERMES.removesuffix("</tool_call>"), WEATHER),
        ("hermes", HERMES.replace("]}}\n", ""), [WEATHER[0], ToolArguments(0, PARIS[:-2])]),
        ("hermes", HERMES[: HERMES.index("ris")], [WEATHER[0], ToolArguments(0, '{"city": "Pa')]),
        ("llama3_json", f'{LLAMA}; {{"name": "Ann"}}', [*WEATHER, Content('{"name": "Ann"}')]),
        ("llama3_json", f"Sure. <|python_tag|>{LLAMA}", [Content("Sure."), *WEATHER]),
        ("mistral", f"Sure.[TOOL_CALLS][{LLAMA}]\n\nDone.", [Content("Sure."), *WEATHER, Content("\n\nDone.")]),
        ("deepseek_v31", f"{CALLS}{CALL}weather{SEP}{PARIS}{CALL_END}{CALL}time{SEP}{CALL_END}{CALLS_END}", BOTH),
        ("named", f"\n{PARIS}", WEATHER),
        ("named", "", [WEATHER[0], ToolArguments(0, "{}")]),
    ],
)
def test_calls_among_content_and_mistakes(tools, text, expected):
    assert parse_both_ways(text, tools) == expected


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", "  a < b, <tool_ca"),
        ("hermes", "<tool_call>\nweather(city)\n</tool_call>\n"),
        ("hermes", '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "wea'),
        ("llama3_json", ' {"name": "Ann", "parameters": {}}\n'),
        ("llama3_json", f'{{"example": {LLAMA}}}'),
        ("llama3_json", '<|python_tag|>brave_search.call(query="a")'),
        ("mistral", "[TOOL_CALLS] is a marker [1]"),
        ("mistral", "[TOOL_CALLS]wea"),
        ("deepseek_v3", f"{CALLS}{CALL}function{SEP}wea"),
        ("qwen3_coder", "<tool_call>\n<function=wea"),
        ("qwen3_coder", "<tool_call>\n<function=>\n</function>\n</tool_call>"),
        ("qwen3_coder", "Write <function=weather> after <tool_call>, then </tool_call>."),
        ("required", '[{"na'),
    ],
)
def test_what_is_not_a_call_stays_content(tools, text):
    assert parse_both_ways(text, tools) == [Content(text)]


def test_reasoning_that_is_cut_off_makes_no_named_call():
    assert parse_both_ways("Hm", "named", OPEN) == [Reasoning("Hm")]


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout[2].find("NAME") < layout[2].find("VALUE")])
def test_arguments_stream(layout):
    text = write(layout, [("weather", PARIS)])
    parser = ReplyParser(OPTIONAL, FORMATS[layout[0]], SCHEMAS)
    assert parser.feed(text[: text.index("ris")]) == [WEATHER[0], ToolArguments(0, '{"city": "Pa')]
    assert parser.feed("ri") == [ToolArguments(0, "ri")]


def test_text_is_held_only_while_it_could_be_a_call():
    parser = ReplyParser(OPTIONAL, FORMATS["hermes"])
    assert [parser.feed(piece) for piece in ("a<to", "ol", "s")] == [[Content("a")], [], [Content("<tools")]]
    assert ReplyParser(OFF, FORMATS["llama3_json"], SCHEMAS).feed('{"city": "Pa') == [Content('{"city": "Pa')]


def test_deep_nesting():
    arguments = '{"a":' + "[" * 5000 + "]" * 5000 + "}"
    assert parse([write(LAYOUTS[0], [("time", arguments)])], "hermes")[1] == ToolArguments(0, arguments)


@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.tuples(st.sampled_from(NAMES), st.dictionaries(FRAGMENTS, VALUES, max_size=3)), min_size=1, max_size=3),
    st.sampled_from([None, 2]),
)
def test_generated_calls_round_trip(layout, calls, indent):
    text = write(layout, [(name, json.dumps(value, indent=indent, ensure_ascii=False)) for name, value in calls])
    parts = parse_both_ways(text, layout[0])
    assert [(call.name, json.loads(rest.text)) for call, rest in zip(parts[::2], parts[1::2], strict=True)] == calls


@pytest.mark.parametrize("layout", [*LAYOUTS, ("named", "", "VALUE", "", ""), ("none", "", "NAME", "", "")])
@given(st.sampled_from(ReasoningState), SOUPS, SOUPS, st.data())
def test_damaged_replies_agree_between_cuttings(layout, state, lead, filling, data):
    text = write(layout, [("weather", PARIS), ("time", "{}")])
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(text))] * 2)))
    text = lead + text[:start] + filling + text[end:]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[left:right] for left, right in pairwise([0, *cuts, len(text)])]
    assert parse(pieces, layout[0], state) == parse_both_ways(text, layout[0], state)


@pytest.mark.parametrize("tools", FORMATS)
@given(SOUPS)
def test_a_reply_without_calls_is_kept_exactly(tools, text):
    parts = parse_both_ways(text, tools)
    if not any(isinstance(part, ToolCall) for part in parts):
        assert "".join(part.text for part in parts) == text


@pytest.mark.parametrize(
    ("tail", "expected"),
    [("assistant\n<think>\n", OPEN), ("<think>\n\n</think>\n\n", OFF), ("</think>a\nassistant\n", OPTIONAL)],
)
def test_reasoning_state(tail, expected):
    assert reasoning_state(tail) is expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (r'{{ "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args>}\n</tool_call>" }}', "hermes"),
        ("""{{ '<tool_call>\n<function=' + call.name + '>' }} {"name": """, None),
        ("{{ '<tool_call>\n<function=' + call.name + '>\n<parameter=' + key }}", "qwen3_coder"),
        ("{{ '<seed:tool_call>\n<function=' + call.name + '>\n<parameter=' + key }}", "seed_oss"),
        ("{{ '<tool_call>' + call.name }}<arg_key>{{ key }}</arg_key>", "glm47"),
        ('<|start_header_id|>Respond in the format {"name": function name, "parameters": dictionary}', "llama3_json"),
        ("""<|header_start|>{{ '{"name": "' + call.name + '", "parameters": ' }}""", "llama4_json"),
        ("<|start_header_id|>{{ message.role }}<|end_header_id|>", None),
        ("{{ '[TOOL_CALLS]' + call.name + '[ARGS]' }}", "mistral"),
        (f"{CALLS}{CALL}function{SEP}NAME\n```json\n", "deepseek_v3"),
        (f"{CALLS}{CALL}NAME{SEP}", "deepseek_v31"),
        ("<|im_start|>{{ message.role }}", None),
    ],
)
def test_detect_tool_format(template, expected):
    assert detect_tool_format(template) == expected
