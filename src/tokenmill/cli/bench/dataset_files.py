"""Reads the prompts of a dataset's file, in the formats that vLLM's `bench serve` takes."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.core.errors import ConfigError


class Entry(NamedTuple):
    prompt: str
    reply: str | None = None  # only its length is used
    output_len: int | None = None
    category: str | None = None


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn] = []
    image: str | None = None
    video: str | None = None


class _Message(msgspec.Struct):
    content: str


class _Line(msgspec.Struct):
    prompt: str | None = None  # custom
    turns: list[str] = []  # spec_bench
    messages: list[_Message] = []  # speed_bench
    output_tokens: int | None = None
    category: str | None = None


def read_sharegpt(path: Path) -> list[Entry]:
    """Return the first two turns of each conversation that has two."""
    text = _read_text(path)
    try:
        records = msgspec.convert(json.loads(text), list[_Conversation])
    except (ValueError, RecursionError) as error:
        shape = '[{"conversations": [{"value": PROMPT}, {"value": REPLY}]}, ...]'
        raise ConfigError(f"{path} is not a ShareGPT file ({error}). It must be one JSON list: {shape}") from None
    if any(record.image or record.video for record in records):
        raise ConfigError(f"{path} has images or videos, and only text can be sent. Use a file without them.")
    conversations = [record.conversations for record in records if len(record.conversations) >= 2]
    return [Entry(prompt=_mended(turns[0].value), reply=_mended(turns[1].value)) for turns in conversations]


def _mended(text: str) -> str:
    """Scraped chats may hold half of an emoji, which neither a tokenizer nor a server takes."""
    return text.encode(errors="replace").decode()


def read_lines(path: Path) -> list[Entry]:
    entries = []
    for number, text in enumerate(_read_text(path).split("\n"), start=1):
        if not text.strip():
            continue
        try:
            entries.append(_read_line(text))
        except (ValueError, RecursionError) as error:
            shape = '{"prompt": TEXT}'
            raise ConfigError(f"Line {number} of {path} cannot be used ({error}). Write each as {shape}.") from None
    return entries


def _read_line(text: str) -> Entry:
    line = msgspec.json.decode(text, type=_Line, strict=False)  # spreadsheets write numbers as text
    texts = [line.prompt, *line.turns[:1], *(message.content for message in line.messages[:1])]
    prompt = next(filter(None, texts), None)
    if prompt is None:
        raise ValueError("it has no prompt")
    return Entry(prompt=prompt, output_len=line.output_tokens, category=line.category)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        return path.read_text(json.detect_encoding(start))  # which also reads any kind of line ending
    except OSError as error:
        raise ConfigError(f"--dataset-path cannot be read: {error}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
