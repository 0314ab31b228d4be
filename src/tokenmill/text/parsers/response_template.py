"""Reads replies with a tokenizer's `response_template`, in which its makers describe them for transformers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.text.formats.reasoning import ReasoningTags, decode_prompt
from tokenmill.text.parsers.cursor import Read
from tokenmill.text.parsers.parts import Content, Reasoning, ToolArguments, ToolCall
from tokenmill.text.parsers.stream import StreamParser
from tokenmill.text.schemas import Schema, as_dict
from tokenmill.text.tokens.tokenizer import Tokenizer

_CALLS = "tool_calls"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_NUM_PREFIX_TOKENS = 4096  # of a prompt's end, which hold what it has begun of the reply


def has_response_template(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer.hf, "response_template", None))


class ResponseTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spec = tokenizer.hf.response_template
        try:
            self.start_parser("", {})
        except Exception as error:
            raise ConfigError(
                f"transformers cannot use the tokenizer's response_template: {error}. "
                "Upgrade transformers, or name the model's reasoning_parser and tool_call_parser."
            ) from error
        fields = self._spec["fields"]
        # A reply that lacks a field must not lose its others.
        self._spec = self._spec | {"fields": {name: field | {"optional": True} for name, field in fields.items()}}
        # Its patterns may name any special token.
        self.markers = tuple(text for index, text in tokenizer.added_tokens.items() if index in tokenizer.special_ids)
        self.tags = _reasoning_tags(next((fields[name] for name in _REASONING_FIELDS if name in fields), {}))

    def new_parser(self, prompt_ids: Sequence[int], schemas: Mapping[str, Schema]) -> StreamParser:
        """Without `schemas`, the request has no tools, and a call is content."""
        prefix = decode_prompt(self._tokenizer, list(prompt_ids[-_NUM_PREFIX_TOKENS:]))
        return _Parser(self, prefix, schemas)

    def start_parser(self, prefix: str, schemas: Mapping[str, Schema]) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        tools: list[Any] = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        return ResponseParser(self._spec, prefix=prefix, tools=tools)


def _reasoning_tags(field: dict[str, Any]) -> ReasoningTags | None:
    """Grammars, budgets and stop strings can tell where reasoning ends only by fixed markers."""
    starts, ends = ([value] if isinstance(value, str) else value for value in (field.get("open"), field.get("close")))
    if not starts or not ends or not all(marker.strip() for marker in (*starts, *ends)):
        return None
    start, *other_starts = map(str.strip, starts)
    end, *other_ends = map(str.strip, ends)
    return ReasoningTags(start, end, other_starts=tuple(other_starts), other_ends=tuple(other_ends))


class _Parser(StreamParser):
    """Text is sent as it arrives, without the whitespace around each field. A call is sent when it is whole."""

    def __init__(self, template: ResponseTemplate, prefix: str, schemas: Mapping[str, Schema]) -> None:
        super().__init__(self._read())
        self._template = template
        self._schemas = schemas
        try:
            self._parser = template.start_parser(prefix, schemas)
        except Exception:  # the prompt holds a malformed call, or no start of a reply
            self._parser = template.start_parser("", schemas)
        self._call_text: list[str] = []
        self._gap: str | None = None  # whitespace that is held back, or None at the start of a field
        self._has_answer = False
        self._num_calls = 0

    def _read(self) -> Read[None]:
        # One character at a time, because transformers raises at a malformed call, and drops what came with it.
        while character := (yield from self._cursor.next_character()):
            self._take_events(character)
        self._take_events("")
        reply = self._cursor.release().strip()
        if not self._has_answer and reply:  # such as bare JSON under a grammar, where content needs a marker
            self._parts.append(Content(reply))

    def _take_events(self, character: str) -> None:
        try:
            events = self._parser.feed(character) if character else self._parser.finalize()[1]
        except Exception:
            self._parser = self._template.start_parser("", self._schemas)
            events = [{"type": "region_close", "field": _CALLS, "value": None}]
        for event in events:
            if event["type"] == "region_close":
                self._close(event["field"], event["value"])
            elif event["type"] == "region_chunk":
                self._add(event["field"], event["text"])

    def _add(self, field: str, text: str) -> None:
        if field == _CALLS:
            self._is_in_markup = True
            self._call_text.append(text)
            return
        text = text.lstrip() if self._gap is None else self._gap + text
        body = text.rstrip()
        if body:
            is_reasoning = field in _REASONING_FIELDS
            self._has_answer |= not is_reasoning
            self._parts.append(Reasoning(body) if is_reasoning else Content(body))
        if text:
            self._gap = text[len(body) :]

    def _close(self, field: str, value: Any) -> None:
        if field == _CALLS:
            calls = _calls_of(value) if self._schemas else []
            for name, arguments in calls:
                self._parts += [ToolCall(self._num_calls, name), ToolArguments(self._num_calls, arguments)]
                self._num_calls += 1
                self._has_answer = True
            if not calls:
                self._add("content", "".join(self._call_text))
        self._cursor.release()
        self._call_text.clear()
        self._gap = None
        self._is_in_markup = False


def _calls_of(value: Any) -> list[tuple[str, str]]:
    """Return the name and the arguments of each call, or nothing if one is malformed."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = as_dict(as_dict(call).get("function", call))
        name = function.get("name")
        arguments = function.get("arguments") or {}
        try:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            text.encode()  # an escape may stand for half a character
        except (ValueError, RecursionError):
            return []
        if not isinstance(name, str) or not name or not name.isprintable():
            return []
        calls.append((name, text))
    return calls
