"""A reply's blocks as a response's output items, and their changes as its events."""

from collections.abc import Iterator

from tokenmill.server.choices import parse_arguments
from tokenmill.server.replies.content_blocks import Block, Change
from tokenmill.server.responses.tools import TOOL_SEARCH, Target, Toolbox, custom_text
from tokenmill.web.encoding import LongArray
from tokenmill.web.wire import Json

Event = tuple[str, Json]  # a name and the fields

_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


def output_item(block: Block, toolbox: Toolbox, is_open: bool = False) -> Json:
    final_status = "incomplete" if block.is_cut_off else "completed"
    head = {"id": _item_id(block), "status": "in_progress" if is_open else final_status}
    if block.kind == "call":
        return head | _call_fields(block, toolbox.target_of(block.name))
    content = [] if is_open else [_content_part(block)]
    if block.kind == "text":
        return head | {"type": "message", "role": "assistant", "content": content}
    return head | {"type": "reasoning", "summary": [], "content": content}


def change_events(change: Change, toolbox: Toolbox) -> Iterator[Event]:
    block = change.block
    position = {"output_index": block.index}
    if change.kind == "open":
        yield "output_item.added", position | {"item": output_item(block, toolbox, is_open=True)}
    events = _call_events(change, toolbox.target_of(block.name)) if block.kind == "call" else _text_events(change)
    for name, fields in events:
        yield name, position | {"item_id": _item_id(block)} | fields
    if change.kind == "close":
        yield "output_item.done", position | {"item": output_item(block, toolbox)}


def _item_id(block: Block) -> str:
    return f"item_{block.id}"


def _content_part(block: Block) -> Json:
    part: Json = {"type": _PART_TYPES[block.kind], "text": block.text}
    if block.kind == "text":
        part |= {"annotations": [], "logprobs": LongArray.joined(block.logprobs)}
    return part


def _call_fields(block: Block, target: Target) -> Json:
    if target.type == TOOL_SEARCH:
        arguments = parse_arguments(block.text) or {}
        return {"type": "tool_search_call", "call_id": block.id, "execution": "client", "arguments": arguments}
    fields = {"call_id": block.id, "name": target.name}
    if target.namespace:
        fields["namespace"] = target.namespace
    if target.type == "custom":
        return fields | {"type": "custom_tool_call", "input": _custom_input(block)}
    return fields | {"type": "function_call", "arguments": block.text}


def _custom_input(block: Block) -> str:
    return "" if block.is_cut_off else custom_text(block.text)


def _text_events(change: Change) -> Iterator[Event]:
    block = change.block
    name = _PART_TYPES[block.kind]
    position: Json = {"content_index": 0}
    logprobs: Json = {}
    if block.kind == "text":
        logprobs["logprobs"] = change.logprobs if change.kind == "grow" else LongArray.joined(block.logprobs)
    if change.kind == "open":
        yield "content_part.added", position | {"part": _content_part(block)}
    elif change.kind == "grow":
        yield f"{name}.delta", position | logprobs | {"delta": change.text}
    else:
        yield f"{name}.done", position | logprobs | {"text": block.text}
        yield "content_part.done", position | {"part": _content_part(block)}


def _call_events(change: Change, target: Target) -> Iterator[Event]:
    if target.type == "function" and change.kind == "grow":
        yield "function_call_arguments.delta", {"delta": change.text}
    elif target.type == "function" and change.kind == "close":
        yield "function_call_arguments.done", {"name": target.name, "arguments": change.block.text}
    elif target.type == "custom" and change.kind == "close":  # its text is known once the JSON around it is whole
        text = _custom_input(change.block)
        yield "custom_tool_call_input.delta", {"delta": text}
        yield "custom_tool_call_input.done", {"input": text}
