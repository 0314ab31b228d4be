"""Which of an Anthropic request's tools the model is shown."""

from typing import Any, Literal

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.log import warn_once
from tokenmill.server.fields import Body
from tokenmill.server.messages.turns import ContentBlock, Turn
from tokenmill.web.wire import Json

_TOOL_SEARCH = "tool_search_tool"
# How the types start of the tools that Anthropic's own servers run. A date follows.
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset", _TOOL_SEARCH)


class ToolDefinition(Body):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    def server_tool(self) -> str | None:
        return next(filter(self.type.startswith, _SERVER_TOOLS), None)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "any":
            return "required"
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return self.type


def shown_tools(declared: list[ToolDefinition], choice: ToolChoice, turns: list[Turn]) -> list[Json]:
    """Return, as a chat's tools, those that the model may call after the last turn."""
    tools = {tool.name: tool for tool in declared if not _is_skipped(tool, choice)}
    hidden = {name for name, tool in tools.items() if tool.defer_loading and name != choice.name}
    if any(tool.server_tool() == _TOOL_SEARCH for tool in declared):  # without that search, none would be found
        hidden.clear()
    removed = set()
    for block in (block for turn in turns for block in turn.blocks()):
        hidden.difference_update(_referenced_names(block))
        if block.type in ("tool_addition", "tool_removal"):
            tool = ToolDefinition.model_validate(block.tool.get("definition") or {"name": block.tool.get("name")})
            if block.type == "tool_removal":
                removed.add(tool.name)
                continue
            if "definition" in block.tool and not _is_skipped(tool, choice):
                tools[tool.name] = tool
            hidden.discard(tool.name)
            removed.discard(tool.name)
    left_out = hidden | removed
    return [_to_chat_tool(tool) for name, tool in tools.items() if name not in left_out]


def _is_skipped(tool: ToolDefinition, choice: ToolChoice) -> bool:
    kind = tool.server_tool()
    if kind is None:
        return False
    if choice.type == "tool" and choice.name == tool.name:
        message = f"tool_choice names a {kind} tool, which this server cannot run. Give it as a tool of the client's."
        raise InvalidRequestError(message, "tool_choice")
    warn_once(f"A request to /v1/messages has a {kind} tool, which this server cannot run. Such tools are left out.")
    return True


def _referenced_names(block: ContentBlock) -> list[str]:
    """A client's own tool search answers with references to the deferred tools that it found."""
    parts = block.content if isinstance(block.content, list) else []
    return [str(part.get("tool_name")) for part in parts if part.get("type") == "tool_reference"]


def _to_chat_tool(tool: ToolDefinition) -> Json:
    if not tool.name or tool.input_schema is None:
        rule = "given each with a name and an input_schema, since the model does not know Anthropic's built-in ones"
        raise checks.refuse("tools", rule, tool.name or tool.type)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}
