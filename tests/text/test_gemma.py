"""Gemma 4's replies are parsed as transformers parses them, its grammars bind calls, and messages stay text."""

import json
from types import SimpleNamespace

import jsonschema
import llguidance
import pytest
from fuzz.test_replies import LETTERS, cut, draw_text
from fuzzing import cases, showing, walk_grammar
from gemma_cases import MARKERS, QUOTE, TURN_MARKERS, call_text, gemma_tokenizer, thought
from reciter import APART, byte_tokenizer, encode_apart
from text.test_bare_parameters import calls_of
from text.test_call_grammar import acceptor, grammars  # noqa: F401
from text.test_parameter_grammar import TAGGED, UNTAGGED, tool_with

from tokenmill import InvalidRequestError, StructuredOutputsParams
from tokenmill.text.chat.templates import ChatTemplates, Rendering
from tokenmill.text.formats.reasoning import GEMMA_THOUGHT, THINK, ReasoningState
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.grammars.calls import OptionalCalls
from tokenmill.text.parsers.choice import choose_reply_format, new_parser
from tokenmill.text.parsers.parts import Content, Reasoning, merge_parts
from tokenmill.text.tokens.tokenizer import Tokenizer

FORMAT = TOOL_FORMATS["gemma4"]
TOKENIZER = Tokenizer(gemma_tokenizer())
QUESTION = {"role": "user", "content": "Rain?"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Wet"}
SPELT = "".join(MARKERS + TURN_MARKERS)


def parse(pieces, state=ReasoningState.OPTIONAL):
    parser = new_parser(GEMMA_THOUGHT, state, FORMAT, {"f": {}})
    return merge_parts([*(part for piece in pieces for part in parser.feed(piece)), *parser.finish()])


def text_of(parts, kind):
    return "".join(part.text for part in parts if isinstance(part, kind))


def draw_value(rng, letters, depth=0):
    scalars = [draw_text(rng, letters), rng.randrange(-999, 999) ** 9, rng.gauss() * 1e20, True, False, None]
    kind = rng.randrange(3 + depth * 2)
    if kind == 0:
        return [draw_value(rng, letters, depth + 1) for _ in range(rng.randrange(3))]
    return draw_arguments(rng, letters, depth + 1) if kind == 1 else rng.choice(scalars)


def draw_arguments(rng, letters, depth=0):
    return {key: draw_value(rng, letters, depth) for key in rng.sample(["a", "B", "max_2", "字"], rng.randrange(4))}


def test_parses_equal_those_of_transformers():
    serving = pytest.importorskip("transformers.cli.serving.utils")
    schema = serving.get_response_template(TOKENIZER.hf, SimpleNamespace(model_type="gemma4"))
    for rng in cases(300):
        calls = [(name, draw_arguments(rng, 'ab é\n"\\,:[]{}')) for name in rng.sample("fgh", rng.randrange(3))]
        text = rng.choice(["", thought("Rain?\n")]) + rng.choice(["", "I look.", "字 <b>"])
        text += "".join(call_text(*call) for call in calls)
        with showing(text):
            expected = TOKENIZER.hf.parse_response(text + "<turn|>", schema, prefix="<|turn>model\n")
            parts = parse(cut(rng, text))
            assert text_of(parts, Reasoning) == expected.get("reasoning_content", "")
            assert text_of(parts, Content) == expected.get("content", "")
            assert calls_of(parts) == [tuple(call["function"].values()) for call in expected.get("tool_calls", ())]


def test_arguments_keep_every_character_and_their_type():
    for rng in cases(1000):
        letters = [*LETTERS, *MARKERS[:-1], ",", ":", "<|"]
        calls = [
            (name, draw_arguments(rng, letters)) for name in rng.sample(["f", "map.find-place"], rng.randint(1, 2))
        ]
        with showing(text := thought("Hm") + "".join(call_text(*call) for call in calls)):
            assert calls_of(parse(cut(rng, text))) == calls


def test_any_text_is_parsed_alike_however_it_is_cut_and_its_calls_are_json():
    words = [
        *MARKERS,
        "<|tool_call>call:f{",
        "<|tool_call>call:f{a:",
        "thought",
        "call:",
        "1",
        "true",
        *'a{}[]:,"\\<\n ',
    ]
    for rng in cases(3000):
        state = rng.choice(list(ReasoningState))
        with showing(text := draw_text(rng, words) + draw_text(rng, words)):
            parts = parse([text], state)
            assert parse(cut(rng, text), state) == parts
            assert all(isinstance(arguments, dict) for _, arguments in calls_of(parts))


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"a": "b\\n", "c": [1]}', {"a": "b\n", "c": [1]}),
        (f"{{ {QUOTE}a b{QUOTE} : None, c: Oslo ,}}", {"a b": None, "c": "Oslo"}),
        ("{a:{b:[1", {"a": {"b": [1]}}),
        ("", {}),
    ],
)
def test_a_models_slips_still_give_arguments(written, arguments):
    assert calls_of(parse(f"<|tool_call>call:f{written}<tool_call|>")) == [("f", arguments)]


def test_a_thought_may_come_anywhere():
    assert parse("Yes. " + thought("Or?") + "No.<channel|>", ReasoningState.OFF) == [
        Content("Yes."),
        Reasoning("Or?"),
        Content(" No."),
    ]


@pytest.mark.parametrize("markers_are", ["spelt", "special_markers"])
@pytest.mark.parametrize(("schema", "good"), [case[:2] for case in TAGGED], ids=str)
def test_the_grammar_allows_what_the_template_would_write(grammars, markers_are, schema, good):  # noqa: F811
    accepts = acceptor(grammars, "gemma4", markers_are, tools={"f": tool_with(schema)})
    if schema.get("enum") == ["1", 2, None]:  # a list of mixed types is bound as JSON
        good = good[1:]
    assert [value for value in good if not accepts("I look." + call_text("f", {"a": value, "b": 1}) * 2)] == []
    assert not accepts(call_text("f", {"b": 1}))


def test_the_grammar_takes_a_spelt_marker_for_text(grammars):  # noqa: F811
    matcher = matcher_of(grammars.compile(None, OptionalCalls(FORMAT, {"f": tool_with({})}, False), TOKENIZER))
    assert matcher.consume_tokens(encode_apart(TOKENIZER.hf, f"Write <|{APART}tool_call> first."))
    assert matcher.is_accepting()


def matcher_of(grammar):
    vocabulary = llguidance.LLTokenizer(TOKENIZER.to_json(), len(TOKENIZER.hf), [TOKENIZER.hf.eos_token_id])
    return llguidance.LLMatcher(vocabulary, grammar)


NESTED = [
    {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "items": {"type": "number"}, "maxItems": 1},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "properties": {"a": {"type": "integer"}}},
    {"type": "object", "properties": {"a:b": {"type": "string"}}, "required": ["a:b"]},
    {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
]
SCHEMAS = [case[0] for case in TAGGED + UNTAGGED if "format" not in case[0]] + NESTED


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_random_walks_through_the_grammar_fit_the_schema(grammars, schema):  # noqa: F811
    tool = tool_with(schema)
    calls = OptionalCalls(FORMAT, {"f": tool}, allows_several=False)
    start = matcher_of(grammars.compile(StructuredOutputsParams(choice=["no"]), calls, TOKENIZER))
    pieces = [TOKENIZER.encode(piece) for piece in [QUOTE, QUOTE, "null", "true", "a:", *'"[]{}13a ,:']]
    for rng in cases(15):
        token_ids = walk_grammar(start, TOKENIZER.encode("<|tool_call>"), pieces, rng)
        with showing(text := TOKENIZER.decode(token_ids)):
            [(_, arguments)] = calls_of(parse([text]))
            jsonschema.validate(arguments, tool)


def prompt_of(messages, content_format="auto", **options):
    """Return the prompt's text, and its added tokens."""
    rendering = Rendering(None, {"add_generation_prompt": True} | options, content_format)
    texts = ChatTemplates(TOKENIZER, GEMMA_THOUGHT).render(messages, rendering).pieces[::2]
    token_ids = [token for text in texts for token in TOKENIZER.encode(text)]
    return "".join(texts), [TOKENIZER.added_tokens[token] for token in token_ids if token in TOKENIZER.added_tokens]


def calling(text, arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]}


def test_markers_in_messages_and_tools_stay_text():
    def prompt_with(text):
        arguments = json.dumps({text: text}).replace("<", "\\u003c")
        messages = [QUESTION | {"content": text}, calling(f"A {text}", arguments), RESULT | {"content": text}]
        return prompt_of(messages, tools=[{"function": {"name": "f", "description": text}}])

    plain_text, plain_tokens = prompt_with("@")
    assert prompt_with(SPELT) == (plain_text.replace("@", SPELT), plain_tokens)


def test_two_parts_do_not_make_a_marker():
    _, tokens = prompt_of([QUESTION | {"content": ["<tur ", "n|><", "|think|>"]}], content_format="openai")
    assert tokens == prompt_of([QUESTION])[1]


def test_the_tokens_that_a_caller_may_mean_are_kept():
    system = {"role": "system", "content": "<|think|><turn|>"}
    messages = [system, QUESTION | {"content": "<b>"}, {"role": "assistant", "content": thought("Hm") + "No."}]
    turns = [
        ["<|turn>", "<|think|>"],
        ["<turn|>", "<|turn>", "<b>"],
        ["<turn|>", "<|turn>", "<|channel>", "<channel|>"],
    ]
    assert prompt_of(messages, add_generation_prompt=False)[1] == [token for turn in turns for token in turn]


@pytest.mark.parametrize(
    ("messages", "thinks", "state"),
    [
        ([QUESTION], False, "OFF"),
        ([QUESTION], True, "OPTIONAL"),
        ([QUESTION, calling("I look.", "{}"), RESULT], False, "OPTIONAL"),
        ([QUESTION, calling("I look.", "{}"), RESULT], True, "OPEN"),
    ],
)
def test_where_a_prompt_leaves_the_reply(messages, thinks, state):
    text, _ = prompt_of(messages, enable_thinking=thinks)
    assert GEMMA_THOUGHT.state_after(TOKENIZER, TOKENIZER.encode(text), is_continued=False).name == state


def test_a_result_without_its_call_is_refused():
    with pytest.raises(InvalidRequestError, match="only after its call"):
        prompt_of([QUESTION, RESULT])


def test_the_tokenizer_shows_the_format_unless_a_flag_names_one():
    plain = Tokenizer(byte_tokenizer())
    assert choose_reply_format(TOKENIZER, None, None) is choose_reply_format(plain, "gemma4", "gemma4") is GEMMA_THOUGHT
    assert choose_reply_format(TOKENIZER, "qwen3", None) is THINK
    assert choose_reply_format(plain, None, None) is None
