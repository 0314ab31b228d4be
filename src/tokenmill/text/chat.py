"""Renders a conversation through a chat template."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.core.checks import refuse
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.tokenizer import Tokenizer

Message = Mapping[str, Any]


def read_chat_template(template_or_path: str | os.PathLike[str] | None) -> str | None:
    """Return a template given as Jinja text, or as the path of a file."""
    if template_or_path is None or (isinstance(template_or_path, str) and "{" in template_or_path):
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"chat_template is neither Jinja text nor a readable UTF-8 file: {error}"
        raise InvalidRequestError(message, "chat_template") from error


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], template: str | None, **options: Any) -> str:
    """Return the prompt's text. `options` are those of transformers' apply_chat_template."""
    if template is None and not tokenizer.hf.chat_template:
        raise InvalidRequestError("This model has no chat template. Pass chat_template, or use generate.", "messages")
    if options.get("continue_final_message") and options.get("add_generation_prompt"):
        raise InvalidRequestError("continue_final_message needs add_generation_prompt=False.", "continue_final_message")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of at least one message", messages)
    conversation = [_with_text_content(message) for message in messages]
    try:
        return tokenizer.hf.apply_chat_template(conversation, chat_template=template, **options | {"tokenize": False})
    except Exception as error:
        raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error


def _with_text_content(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse("messages", "dicts with a role and a content", message)
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise refuse("messages", "dicts whose content is a string or a list of parts", message)
    return {**message, "content": content}


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise refuse("messages", "text only, as in {'type': 'text', 'text': ...}", part)
    return text
