"""Renders a conversation through a chat template."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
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

    marker, embeds = secrets.token_hex(), []  # no message can hold the marker by chance or by design

    def text_of(part: Any) -> str:
        if isinstance(part, Mapping) and part.get("type") == "prompt_embeds":
            embeds.append(part.get("data"))
            return f"{marker}{len(embeds) - 1}{marker}"
        text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise refuse("messages", "made of text and prompt_embeds parts only", part)
        return text

    source = str(template or tokenizer.hf.chat_template)
    if content_format == "auto":
        content_format = "openai" if _LOOP_OVER_CONTENT.search(source) and "is string" not in source else "string"
    conversation = [_for_template(message, text_of, content_format == "openai") for message in messages]
    if "developer" not in source:  # OpenAI's newer name for the system role
        conversation = [each | {"role": "system"} if each["role"] == "developer" else each for each in conversation]
    try:
        text = tokenizer.hf.apply_chat_template(conversation, chat_template=template, **options | {"tokenize": False})
    except Exception as error:
        raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error
    return [embeds[int(piece)] if index % 2 else piece for index, piece in enumerate(text.split(marker))]


def _for_template(message: Message, text_of: Callable[[Any], str], wants_parts: bool) -> dict[str, Any]:
    """Turn a message as OpenAI's clients write it into one as chat templates expect it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse("messages", "dicts with a role and a content", message)
    if message["role"] == "user" and "content" not in message:  # a misspelt key would make an empty prompt
        raise refuse("messages", "dicts with a role and a content", message)
    content = message.get("content") or ""
    if not isinstance(content, str | list):
        raise refuse("messages", "dicts whose content is a string or a list of parts", message)
    texts = [content] if isinstance(content, str) else list(map(text_of, content))
    content = [{"type": "text", "text": text} for text in texts] if wants_parts else "\n".join(texts)
    plain = {key: value for key, value in message.items() if value is not None} | {"content": content}
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in items("tool_calls", calls, "tool calls")]
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):  # what a model wrote badly goes back to it as it was
            return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
    return call
