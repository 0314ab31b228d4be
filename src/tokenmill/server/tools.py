"""Turns a request's tools into the format to parse and, when a call is forced, a grammar."""

from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.server.fields import Body
from tokenmill.text import tool_formats
from tokenmill.web.wire import Json


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class ToolPlan:
    format: tool_formats.ToolFormat | None = None
    structure: StructuredOutputsParams | None = None


def plan_tools(tools: list[Tool], choice: ToolChoice | None, format_name: str | None, allows_several: bool) -> ToolPlan:
    if choice == "none" or (not tools and choice in (None, "auto")):
        return ToolPlan()
    if not tools:
        raise InvalidRequestError("tool_choice forces a call, but there are no tools. Give some.", "tool_choice")
    if isinstance(choice, Tool):
        chosen = next((tool.function for tool in tools if tool.function.name == choice.function.name), None)
        if chosen is None:
            raise InvalidRequestError(
                f"tool_choice names {choice.function.name!r}, which is not in tools.", "tool_choice"
            )
        schema = _arguments_schema(chosen)
        return ToolPlan(format=tool_formats.named(chosen.name), structure=_structure(schema))
    if choice == "required":
        schema = _calls_schema(tools, allows_several)
        return ToolPlan(format=tool_formats.REQUIRED, structure=_structure(schema))
    if format_name is None:
        raise InvalidRequestError(
            "The chat template shows no known format for tool calls. Start the server with --tool-call-parser and a "
            "template that lists tools, or set tool_choice to 'required' or a function.",
            "tool_choice",
        )
    return ToolPlan(format=tool_formats.TOOL_FORMATS[format_name])


def _structure(schema: Json) -> StructuredOutputsParams:
    # Tools come from ordinary Python types. A keyword that llguidance lacks, such as uniqueItems, is left unenforced.
    schema = schema | {"x-guidance": {"lenient": True}}
    return StructuredOutputsParams(json=schema, disable_any_whitespace=True)


def _arguments_schema(function: Function) -> Json:
    if not function.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    schema: Json = {"type": "object"}
    if "properties" in function.parameters:  # an argument that the function does not name would make its caller fail
        schema["additionalProperties"] = False
    schema |= function.parameters
    schema.pop("$id", None)
    return schema


def _calls_schema(tools: list[Tool], allows_several: bool) -> Json:
    calls = []
    definitions = {}
    for index, tool in enumerate(tools):
        key = f"tool{index}"
        reference = f"#/$defs/{key}"
        definitions[key] = _rebased(_arguments_schema(tool.function), reference)
        properties = {"name": {"const": tool.function.name}, "parameters": {"$ref": reference}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if allows_several else schema | {"maxItems": 1}


def _rebased(node: Any, base: str) -> Any:
    """Return a schema that can stand at `base` inside another: its references to itself follow it there."""
    if isinstance(node, list):
        return [_rebased(item, base) for item in node]
    if not isinstance(node, dict):
        return node
    rebased = {key: _rebased(value, base) for key, value in node.items()}
    target = node.get("$ref")
    if isinstance(target, str) and target.startswith("#"):
        rebased["$ref"] = base + target[1:]
    return rebased
