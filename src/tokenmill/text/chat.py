"""Renders a conversation through a chat template."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.core.checks import items, refuse
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_LOOP_OVER_CONTENT = re.compile(r"""for \w+ in \w+(\.content\b|\[["']content["']\])""")


def check_content_format(name: str) -> None:
    if name not in ("auto", "string", "openai"):
        raise refuse("chat_template_content_format", "auto, string or openai", name)


def read_chat_template(template_or_path: str | os.PathLike[str] | None) -> str | None:
    """Return a template given as Jinja text, or as the path of a file."""
    if template_or_path is None or (isinstance(template_or_path, str) and "{" in template_or_path):
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"chat_template is neither Jinja text nor a readable UTF-8 file: {error}"
        raise InvalidRequestError(message, "chat_template") from error


def render_chat_pieces(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    template: str | None,
    options: dict[str, Any],
    content_format: str = "auto",
) -> list[Any]:
    """Return text, with the data of each prompt_embeds part between two pieces of it.

    `options` are those of transformers' apply_chat_template.
    """
    if template is None and not tokenizer.hf.chat_template:
        raise InvalidRequestError("This model has no chat template. Give one, or send plain prompts.", "messages")
    if options.get("continue_final_message") and options.get("add_generation_prompt"):
        raise InvalidRequestError("continue_final_message needs add_generation_prompt=False.", "continue_final_message")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of at least one message", messages)

    source = str(template or tokenizer.hf.chat_template)
    wants_parts = _loops_over_parts(source) if content_format == "auto" else content_format == "openai"
    placeholders = _Placeholders()
    conversation = [_for_template(message, placeholders, wants_parts) for message in messages]
    if "developer" not in source:  # OpenAI's newer name for the system role
        for message in conversation:
            if message["role"] == "developer":
                message["role"] = "system"
    options = options | {"tokenize": False}
    try:
        text = tokenizer.hf.apply_chat_template(conversation, chat_template=template, **options)
    except Exception as error:
        raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error
    return placeholders.split(text)


class _Placeholders:
    """Text that stands in for embeddings while a template renders."""

    def __init__(self) -> None:
        self._marker = secrets.token_hex()  # no message can hold it, by chance or by design
        self._embeds: list[Any] = []

    def add(self, embeds: Any) -> str:
        index = len(self._embeds)
        self._embeds.append(embeds)
        return f"{self._marker}{index}{self._marker}"

    def split(self, text: str) -> list[Any]:
        """Cut the text at each placeholder, and put its embeddings there."""
        pieces: list[Any] = text.split(self._marker)
        pieces[1::2] = [self._embeds[int(index)] for index in pieces[1::2]]
        return pieces


def _loops_over_parts(template: str) -> bool:
    """Whether a template takes content only as a list of parts."""
    return bool(_LOOP_OVER_CONTENT.search(template)) and "is string" not in template


def _text_of(part: Any, placeholders: _Placeholders) -> str:
    text = part
    if isinstance(part, Mapping):
        if part.get("type") == "prompt_embeds":
            return placeholders.add(part.get("data"))
        text = part.get("text", part.get("refusal"))
    if not isinstance(text, str):
        raise refuse("messages", "made of text and prompt_embeds parts only", part)
    return text


def _for_template(message: Message, placeholders: _Placeholders, wants_parts: bool) -> dict[str, Any]:
    """Turn a message as OpenAI's clients write it into one as chat templates expect it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse("messages", "dicts with a role and a content", message)
    if message["role"] == "user" and "content" not in message:  # a misspelt key would make an empty prompt
        raise refuse("messages", "dicts with a role and a content", message)
    content = message.get("content") or ""
    if not isinstance(content, str | list):
        raise refuse("messages", "dicts whose content is a string or a list of parts", message)
    texts = [content] if isinstance(content, str) else [_text_of(part, placeholders) for part in content]

    converted = {key: value for key, value in message.items() if value is not None}
    if wants_parts:
        converted["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        converted["content"] = "\n".join(texts)
    if reasoning := converted.get("reasoning") or converted.get("reasoning_content"):
        converted |= {"reasoning": reasoning, "reasoning_content": reasoning}
    calls = converted.pop("tool_calls", None)
    if calls:
        converted["tool_calls"] = [_with_parsed_arguments(call) for call in items("tool_calls", calls, "tool calls")]
    return converted


def _with_parsed_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):  # what a model wrote badly goes back to it as it was
        return call
    return {**call, "function": {**function, "arguments": arguments}}
