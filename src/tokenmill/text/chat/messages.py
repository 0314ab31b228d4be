"""Checks messages as OpenAI's clients write them, and writes them as a chat template reads them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.core.checks import items, refuse
from tokenmill.core.errors import InvalidRequestError

Message = Mapping[str, Any]
Turn = dict[str, Any]  # a checked message, whose content is a list of texts

SYSTEM_ROLES = ("system", "developer")  # the second is OpenAI's newer name
IMAGE_PART = {"type": "image"}  # as templates know it
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image", None)
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url")
SEAM = object()  # in place of embeddings: the texts on its two sides are tokenized apart
_MAX_SEAMS = 1 << 17  # over all the times that one conversation is rendered


class ImageMarkup(NamedTuple):
    """How a model's prompts spell an image."""

    placeholder: str  # all that its template writes for one
    tokens: tuple[str, ...]  # those that only an image may bring. The first is in the placeholder


class CallForm(NamedTuple):
    """How a template wants a message with tool calls."""

    has_null_content: bool = False  # if the message has no text
    has_text_arguments: bool = False


class Placeholders:
    """Text that stands in for embeddings, seams and images while a template renders."""

    def __init__(self, takes_images: bool = False) -> None:
        self.takes_images = takes_images
        self._marker = secrets.token_hex()  # no message can hold it, by chance or by design
        self._embeds: list[Any] = []
        self._image_marker = secrets.token_hex()
        self._image_pattern = re.compile(f"{self._image_marker}([0-9]+){self._image_marker}")
        self.images: list[Any] = []  # in the order in which they were added

    def add(self, embeds: Any) -> str:
        index = len(self._embeds)
        self._embeds.append(embeds)
        return f"{self._marker}{index}{self._marker}"

    def add_seam(self) -> str:
        """Return text that keeps the characters around it from being read as one special token."""
        if len(self._embeds) >= _MAX_SEAMS:
            raise InvalidRequestError("The messages spell too many special tokens. Remove some.", "messages")
        return self.add(SEAM)

    def add_image(self, source: Any) -> str:
        self.images.append(source)
        return f"{self._image_marker}{len(self.images) - 1}{self._image_marker}"

    def has_image(self, turn: Turn) -> bool:
        return bool(self.images) and any(self._image_marker in text for text in turn["content"])

    def images_in(self, turns: list[Turn]) -> list[Any]:
        texts = (text for turn in turns for text in turn["content"]) if self.images else ()
        return [self.images[int(index)] for text in texts for index in self._image_pattern.findall(text)]

    def with_image_parts(self, parts: list[dict[str, str]]) -> list[dict[str, str]]:
        return [IMAGE_PART if self._image_pattern.fullmatch(part["text"]) else part for part in parts]

    def with_images_spelt(self, text: str, placeholder: str) -> str:
        """Write those images that the template was given as text."""
        return self._image_pattern.sub(lambda _: placeholder, text)

    def split(self, text: str) -> list[Any]:
        """Cut the text at each placeholder, and put its embeddings there."""
        pieces: list[Any] = text.split(self._marker)
        pieces[1::2] = [self._embeds[int(index)] for index in pieces[1::2]]
        return pieces


def read_turns(messages: Sequence[Message], placeholders: Placeholders) -> list[Turn]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of at least one message", messages)
    return [_read_turn(message, placeholders) for message in messages]


def for_template(turn: Turn, as_parts: bool, call_form: CallForm) -> dict[str, Any]:
    message = dict(turn)
    if as_parts:
        message["content"] = [{"type": "text", "text": text} for text in turn["content"]]
    else:
        message["content"] = "\n".join(turn["content"])
    if "tool_calls" in turn:
        message["tool_calls"] = [_write_call(call, call_form.has_text_arguments) for call in turn["tool_calls"]]
        if call_form.has_null_content and not any(turn["content"]):
            message["content"] = None
    return message


def image_source(part: Any) -> Any:
    """Return the URL or the picture of an image part, in any of its spellings. For another part, return None."""
    if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_TYPES:
        return None
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _read_turn(message: Message, placeholders: Placeholders) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse("messages", "dicts with a role and a content", message)
    if message["role"] == "user" and "content" not in message:  # a misspelt key would make an empty prompt
        raise refuse("messages", "dicts with a role and a content", message)
    content = message.get("content") or message.get("refusal") or ""
    if not isinstance(content, str | list):
        raise refuse("messages", "dicts whose content is a string or a list of parts", message)

    turn = {key: value for key, value in message.items() if value is not None}
    turn["content"] = [content] if isinstance(content, str) else [_text_of(part, placeholders) for part in content]
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):
        turn |= {"reasoning": reasoning, "reasoning_content": reasoning}
    calls = turn.pop("tool_calls", None)
    if calls:
        turn["tool_calls"] = items("tool_calls", calls, "tool calls")
    return turn


def _text_of(part: Any, placeholders: Placeholders) -> str:
    text = part
    if isinstance(part, Mapping):
        if part.get("type") == "prompt_embeds":
            return placeholders.add(part.get("data"))
        text = part.get("text", part.get("refusal"))
        # A part may bring a text too, for a model that cannot see it.
        if (source := image_source(part)) is not None and (placeholders.takes_images or text is None):
            return placeholders.add_image(source)
        if text is None and re.search("video|audio", str(part.get("type"))):
            message = "Video and audio are not supported. Send a video's frames as images, or a transcript as text."
            raise InvalidRequestError(message, "messages")
    if not isinstance(text, str):
        raise refuse("messages", "made of text, images with a URL and prompt_embeds parts only", part)
    return text


def _write_call(call: Any, has_text_arguments: bool) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or "{}"
    try:
        if has_text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not has_text_arguments and isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (TypeError, ValueError, RecursionError):  # what a model wrote badly goes back to it as it was
        pass
    return {**call, "type": call.get("type", "function"), "function": {**function, "arguments": arguments}}
