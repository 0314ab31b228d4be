"""The kinds of tools that Responses has. A model knows only functions, so each tool is shown to it as one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.server.choices import parse_arguments
from tokenmill.server.fields import BOUNDED, Body
from tokenmill.web.wire import Json

TOOL_SEARCH = "tool_search"
_CUSTOM_ARGUMENT = "input"  # the one argument of a custom tool's function
_MAX_NAMESPACE_CHARACTERS = 256  # each of its tools repeats the name
# How the types start of the tools that OpenAI's servers run, and that Codex offers without being asked to.
_SKIPPED_TOOLS = ("web_search", "image_generation", TOOL_SEARCH)


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SingleTool(Body):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None  # of a custom tool's text
    execution: Literal["server", "client"] | None = None  # who runs a tool search

    def skipped_kind(self) -> str | None:
        if self.execution == "client":
            return None
        return next(filter(self.type.startswith, _SKIPPED_TOOLS), None)


class ResponsesTool(SingleTool):
    tools: Annotated[list[SingleTool], BOUNDED] | None = None  # of a namespace

    def echo(self) -> Json:
        nulls = dict.fromkeys(["description", "parameters", "strict"]) if self.type == "function" else {}
        return nulls | self.model_dump(exclude_none=True)


class ToolName(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolName], BOUNDED]


Tools = Annotated[list[ResponsesTool], BOUNDED]
ToolChoice = Literal["none", "auto", "required"] | ToolName | AllowedTools


@dataclass(frozen=True)
class Target:
    """What the client calls the tool behind a function."""

    type: str
    name: str
    namespace: str | None = None


class Toolbox:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self._functions: dict[str, Json] = {}
        self._targets: dict[str, Target] = {}
        for target, function in _flattened(tools):
            name = function_name(target.name, target.namespace)
            if self._targets.setdefault(name, target) != target:
                raise InvalidRequestError(f"Two tools would both be called {name[:200]!r}. Rename one.", "tools")
            self._functions[name] = function | {"name": name}

    def names(self) -> list[str]:
        return list(self._functions)

    def target_of(self, name: str) -> Target:
        """A model may call a function that does not exist. That is for the client to answer."""
        return self._targets.get(name) or Target("function", name)

    def for_chat(self, choice: ToolChoice) -> Json:
        """Return the `tools` and the `tool_choice` of a chat request."""
        names = self.names()
        chat_choice: str | Json
        if isinstance(choice, AllowedTools):
            allowed = set(self._resolve(choice.tools))
            names = [name for name in names if name in allowed]
            chat_choice = choice.mode
        elif isinstance(choice, ToolName):
            [name] = self._resolve([choice])
            chat_choice = {"function": {"name": name}}
        else:
            chat_choice = choice
        return {"tools": [{"function": self._functions[name]} for name in names], "tool_choice": chat_choice}

    def _resolve(self, chosen: list[ToolName]) -> Iterator[str]:
        """A tool in a namespace may be chosen by its own name, if no other has that."""
        by_own_name: dict[str, list[str]] = {}
        for name, target in self._targets.items():
            by_own_name.setdefault(target.name, []).append(name)
        for each in chosen:
            name = function_name(each.name, each.namespace)
            matches = [name] if name in self._targets else by_own_name.get(name, [])
            if len(matches) != 1:
                fault = "is in several namespaces. Name one" if matches else "is not in tools"
                raise InvalidRequestError(f"tool_choice names {name[:200]!r}, which {fault}.", "tool_choice")
            yield matches[0]


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {_CUSTOM_ARGUMENT: text}


def custom_text(arguments: str) -> str:
    """Return the text in a call of a custom tool. If the model wrote something else, the client gets that to refuse."""
    values = list((parse_arguments(arguments) or {}).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def _flattened(tools: list[ResponsesTool]) -> Iterator[tuple[Target, Json]]:
    for tool in tools:
        if kind := tool.skipped_kind():
            warn_once(f"A request to /v1/responses has a {kind} tool, which this server cannot run. It is left out.")
        elif tool.type == "namespace":
            yield from _members(tool)
        else:
            yield _target(tool, namespace=None), _function(tool)


def _members(namespace: ResponsesTool) -> Iterator[tuple[Target, Json]]:
    if not namespace.name or len(namespace.name) > _MAX_NAMESPACE_CHARACTERS:
        rule = f"in namespaces whose names have 1 to {_MAX_NAMESPACE_CHARACTERS} characters"
        raise checks.refuse("tools", rule, namespace.name)
    for index, tool in enumerate(namespace.tools or ()):
        function = _function(tool)
        if index == 0:  # the prompt needs the namespace's description only once
            function["description"] = _paragraphs(namespace.description, function["description"])
        yield _target(tool, namespace.name), function


def _target(tool: SingleTool, namespace: str | None) -> Target:
    if tool.type == TOOL_SEARCH:
        return Target(tool.type, TOOL_SEARCH)
    if tool.type not in ("function", "custom"):
        rule = "of the types function, custom, namespace and tool_search, since this server has no built-in ones"
        raise checks.refuse("tools", rule, tool.type)
    if not tool.name:
        raise InvalidRequestError(f"A {tool.type} tool has no name. Give it one, beside its type.", "tools")
    return Target(tool.type, tool.name, namespace)


def _function(tool: SingleTool) -> Json:
    if tool.type != "custom":
        return {"description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
    text_schema = {"type": "string"}
    description = tool.description
    grammar = tool.format or CustomFormat()
    if grammar.type == "grammar":
        if not grammar.syntax or not grammar.definition:
            raise InvalidRequestError("A custom tool's grammar needs a syntax and a definition. Give both.", "tools")
        if grammar.syntax == "regex":
            text_schema["pattern"] = f"^(?:{grammar.definition})$"
        else:  # the text is inside a call's own quoting, where a grammar for the bare text does not apply
            warn_once("A custom tool has a Lark grammar. The model is shown such grammars, but is not held to them.")
            rule = f"The argument `{_CUSTOM_ARGUMENT}` must follow this Lark grammar:"
            description = _paragraphs(description, rule, grammar.definition)
    parameters = {"type": "object", "properties": {_CUSTOM_ARGUMENT: text_schema}, "required": [_CUSTOM_ARGUMENT]}
    return {"description": description, "parameters": parameters, "strict": "pattern" in text_schema}


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
