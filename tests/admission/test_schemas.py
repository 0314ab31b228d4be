"""The schemas that pydantic and zod write for ordinary types. A model of random weights fills them in."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from reciter import byte_tokenizer
from support import save_tiny, start
from typing_extensions import TypedDict

from tokenmill import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tokenmill.server.tools import Tool, plan_tools
from tokenmill.text.grammars.patterns import enforceable_patterns

NUM_SAMPLES = 6


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Tree(BaseModel):
    leaf: bool
    left: "Tree | None" = None


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    members: Annotated[list[Annotated["Cat | Pack", Field(discriminator="kind")]], Field(max_length=1)]


class Point(NamedTuple):
    x: int
    y: bool


class Shelf(TypedDict, total=False):
    label: str
    size: int


Short = Annotated[str, Field(min_length=1, max_length=3)]
# The outputs of these must pass pydantic's own validation.
ENFORCED = {
    "numbers": tuple[int, float, Annotated[int, Field(gt=3, le=90, multiple_of=5)], pydantic.PositiveFloat],
    "strings": tuple[str, Short, bytes, Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")]],
    "choices": tuple[Colour, Level, Literal["a", 1, None], bool | None],
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "list of tagged unions": Annotated[list[Annotated[Cat | Dog, Field(discriminator="kind")]], Field(min_length=2)],
    "plain union": Cat | list[int] | Short,
    "dict by enum": dict[Colour, int],
    "dict by literal": Annotated[dict[Literal["x", "y"], Colour], Field(min_length=0)],
    "dict by pattern": Annotated[dict[Annotated[str, Field(pattern="^[a-c]{2}$")], bool], Field(min_length=1)],
    "dict by short key": Annotated[dict[Short, bool], Field(min_length=1)],
    "dict by uuid": Annotated[dict[uuid.UUID, bool], Field(min_length=1, max_length=1)],
    "dict": tuple[dict[str, int], dict[str, Any]],
    "sets": tuple[set[str], frozenset[int], Annotated[set[Colour], Field(min_length=2)]],
    "uuids": tuple[uuid.UUID, pydantic.UUID1, pydantic.UUID4, pydantic.UUID5],
    "addresses": tuple[ipaddress.IPv4Address, pydantic.IPvAnyAddress],
    "paths and secrets": tuple[pathlib.Path, pydantic.SecretStr],
    "recursive": Tree,
    "recursive tagged union": Pack,
    "named tuple": Point,
    "typed dict": Shelf,
    "anything": tuple[Any, pydantic.JsonValue],
}
# pydantic asks more of these than their schemas say, such as a day that the month has.
SERVED = {
    "dates": tuple[datetime.date, datetime.datetime, pydantic.AwareDatetime],
    "times": tuple[datetime.time, datetime.timedelta],
    "decimal": decimal.Decimal,
    "64 bits": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "links": tuple[pydantic.AnyUrl, pydantic.HttpUrl],
    "networks": tuple[ipaddress.IPv4Network, ipaddress.IPv6Interface],
    "bounded decimal": Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    "encoded": tuple[pydantic.Base64Str, pydantic.Json[list[int]], re.Pattern, pydantic.ByteSize],
}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PASSWORD = r"^(?=.*[A-Z])(?=.*\d)[a-zA-Z\d]{3,5}$"
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
WRITTEN = {
    "zod e-mail": {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
    "look-aheads": {"type": "string", "pattern": PASSWORD},
    "zod integer": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    "zod record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
    "zod cuid": {"type": "string", "format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
    "zod tuple": {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False, "minItems": 2},
    "annotations": {"type": "boolean", "readOnly": True, "examples": [True], "x-order": 3, "nullable": False},
    "largest float": {"type": "number", "maximum": 1.7976931348623157e308},
    "zod time": {"type": "string", "format": "time", "pattern": r"^[01][0-9]:[0-5][0-9]$"},
    "other dialects": {"type": "string", "pattern": r"^{[^[\]\0]{1,2}}\<a\>\Z"},
    "keys beyond a pattern": {"type": "object", "patternProperties": {"^x_": {"type": "null"}}, "required": ["id"]},
    "reference into a union": {
        "type": "object",
        "properties": {
            "a": {"oneOf": [{"const": 1}, {"type": "null"}]},
            "b": {"$ref": "#/properties/value/properties/a/oneOf/0"},
        },
        "required": ["a", "b"],
    },
    "absent tag": {
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"type": "object", "additionalProperties": False}, {"type": "null"}],
    },
}
ROOT_ONE_OF = {"type": "object", "properties": {}}
ROOT_ONE_OF["oneOf"] = [{"properties": {name: {"const": 1}}, "required": [name]} for name in ("left", "right")]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    tokenizer = byte_tokenizer()
    folder = tmp_path_factory.mktemp("bytes")
    save_tiny(folder, "llama", vocab_size=len(tokenizer), eos_token_id=1, max_position_embeddings=1024)
    tokenizer.save_pretrained(folder)
    return start(folder, skip_tokenizer_init=False)


def outputs_of(llm, constraint):
    """Closing marks are favoured, or strings and numbers would run on."""
    bias = dict.fromkeys(llm.get_tokenizer().encode('",]}@', add_special_tokens=False), 4)
    params = SamplingParams(n=NUM_SAMPLES, seed=0, max_tokens=900, logit_bias=bias, structured_outputs=constraint)
    [result] = llm.generate("Hi", params, use_tqdm=False)
    assert [output.finish_reason for output in result.outputs] == ["stop"] * NUM_SAMPLES, result.error
    return [output.text for output in result.outputs]


def values_of(llm, schema, use):
    if use == "format":
        return [
            json.loads(text)
            for text in outputs_of(llm, StructuredOutputsParams(json=schema, disable_any_whitespace=True))
        ]
    tools = [Tool(function={"name": "f", "parameters": schema})]
    plan = plan_tools(tools, "required", None, allows_several=False, has_structure=False)
    return [json.loads(text)[0]["parameters"] for text in outputs_of(llm, plan.structure)]


@pytest.mark.parametrize("use", ["format", "tool"])
@pytest.mark.parametrize("name", ENFORCED | SERVED)
def test_pydantic_types(llm, name, use):
    model = pydantic.create_model("Box", __config__={"extra": "forbid"}, value=((ENFORCED | SERVED)[name], ...))
    schema = model.model_json_schema()
    for value in values_of(llm, schema, use):
        if name in ENFORCED:
            model.model_validate_json(json.dumps(value))
        if name not in ("sets", "bounded decimal"):
            jsonschema.validate(value, schema)


@pytest.mark.parametrize("use", ["format", "tool"])
@pytest.mark.parametrize("name", [*WRITTEN, "root oneOf"])
def test_written_schemas(llm, name, use):
    schema = ROOT_ONE_OF
    if name in WRITTEN:
        schema = DRAFT | {"type": "object", "properties": {"value": WRITTEN[name]}, "required": ["value"]}
    for value in values_of(llm, schema, use):
        jsonschema.validate(value, schema)


@pytest.mark.parametrize("use", ["format", "tool"])
@pytest.mark.parametrize("model", [Tree, Pack])
def test_a_model_that_refers_to_itself(llm, model, use):
    for value in values_of(llm, model.model_json_schema(), use):
        model.model_validate(value)


def test_a_long_list_of_choices(llm):
    choices = [f"item {index}" for index in range(20_000)]
    assert set(outputs_of(llm, StructuredOutputsParams(choice=choices))) <= set(choices)


def test_a_keyword_that_is_not_enforced_is_logged_once(llm, caplog):
    for number in (1, 2):
        values_of(llm, {"enum": [1, 2], "dependentSchemas": {"a": {"const": number}}}, "format")
    assert caplog.text.count("dependentSchemas") == 1


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "int"}},
        {"json": {"type": "string", "minLength": 5, "maxLength": 2}},
        {"json": {"type": "string", "pattern": "(a"}},
        {"json": {"$ref": "https://example.test/schema"}},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"enum": []}},
        {"json": {"properties": 3}},
        {"json": {"type": "object", "patternProperties": {"a": {}, "ab": {"type": "null"}}}},
        {"regex": "(?=a)b"},
        {"regex": r"(a)\1"},
        {"regex": r"a\bb"},
        {"grammar": "start: ("},
        {"grammar": "root ::= missing"},
    ],
    ids=str,
)
def test_no_message_names_the_grammar_library(llm, constraint):
    with pytest.raises(InvalidRequestError, match="not valid") as raised:
        outputs_of(llm, StructuredOutputsParams(**constraint))
    assert not re.search(r"guidance|lenient|coerce|lexe|derivre|\.rs|json-schema:|lark_", str(raised.value))


@pytest.mark.parametrize("pattern", [ZOD_EMAIL, PASSWORD, r"^(?!$)a*$", r"^(?![a.]*$)[a.A]+$", r"^(?!.*a)\S+$"])
@settings(max_examples=300)
@given(text=st.text("aA1.", max_size=5), ending=st.sampled_from(["", "@a.aa"]))
def test_a_look_ahead_is_rewritten_to_the_same_texts(pattern, text, ending):
    patterns, is_exact = enforceable_patterns(pattern)
    assert is_exact and not any("(?=" in each or "(?!" in each for each in patterns)
    assert all(re.search(each, text + ending) for each in patterns) == bool(re.search(pattern, text + ending))
