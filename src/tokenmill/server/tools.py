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
        return ToolPlan(tool_formats.named(chosen.name), _structure(_arguments(chosen)))
    if choice == "required":
        return ToolPlan(tool_formats.REQUIRED, _structure(_list_of_calls(tools, allows_several)))
    if format_name is None:
        raise InvalidRequestError(
            "The chat template shows no known format for tool calls. Start the server with --tool-call-parser and a "
            "template that lists tools, or set tool_choice to 'required' or a function.",
            "tool_choice",
        )
    return ToolPlan(tool_formats.TOOL_FORMATS[format_name])


def _structure(schema: Json) -> StructuredOutputsParams:
    # Tools come from ordinary Python types. A keyword that llguidance lacks, such as uniqueItems, is left unenforced.
    schema = schema | {"x-guidance": {"lenient": True}}
    return StructuredOutputsParams(json=schema, disable_any_whitespace=True)


def _arguments(function: Function) -> Json:
    if not function.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    # An argument that the function does not name would only make its caller fail.
    closed = {"additionalProperties": False} if "properties" in function.parameters else {}
    return {"type": "object", **closed, **{key: value for key, value in function.parameters.items() if key != "$id"}}


def _list_of_calls(tools: list[Tool], allows_several: bool) -> Json:
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        # Each schema's references point into itself, wherever it now stands.
        definitions[f"tool{index}"] = _rebased(_arguments(tool.function), f"#/$defs/tool{index}")
        properties = {"name": {"const": tool.function.name}, "parameters": {"$ref": f"#/$defs/tool{index}"}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if allows_several else schema | {"maxItems": 1}


def _rebased(node: Any, base: str) -> Any:
    if isinstance(node, list):
        return [_rebased(item, base) for item in node]
    if not isinstance(node, dict):
        return node
    rebased = {key: _rebased(value, base) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
        rebased["$ref"] = base + target[1:]
    return rebased
