"""Every format's parser reads what its models write, however it is cut, and its grammar allows just that."""

import json
import re
from itertools import pairwise

import jsonschema
import llguidance
import pytest
from call_writers import WRITERS
from fuzzing import cases, showing
from reciter import byte_tokenizer
from text.test_call_grammar import grammars  # noqa: F401

from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.formats.reasoning import THINK, ReasoningState, ReasoningTags
from tokenmill.text.formats.reply_formats import HARMONY, REPLY_FORMATS
from tokenmill.text.formats.tool_detection import detect_tool_format
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.parsers.choice import new_parser
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall, merge_parts
from tokenmill.text.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*invalid .*(escape|literal)")  # pytest undoes the reader's filter

OFF = ReasoningState.OFF
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 0, "maximum": 7},
    "hours": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
    "note": {"type": ["string", "null"]},
    "unit": {"enum": ["C", "F"]},
    "wet": {"type": "boolean"},
}
CLOSED = {"type": "object", "additionalProperties": False}
TOOLS = {
    "weather": CLOSED | {"properties": PROPERTIES, "required": ["city"]},
    "clock": {"type": "object"},
    "code": CLOSED | {"properties": {"pin": {"type": "string", "pattern": "^[0-9]{4}$"}}, "required": ["pin"]},
}
WEATHER = {"city": 'é "7" <b>\n(', "days": 3, "hours": [1, 2], "note": None, "unit": "C", "wet": True}
CALLS = [("weather", WEATHER), ("clock", {}), ("weather", {"city": "75001"}), ("clock", {"zone": "a b"})]
NOISE = [*"{}[]()<>\"':,;=\\ \né0", "weather", '{"name":', '"arguments":', "```", "True", "\\ud800", "'''"]
TAG_FORMATS = {each for each in REPLY_FORMATS.values() if isinstance(each, ReasoningTags)}
TAG_FORMATS = sorted(TAG_FORMATS, key=repr)

every_format = pytest.mark.parametrize(("name", "write"), WRITERS, ids=[name for name, _ in WRITERS])


def parse(pieces, tools, state=OFF, reply_format=THINK, schemas=TOOLS):
    parser = new_parser(reply_format, state, tools, schemas)
    return merge_parts([part for piece in pieces for part in parser.feed(piece)] + parser.finish())


def calls_of(parts):
    return [(call.name, json.loads(rest.text)) for call, rest in zip(parts[::2], parts[1::2], strict=True)]


def damaged(rng, text, fragments):
    """Return the text with a few stretches replaced, or cut short."""
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 1, 3, 20, len(text)])
        text = text[:start] + "".join(rng.choices(fragments, k=rng.choice([0, 1, 2, 12]))) + text[end:]
    return text


def cut(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 40])))
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


def check_any_cutting_agrees(rng, text, *settings):
    with showing((text, settings)):
        whole = parse([text], *settings)
        assert parse(cut(rng, text), *settings) == whole
        assert parse(text, *settings) == whole
        calls = [(part, after) for part, after in pairwise([*whole, None]) if isinstance(part, ToolCall)]
        assert [part for part in whole if isinstance(part, ToolArguments)] == [after for _, after in calls]
        assert all(call.name and call.index == rest.index == index for index, (call, rest) in enumerate(calls))
        json.dumps([vars(part) for part in whole], ensure_ascii=False).encode()
    return whole


def test_every_format_has_a_writer():
    described = {each for each in TOOL_FORMATS.values() if each.layouts}
    assert {TOOL_FORMATS[name] for name, _ in WRITERS} == described


@every_format
def test_calls_are_read(name, write):
    tools = TOOL_FORMATS[name]
    text = write(CALLS)
    assert calls_of(parse([text], tools)) == CALLS
    thought, *rest = parse(f"Hm.\n</think>\n\n{text}", tools, ReasoningState.OPEN)
    assert thought == Reasoning("Hm.")
    assert calls_of(rest) == CALLS
    if text.startswith(tools.start_markers):
        content, *rest = parse(f"I look.\n{text}", tools)
        assert content == Content("I look.")
        assert calls_of(rest) == CALLS


@every_format
def test_a_call_ends_the_reasoning_for_stop_strings_too(name, write):
    markers = TOOL_FORMATS[name].start_markers
    text = write(CALLS)
    _, answer = THINK.answer_finder(ReasoningState.OPEN, markers).split(f"Hm {text}")
    assert ("75001" in answer) == text.startswith(markers)


@every_format
def test_any_text_gives_one_result_however_it_is_cut(name, write):
    valid = write(CALLS[:2])
    fragments = NOISE + re.findall(r"<[^<>]*>?", valid) + [*TOOL_FORMATS[name].markers, *THINK.markers]
    for rng in cases(40):
        tools = rng.choice([TOOL_FORMATS[name], TOOL_FORMATS[name].under_grammar()])
        state = rng.choice([OFF, *ReasoningState])
        text = damaged(rng, valid, fragments)
        parts = check_any_cutting_agrees(rng, text, tools, state)
        if state is OFF and not any(isinstance(part, ToolCall) for part in parts):
            assert "".join(part.text for part in parts) == text


@pytest.mark.parametrize("tags", TAG_FORMATS, ids=lambda tags: tags.start)
def test_reasoning_is_set_apart_however_it_is_cut(tags):
    before, after = (tags.answer_markers[0] + "\n", tags.answer_markers[1]) if tags.answer_markers else ("", "")
    for start, end in zip(tags.starts, tags.ends, strict=True):
        valid = f"{start}{tags.label}\nHm, a < b.\n{end}\n{before}Yes.{after}"
        assert parse(valid, None, ReasoningState.OPTIONAL, tags) == [Reasoning("Hm, a < b."), Content("Yes.")]
    for rng in cases(60):
        name, write = rng.choice(WRITERS)
        text = damaged(rng, valid + write(CALLS[1:2]), [*NOISE, *tags.markers * 4])
        check_any_cutting_agrees(rng, text, rng.choice([None, TOOL_FORMATS[name]]), rng.choice([*ReasoningState]), tags)


def test_harmony_gives_one_result_however_it_is_cut():
    valid = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.clock<|message|>{}<|call|>"
    for rng in cases(100):
        text = damaged(rng, valid, [*NOISE, *HARMONY.markers * 3, "final", " to="])
        check_any_cutting_agrees(rng, text, TOOL_FORMATS["openai"], rng.choice([*ReasoningState]), HARMONY)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "pythonic",
            "[weather(city='a\\'),', hours=(1, 2,), wet=true)]",
            {"city": "a'),", "hours": [1, 2], "wet": True},
        ),
        ("pythonic", '[ weather ( city = """a\n"b" """ , ) ]', {"city": 'a\n"b" '}),
        (
            "pythonic",
            "[weather('Oslo', -3, note={'a': [None, null]})]",
            {"city": "Oslo", "days": -3, "note": {"a": [None, None]}},
        ),
        (
            "pythonic",
            "[weather(city=New York, days=1 + 2, note=1e999)]",
            {"city": "New York", "days": "1 + 2", "note": "1e999"},
        ),
        ("pythonic", '[weather(city="7", days="3")]', {"city": "7", "days": 3}),
        ("lfm2", "<|tool_call_start|>[weather(days=3<|tool_call_end|>", {"days": 3}),
        ("xlam", '```json\n[{"name": "weather", "arguments": {"days": 3}}]\n```', {"days": 3}),
        ("xlam", '<tool_call>[{"name": "weather", "arguments": {"days": 3}}]</tool_call>', {"days": 3}),
        ("internlm", '<|action_start|><|plugin|>\n{"name": "weather", "parameters": {"days": 3}}', {"days": 3}),
        (
            "glm47",
            "<tool_call>weather<arg_key>city</arg_key><arg_value>\n</arg_value>a</arg_value>",
            {"city": "\n</arg_value>a"},
        ),
        (
            "kimi_k2",
            '<|tool_calls_section_begin|> <|tool_call_begin|> weather:0 <|tool_call_argument_begin|> {"days": 3}',
            {"days": 3},
        ),
        (
            "deepseek_v32",
            dict(WRITERS)["deepseek_v32"]([("weather", {"note": "null", "a": [1]})]),
            {"note": "null", "a": [1]},
        ),
    ],
)
def test_other_ways_to_write_a_call(name, text, expected):
    assert calls_of(parse(text, TOOL_FORMATS[name])) == [("weather", expected)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "[1, 2] and [print(3)]"),
        ("pythonic", "weather(city) is a function."),
        ("xlam", '[{"name": "Ann"}]'),
        ("xlam", "```json\n[1]\n```"),
        ("phi4_mini_json", "import functools\nfunctools[0]"),
        ("glm47", "Write <tool_call> and a name."),
        ("internlm", "<|action_start|><|interpreter|>\nprint(1)<|action_end|>"),
    ],
)
def test_what_only_looks_like_a_call_is_content(name, text):
    assert parse(text, TOOL_FORMATS[name]) == [Content(text)]


class Bound:
    """The grammar of strict tools in one format."""

    def __init__(self, compiler, name, has_tokens, tools=TOOLS):
        self.format = TOOL_FORMATS[name].under_grammar()
        # A marker that holds another, or is plain words, is no token of any model.
        markers = self.format.markers
        tokens = [each for each in markers if sum(other in each for other in markers) == 1 and each != "functools["]
        self.tokenizer = Tokenizer(byte_tokenizer(special_markers=tokens if has_tokens else ()))
        self.eos = self.tokenizer.hf.eos_token_id
        grammar = compiler.compile(None, OptionalCalls(self.format, tools, allows_several=True), self.tokenizer)
        vocabulary = llguidance.LLTokenizer(self.tokenizer.to_json(), len(self.tokenizer.hf), [self.eos])
        self.start = llguidance.LLMatcher(vocabulary, grammar, log_level=0)

    def accepts(self, text):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def stray_from(self, rng, text):
        """Return a reply that the grammar allows, and that follows the text but for a few tokens. Or None."""
        matcher = self.start.deep_copy()
        script = self.tokenizer.encode(text)
        written = []
        for _ in range(3 * len(script)):
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            while script and not mask[script[0]]:
                script.pop(0)
            if not script and mask[self.eos]:
                return self.tokenizer.decode(written)
            if script and rng.random() > 0.03:
                token_id = script.pop(0)
            else:
                token_id = rng.choice([index for index, bias in enumerate(mask) if bias])
            if token_id == self.eos:
                return self.tokenizer.decode(written)
            matcher.consume_token(token_id)
            written.append(token_id)
        return None


@every_format
@pytest.mark.parametrize("has_tokens", [False, True], ids=["spelt", "tokens"])
def test_the_grammar_binds_what_the_parser_reads(grammars, name, write, has_tokens):  # noqa: F811
    bound = Bound(grammars, name, has_tokens)
    text = write(CALLS)
    assert bound.accepts(text)
    assert calls_of(parse([text], bound.format)) == CALLS
    assert all(map(bound.accepts, ["", "It is wet.", "[1, 2]", '[{"a": 1}]', '{"a": 1}']))
    for arguments in ({"city": "a", "days": 8}, {"days": 1}, {"city": "a", "unit": "K"}, {"city": "a", "b": "c"}):
        assert not bound.accepts(write([("weather", arguments)]))
        assert not bound.accepts(write([("clock", {}), ("weather", arguments)]))
    assert not bound.accepts(write([("code", {"pin": "12"})]))
    for rng in cases(3):
        reply = bound.stray_from(rng, write([CALLS[0], ("code", {"pin": "1234"})])) or ""
        with showing(reply):
            parts = [part for part in parse([reply], bound.format) if not isinstance(part, Content)]
            for tool, arguments in calls_of(parts):
                assert jsonschema.Draft202012Validator(TOOLS[tool]).is_valid(arguments)


@every_format
def test_a_template_that_writes_a_format_shows_it(name, write):
    # These look like another format, or are known by the words with which their templates list the tools.
    shown = {"mimo": "qwen3_coder"} | dict.fromkeys(["llama3_json", "granite", "xlam", "olmo3"])
    shown |= dict.fromkeys(["pythonic", "llama4_pythonic"])
    assert TOOL_FORMATS.get(detect_tool_format(write(CALLS))) is TOOL_FORMATS.get(shown.get(name, name))


def test_kimi_sees_the_names_of_earlier_calls():
    template = """{% for m in messages %}{{ m.content }}{{ m.tool_call_id }};{% for call in m.tool_calls %}
{{- '<|tool_call_begin|>' + call.id + ';' }}{% endfor %}{% endfor %}"""
    calls = [{"id": name[0], "function": {"name": name, "arguments": "{}"}} for name in ("weather", "clock")]
    messages = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Noon ", "tool_call_id": "c"}]
    [text] = ChatTemplates(Tokenizer(byte_tokenizer())).render(messages, Rendering(template, {})).pieces
    assert (
        text == ";<|tool_call_begin|>functions.weather:0;<|tool_call_begin|>functions.clock:1;Noon functions.clock:1;"
    )
    assert calls[0]["id"] == "w"
