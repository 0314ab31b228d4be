"""Describes tools as harmony shows them to the model: as types in TypeScript, with their notes as comments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.core.checks import refuse
from tokenmill.text.schemas import Schema, as_dict, as_list

_SCALAR_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def describe_tools(tools: Sequence[Any]) -> str:
    declarations = "".join(map(_declaration, tools))
    return f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{declarations}}} // namespace functions"


def _declaration(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise refuse("tools", "dicts that describe a function with a name", tool)
    lines = (_text(function, "description") or "").replace("\r\n", "\n").split("\n")
    if not lines[-1]:
        lines.pop()
    comments = _comments(lines, indent="")
    parameters = function.get("parameters")
    argument = "" if parameters is None else f"_: {_type(as_dict(parameters), indent='')}"
    return f"{comments}type {function['name']} = ({argument}) => any;\n\n"


def _type(schema: Schema, indent: str) -> str:
    if isinstance(schema.get("oneOf"), list):
        variants = map(as_dict, schema["oneOf"])
        return "".join(
            _variant(each, indent, _text(each, "description"), _default(each, is_choice_json=True)) for each in variants
        )
    kind = schema.get("type")
    if names := _strings(kind):
        return " | ".join("number" if name == "integer" else name for name in names)
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        return f"{_type(as_dict(schema['items']), indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string" and (choices := _strings(schema.get("enum"))):
        return " | ".join(f'"{choice}"' for choice in choices)
    return _SCALAR_TYPES.get(str(kind), "any")


def _nullable_type(schema: Schema, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _object(schema: Schema, indent: str) -> str:
    required = set(_strings(schema.get("required")))
    properties = [
        _property(key if key in required else f"{key}?", as_dict(value), indent)
        for key, value in as_dict(schema.get("properties")).items()
    ]
    return _comments([_text(schema, "description")], indent) + "{\n" + "".join(properties) + indent + "}"


def _property(label: str, schema: Schema, indent: str) -> str:
    title = _text(schema, "title")
    heading = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    examples = []
    if as_list(schema.get("examples")):
        examples = ["Examples:", *(f'- "{example}"' for example in _strings(schema["examples"]))]
    if isinstance(schema.get("oneOf"), list):
        return heading + _comments(examples, indent) + _union_property(label, schema, indent)
    comments = _comments([_text(schema, "description"), *examples], indent)
    value_type = _nullable_type(schema, indent + "    ")
    return f"{heading}{comments}{indent}{label}: {value_type},{_trailing_comment(_default(schema))}\n"


def _union_property(label: str, schema: Schema, indent: str) -> str:
    """The property's description takes the place of its first variant's, and no variant repeats it."""
    variants = [as_dict(each) for each in schema["oneOf"]]
    description = _text(schema, "description")
    notes = [_text(each, "description") for each in variants]
    heading = None if notes[:1] == [description] else description
    lines = []
    for index, (variant, note) in enumerate(zip(variants, notes, strict=True)):
        is_replaced = note == description or (index == 0 and heading is not None)
        lines.append(_variant(variant, indent, None if is_replaced else note, _default(variant)))
    return f"{_comments([heading, _default(schema)], indent)}{indent}{label}:{''.join(lines)}\n{indent},\n"


def _variant(schema: Schema, indent: str, *notes: str | None) -> str:
    return f"\n{indent} | {_nullable_type(schema, indent + '   ')}{_trailing_comment(*notes)}"


def _default(schema: Schema, is_choice_json: bool = False) -> str | None:
    if "default" not in schema:
        return None
    value = schema["default"]
    is_choice = bool(as_list(schema.get("enum")))
    if not isinstance(value, str) or (is_choice and is_choice_json):
        return "default: " + json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return f"default: {value}" if is_choice else f'default: "{value}"'


def _comments(notes: Sequence[str | None], indent: str) -> str:
    return "".join(f"{indent}// {note}\n" for note in notes if note is not None)


def _trailing_comment(*notes: str | None) -> str:
    given = [note for note in notes if note is not None]
    return f" // {' '.join(given)}" if given else ""


def _text(fields: Mapping[str, Any], key: str) -> str | None:
    value = fields.get(key)
    return value if isinstance(value, str) else None


def _strings(values: Any) -> list[str]:
    return [value for value in as_list(values) if isinstance(value, str)]
