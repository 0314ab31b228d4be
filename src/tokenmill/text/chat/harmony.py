"""Writes a conversation in harmony, as the format's own library does."""

import datetime
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from tokenmill.core import checks
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat.harmony_tools import describe_tools
from tokenmill.text.chat.messages import SYSTEM_ROLES, CallForm, Turn, for_template
from tokenmill.text.formats.harmony import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CHANNEL,
    COMMENTARY,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    RECIPIENT,
    START,
)

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."

_EFFORTS = ("low", "medium", "high")
_UNSUPPORTED_OPTIONS = ("builtin_tools", "documents")


class _Message(NamedTuple):
    role: str
    text: str
    channel: str = ""
    recipient: str = ""

    @property
    def is_call(self) -> bool:
        return self.role == ASSISTANT and bool(self.recipient)


def write_prompt(turns: list[Turn], options: Mapping[str, Any], escape: Callable[[str], str]) -> str:
    """`options` are those that a chat template would be given."""
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name):
            raise InvalidRequestError(f"{name} is not supported with gpt-oss. Use messages and function tools.", name)
    is_continued = bool(options.get("continue_final_message"))
    thinks = options.get("enable_thinking") is not False and options.get("reasoning_effort") != "none"
    tools = checks.items("tools", options.get("tools") or [], "tools")
    chat = [for_template(turn, as_parts=False, call_form=CallForm(has_text_arguments=True)) for turn in turns]
    instructions = [each["content"] for each in takewhile(lambda each: each["role"] in SYSTEM_ROLES, chat)]

    messages = [_system_message(options, thinks, has_tools=bool(tools))]
    if any(instructions) or tools:
        messages.append(_developer_message("\n\n".join(filter(None, instructions)), tools))
    messages += _without_old_reasoning(_history(chat[len(instructions) :], is_continued), is_continued)
    if options.get("add_generation_prompt") and not thinks:  # the model has no switch for it, so its turn is begun
        messages.append(_Message(ASSISTANT, "", ANALYSIS))

    escaped = [_Message(*map(escape, message)) for message in messages]
    text = "".join(map(_written, escaped))
    if not is_continued:
        return text + START + ASSISTANT if options.get("add_generation_prompt") else text
    if messages[-1].is_call:
        raise InvalidRequestError("A message that ends in a tool call cannot be continued. Add its result.", "messages")
    return text.removesuffix(END)


def with_thinking(turn: Turn) -> Turn:
    """Templates for harmony have their own name for the reasoning, and refuse it beside both text and calls."""
    has_both = "tool_calls" in turn and any(turn["content"])
    return {"thinking": turn["reasoning"]} | turn if "reasoning" in turn and not has_both else turn


def _system_message(options: Mapping[str, Any], thinks: bool, has_tools: bool) -> _Message:
    effort = options.get("reasoning_effort")
    if effort in (None, "none"):
        effort = "medium" if thinks else "low"
    if effort not in _EFFORTS:
        raise checks.refuse("reasoning_effort", "none, low, medium or high with gpt-oss", effort)
    lines = [
        str(options.get("model_identity") or IDENTITY),
        "Knowledge cutoff: 2024-06",
        f"Current date: {options.get('conversation_start_date') or datetime.date.today()}",
        "",
        f"Reasoning: {effort}",
        "",
        f"# Valid channels: {ANALYSIS}, {COMMENTARY}, {FINAL}. Channel must be included for every message.",
    ]
    if has_tools:
        lines.append(f"Calls to these tools must go to the {COMMENTARY} channel: 'functions'.")
    return _Message("system", "\n".join(lines))


def _developer_message(instructions: str, tools: list[Any]) -> _Message:
    sections = ["# Instructions", instructions] if instructions else []
    if tools:
        sections.append(describe_tools(tools))
    return _Message("developer", "\n\n".join(sections))


def _history(chat: list[dict[str, Any]], is_continued: bool) -> list[_Message]:
    messages = []
    called: dict[str, str] = {}  # each tool's name, by the id of a call to it
    for entry in chat:
        role = entry["role"]
        if role == ASSISTANT:
            calls = [_read_call(call) for call in entry.get("tool_calls", ())]
            called |= {call.id: call.name for call in calls}
            messages += _assistant_messages(entry, calls, is_open=is_continued and entry is chat[-1])
        elif role == "tool":
            messages.append(_result(entry, called))
        elif role in SYSTEM_ROLES:
            messages.append(_developer_message(entry["content"], tools=[]))
        elif role == "user":
            messages.append(_Message(role, entry["content"]))
        else:
            raise checks.refuse("messages", "from system, developer, user, assistant or tool with gpt-oss", role)
    return messages


class _Call(NamedTuple):
    id: str
    name: str
    arguments: str


def _read_call(call: Any) -> _Call:
    function = call.get("function") if isinstance(call, Mapping) else None
    keys = ("name", "arguments")
    if not isinstance(function, Mapping) or not all(isinstance(function.get(key), str) for key in keys):
        raise checks.refuse("tool_calls", "dicts with a function that has a name and JSON arguments", call)
    return _Call(str(call.get("id")), function["name"], function["arguments"])


def _assistant_messages(entry: dict[str, Any], calls: list[_Call], is_open: bool) -> list[_Message]:
    messages = []
    if reasoning := entry.get("reasoning") or entry.get("thinking"):  # the second is the chat template's name for it
        messages.append(_Message(ASSISTANT, str(reasoning), ANALYSIS))
    if entry["content"] or (is_open and not messages):
        messages.append(_Message(ASSISTANT, entry["content"], COMMENTARY if calls else FINAL))
    return messages + [_Message(ASSISTANT, call.arguments, COMMENTARY, FUNCTIONS + call.name) for call in calls]


def _result(entry: dict[str, Any], called: dict[str, str]) -> _Message:
    name = called.get(str(entry.get("tool_call_id"))) or entry.get("name")
    if not name:
        rule = "the id of an earlier tool call, unless the message has the tool's name"
        raise checks.refuse("tool_call_id", rule, entry.get("tool_call_id"))
    return _Message(f"{FUNCTIONS}{name}", entry["content"], COMMENTARY, ASSISTANT)


def _without_old_reasoning(messages: list[_Message], is_continued: bool) -> list[_Message]:
    """The model was trained to see only the reasoning that has not yet led to an answer."""
    finished = messages[:-1] if is_continued else messages
    last_answer = max((index for index, message in enumerate(finished) if message.channel == FINAL), default=0)
    return [message for index, message in enumerate(messages) if message.channel != ANALYSIS or index >= last_answer]


def _written(message: _Message) -> str:
    header = message.role
    if message.recipient:
        header += RECIPIENT + message.recipient
    if message.channel:
        header += CHANNEL + message.channel
    if message.is_call:
        return f"{START}{header} json{MESSAGE}{message.text}{CALL}"
    return f"{START}{header}{MESSAGE}{message.text}{END}"
