"""A structural tag allows the replies that it describes, whether its markers are tokens or are spelt out."""

import json

import llguidance
import pytest
from fuzzing import cases, damage_value, showing
from reciter import byte_tokenizer
from text.test_call_grammar import grammars  # noqa: F401

from tokenmill import StructuredOutputsParams
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.tokens.tokenizer import Tokenizer

SPELT = Tokenizer(byte_tokenizer())
TOKENS = Tokenizer(byte_tokenizer(markers=["<a>", "</a>"], special_markers=["<b>", "</b>"]))
TEXT = {"type": "any_text"}
DIGITS = {"type": "regex", "pattern": "[0-9]+"}
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}


def tag(name, content):
    return {"type": "tag", "begin": f"<{name}>", "content": content, "end": f"</{name}>"}


def const(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


TRIGGERED = {"type": "triggered_tags", "triggers": ["<a", "<b>"], "tags": [tag("a", NUMBER), tag("b", TEXT)]}
SEPARATED = {"type": "tags_with_separator", "tags": [tag("a", DIGITS)], "separator": ", "}
OLD_FORM = {"structures": [{"begin": "<f=go>", "schema": CITY, "end": "</f>"}], "triggers": ["<f="]}
# A format, replies that fit it, and replies that do not.
FORMATS = [
    (TRIGGERED, ["", "1 < 2", "x<a>1</a>y<b>z\n</b>."], ["<a>x</a>", "<an", "<a>1", "<b>z"]),
    (TRIGGERED | {"at_least_one": True}, ["<a>1</a> x <a>2</a>"], ["", "x<a>1</a>"]),
    (TRIGGERED | {"stop_after_first": True}, ["x", "x<a>1</a>"], ["<a>1</a>x"]),
    (TRIGGERED | {"excludes": ["no"]}, ["on"], ["a no"]),
    (SEPARATED, ["", "<a>1</a>, <a>2</a>"], ["x", "<a>1</a><a>2</a>"]),
    (SEPARATED | {"at_least_one": True, "stop_after_first": True}, ["<a>1</a>"], ["", "<a>1</a>, <a>2</a>"]),
    (sequence(tag("b", TEXT), const("="), NUMBER), ["<b>x</b>=3"], ["<b>x</b>y</b>=3", "<b>x</b>="]),
    (sequence(TEXT, const("So:"), DIGITS, const("!"), const("?")), ["Hm. So:3!?"], ["So: So:3!?", "So:3!"]),
    (sequence(TEXT, tag("a", DIGITS), TEXT), ["x<a>1</a>y"], ["x", "<a>y</a>"]),
    (tag("a", TEXT) | {"end": ["</a>", "."]}, ["<a>x</a>", "<a>x."], ["<a>x.y"]),
    ({"type": "or", "elements": [const("no"), {"type": "grammar", "grammar": 'root ::= "a"+'}]}, ["no", "aa"], ["b"]),
    ({"type": "repeat", "min": 1, "max": 2, "content": tag("a", DIGITS)}, ["<a>1</a>" * 2], ["", "<a>1</a>" * 3]),
    (sequence({"type": "optional", "content": const("-")}, {"type": "plus", "content": const("é")}), ["-éé"], ["-"]),
]


def compile_tag(compiler, given, tokenizer=SPELT):
    params = StructuredOutputsParams(structural_tag=json.dumps({"type": "structural_tag"} | given))
    return compiler.compile(params, None, tokenizer)


@pytest.mark.parametrize("tokenizer", [SPELT, TOKENS], ids=["spelt", "tokens"])
@pytest.mark.parametrize(
    ("given", "fitting", "others"),
    [
        *(({"format": each}, fitting, others) for each, fitting, others in FORMATS),
        (OLD_FORM, ["<f", 'x<f=go>{"city": "Oslo"}</f>y'], ['<f=go>{"city": "Rome"}</f>', "<f=stop>"]),
    ],
)
def test_replies_that_fit(grammars, tokenizer, given, fitting, others):  # noqa: F811
    vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), len(tokenizer.hf), [tokenizer.hf.eos_token_id])
    grammar = compile_tag(grammars, given, tokenizer)

    def accepts(text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    assert list(filter(accepts, fitting + others)) == fitting


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs either format, or structures and triggers"),
        ({"format": None}, "must be an object with a type"),
        ({"format": {"type": "dispatch"}}, "'dispatch' is not supported. Use one of json_schema"),
        ({"format": sequence(TEXT, DIGITS)}, "free text must end the reply"),
        ({"format": NUMBER | {"style": "qwen_xml"}}, "only the style json"),
        (OLD_FORM | {"triggers": ["<g"]}, "must start with exactly one trigger"),
        (OLD_FORM | {"triggers": ["<f", "<g"]}, "no tag begins with the trigger '<g'"),
    ],
)
def test_faults_are_named(grammars, given, message):  # noqa: F811
    with pytest.raises(InvalidRequestError, match=message):
        compile_tag(grammars, given)


def test_a_damaged_tag_is_compiled_or_refused(grammars):  # noqa: F811
    num_refused = 0
    for rng in cases(200):
        given = {"format": damage_value(rng, rng.choice(FORMATS)[0])}
        with showing(given):
            try:
                compile_tag(grammars, given)
            except InvalidRequestError:
                num_refused += 1
    assert num_refused > 100
