"""Turns a request's tools into the format to parse and, where calls must be well formed, a grammar."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.core.structured_outputs import StructuredOutputsParams
from tokenmill.server.fields import Body
from tokenmill.text.formats import tool_formats
from tokenmill.text.grammars.calls import OptionalCalls, call_schema
from tokenmill.web.wire import Json

# With one of these, a schema may name arguments elsewhere than in its own `properties`.
_OPENING_KEYWORDS = {"oneOf", "anyOf", "allOf", "$ref", "patternProperties", "propertyNames"}


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)  # it is for the server, and stays out of the prompt


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class ToolPlan:
    format: tool_formats.ToolFormat | None = None
    structure: StructuredOutputsParams | None = None  # of a reply that must be calls
    calls: OptionalCalls | None = None  # that a reply may have instead, in the model's own format


def plan_tools(
    tools: list[Tool], choice: ToolChoice | None, format_name: str | None, allows_several: bool, has_structure: bool
) -> ToolPlan:
    """With `has_structure`, the request also says what form a reply without calls must have."""
    if choice == "none":
        return _without_calls(format_name)
    if not tools and choice in (None, "auto"):
        return ToolPlan()
    if not tools:
        raise InvalidRequestError("tool_choice forces a call, but there are no tools. Give some.", "tool_choice")
    functions = {tool.function.name: tool.function for tool in tools}
    if isinstance(choice, Tool):
        name = choice.function.name
        if name not in functions:
            raise InvalidRequestError(f"tool_choice names {name[:200]!r}, which is not in tools.", "tool_choice")
        plan = ToolPlan(format=tool_formats.named(name), structure=_structure(_arguments_schema(functions[name])))
        return _with_own_format(plan, format_name, {name: functions[name]}, allows_several=False)
    if choice == "required":
        plan = ToolPlan(format=tool_formats.REQUIRED, structure=_structure(_calls_schema(functions, allows_several)))
        return _with_own_format(plan, format_name, functions, allows_several)
    if format_name is None:
        raise InvalidRequestError(
            "The chat template shows no known format for tool calls. Start the server with --tool-call-parser and a "
            "template that lists tools, or set tool_choice to 'required' or a function.",
            "tool_choice",
        )
    tool_format = tool_formats.TOOL_FORMATS[format_name]
    if not has_structure and not any(function.strict for function in functions.values()):
        return ToolPlan(format=tool_format)
    if format_name == tool_formats.RESPONSE_TEMPLATE_PARSER:
        return _without_grammar(tool_format, has_structure)
    arguments = {
        name: _arguments_schema(function) if function.strict else {"type": "object"}
        for name, function in functions.items()
    }
    return ToolPlan(format=tool_format.under_grammar(), calls=OptionalCalls(tool_format, arguments, allows_several))


def _without_grammar(tool_format: tool_formats.ToolFormat, has_structure: bool) -> ToolPlan:
    """A tokenizer's response_template says how to read calls, but not how to write them."""
    if has_structure:
        message = "With this model's response_template, tools and structured output cannot be combined. Leave one out."
        raise InvalidRequestError(message, "response_format")
    warn_once("A response_template yields no grammar, so the arguments of strict tools may not fit their schemas.")
    return ToolPlan(format=tool_format)


def _without_calls(format_name: str | None) -> ToolPlan:
    """The prompt lists the tools all the same, so the model may try to call one."""
    tool_format = tool_formats.TOOL_FORMATS.get(format_name or "")
    if tool_format is None or not tool_format.is_reserved:
        return ToolPlan()
    return ToolPlan(calls=OptionalCalls(tool_format, arguments={}, allows_several=False))


def _with_own_format(
    forced: ToolPlan, format_name: str | None, functions: dict[str, Function], allows_several: bool
) -> ToolPlan:
    """Let a forced call also follow the model's own marker, with which it may end its reasoning."""
    if format_name is None or format_name == tool_formats.RESPONSE_TEMPLATE_PARSER or forced.format is None:
        return forced
    marked = replace(tool_formats.TOOL_FORMATS[format_name].under_grammar(), may_start_bare=False)
    arguments = {name: _arguments_schema(function) for name, function in functions.items()}
    if format_name == tool_formats.HARMONY_PARSER:  # there, bare JSON would be a message without a header
        return ToolPlan(format=marked, calls=OptionalCalls(marked, arguments, allows_several, is_forced=True))
    either = replace(marked, may_start_bare=True, forced_form=forced.format.forced_form)
    return replace(forced, format=either, calls=OptionalCalls(marked, arguments, allows_several))


def _structure(schema: Json) -> StructuredOutputsParams:
    return StructuredOutputsParams(json=schema, disable_any_whitespace=True)


def _arguments_schema(function: Function) -> Json:
    if not function.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    schema: Json = {} if "$ref" in function.parameters else {"type": "object"}
    # An argument that the function does not name would make its caller fail.
    if "properties" in function.parameters and not function.parameters.keys() & _OPENING_KEYWORDS:
        schema["additionalProperties"] = False
    schema |= function.parameters
    schema.pop("$id", None)
    return schema


def _calls_schema(functions: dict[str, Function], allows_several: bool) -> Json:
    call = call_schema({name: _arguments_schema(function) for name, function in functions.items()}, "parameters")
    schema = {"type": "array", "items": {"anyOf": call["anyOf"]}, "minItems": 1, "$defs": call["$defs"]}
    return schema if allows_several else schema | {"maxItems": 1}
