"""Which parsers a model gets, and replies that are read with a tokenizer's response_template."""

import json

import pytest
from call_writers import WRITERS
from fuzzing import cases, showing
from reciter import byte_tokenizer
from text.test_tool_formats import CALLS, NOISE, TOOLS, calls_of, cut, damaged, parse

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.text.formats.reasoning import THINK
from tokenmill.text.formats.reply_formats import REPLY_FORMATS
from tokenmill.text.formats.tool_formats import TOOL_FORMATS
from tokenmill.text.parsers.choice import Parsers, choose_parsers
from tokenmill.text.parsers.parts import Content, Reasoning, merge_parts
from tokenmill.text.tokens.tokenizer import Tokenizer

GLM_TEMPLATE = "{{ m.content.split('</think>')[-1] }}<tool_call>{{ call.name }}<arg_key>"
RESPONSE_TEMPLATE = {
    "start_anchor": "<|bot|>",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "content": {"open": "<|say|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
MARKERS = ["<|bot|>", "<|muse|>", "<|say|>", "<|use|>", "<|done|>"]
USES = "".join(f"<|use|>{name} {json.dumps(arguments)}<|done|>" for name, arguments in CALLS)
REPLY = f"<|muse|>\nRain?\n<|done|><|say|>I look.<|done|>\n{USES}"


def tokenizer_with(chat_template=None, response_template=None, markers=MARKERS):
    hf = byte_tokenizer(special_markers=markers)
    if response_template and not hasattr(hf, "get_response_parser"):
        pytest.skip("this release of transformers has no response templates")
    hf.chat_template = chat_template
    hf.response_template = response_template
    return Tokenizer(hf)


def reader_of(response_template):
    tokenizer = tokenizer_with(response_template=response_template)
    template = choose_parsers(tokenizer, "hf", None).response_template

    def read(pieces, prompt="Hi<|bot|>", tools=TOOLS):
        parser = template.new_parser(tokenizer.encode(prompt), tools)
        return merge_parts([part for piece in pieces for part in parser.feed(piece)] + parser.finish())

    return read


def test_known_names_are_taken_as_they_are():
    assert choose_parsers(tokenizer_with(GLM_TEMPLATE), "glm45", "hermes") == Parsers(THINK, "hermes")
    assert choose_parsers(tokenizer_with(GLM_TEMPLATE), None, None) == Parsers()


def test_the_chat_template_stands_in_for_unknown_names(monkeypatch):
    logged = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: logged.append(text % values))
    assert choose_parsers(tokenizer_with(GLM_TEMPLATE), "glm9", "glm9") == Parsers(THINK)
    assert [line.split()[1:3] + line.split()[-1:] for line in logged] == [
        ["tool_call_parser", "'glm9'", "glm47."],
        ["reasoning_parser", "'glm9'", "deepseek_r1."],
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("glm9", None), "reasoning_parser must be one of deepseek_r1.*got 'glm9'.*shows none"),
        ((None, "glm9"), "tool_call_parser must be one of hermes.*got 'glm9'.*shows none"),
        (("hf", "hf"), "need a response_template"),
        (("hf", "hermes"), "go with no other parser"),
        (("hy_v3", None), "markers with a suffix"),
    ],
)
def test_parsers_that_cannot_work_are_refused(names, message):
    with pytest.raises(ConfigError, match=message):
        choose_parsers(tokenizer_with("{{ messages }}", markers=["<think:a>"]), *names)


def test_mistral_reasons_in_its_own_tokens_if_it_has_them():
    with_tokens = tokenizer_with(markers=["[THINK]", "[/THINK]"])
    assert choose_parsers(with_tokens, "mistral", None).reply_format is REPLY_FORMATS["mistral"]
    assert choose_parsers(tokenizer_with(), "mistral", None).reply_format is THINK


@pytest.mark.parametrize("names", [(None, None), ("new", "new"), (None, "hf"), ("beam", "beam")])
def test_a_response_template_serves_a_model_of_no_known_format(names):
    parsers = choose_parsers(tokenizer_with("{{ messages }}", RESPONSE_TEMPLATE), *names)
    assert parsers.tool_call_parser == "hf"
    assert parsers.reply_format.markers == ("<|muse|>", "<|done|>")
    assert set(MARKERS) <= set(parsers.response_template.markers)


def test_a_known_format_comes_before_a_response_template():
    assert choose_parsers(tokenizer_with(GLM_TEMPLATE, RESPONSE_TEMPLATE), None, None) == Parsers()


def test_a_faulty_response_template_is_refused():
    with pytest.raises(ConfigError, match="cannot use the tokenizer's response_template"):
        choose_parsers(tokenizer_with(response_template={"fields": 3}), None, None)


def test_a_reply_is_read_as_its_response_template_says():
    read = reader_of(RESPONSE_TEMPLATE)
    thought, text, *calls = read([REPLY])
    assert (thought, text, calls_of(calls)) == (Reasoning("Rain?"), Content("I look."), CALLS)
    assert read([REPLY.removeprefix("<|muse|>")], prompt="Hi<|bot|><|muse|>") == read([REPLY])
    assert read(["<|use|>clock {oops<|done|><|say|>!"]) == [Content("{oops!")]
    assert read(["<|use|>clock {}<|done|>"], tools={}) == [Content("{}")]
    assert read(['<|muse|>Hm<|done|>{"wet": true}']) == [Reasoning("Hm"), Content('{"wet": true}')]


def test_a_response_template_gives_one_result_however_the_text_is_cut():
    read = reader_of(RESPONSE_TEMPLATE)
    for rng in cases(60):
        text = damaged(rng, REPLY, NOISE + MARKERS * 3)
        with showing(text):
            assert read(cut(rng, text)) == read([text])


def test_python_calls_are_read_as_transformers_reads_them():
    parsing = pytest.importorskip("transformers.utils.chat_parsing.content_parsers")
    if "python-call-list" not in parsing.CONTENT_PARSERS:
        pytest.skip("this release of transformers cannot read Python's calls")
    for rng in cases(100):
        texts = ["".join(rng.choices([*NOISE[:19], "\t"], k=rng.randrange(6))) for _ in range(3)]
        value = rng.choice([texts[0], texts, {texts[0]: [None, -1.5, {"a": texts[1]}]}, False])
        text = rng.choice([f"[clock(a={value!r}, b=1)]", dict(WRITERS)["pythonic"]([("clock", {"a": value})] * 2)])
        expected = [call.get("function", call) for call in parsing.parse_content(text, "python-call-list", {})]
        with showing(text):
            parts = parse([text], TOOL_FORMATS["pythonic"])
            assert calls_of(parts) == [(call["name"], call["arguments"]) for call in expected]
