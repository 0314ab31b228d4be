"""Finds a model's files, on disk or on a hub."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from tokenmill.core import hubs
from tokenmill.core.config import LoadFormat, ModelSource
from tokenmill.core.errors import ConfigError

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")
_WEIGHTS = {"safetensors": ["model*.safetensors", "*.safetensors"], "pt": ["pytorch_model*.bin"]}


def expand_home(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for a user who does not exist)


def fetch(source: ModelSource, patterns: tuple[str, ...] = SMALL_FILES) -> Path:
    """Return the model's folder, having downloaded the files that match `patterns`. A * skips subfolders."""
    path = expand_home(source.name)
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{source.name!r} is a file. Name the folder that holds config.json and the weights.")
    if path.is_absolute() or source.name.startswith("."):
        raise ConfigError(f"There is no folder {source.name!r}. Name a model's folder, or its id on the Hub.")
    return hubs.download(source, patterns)


def fetch_weights(source: ModelSource, load_format: LoadFormat) -> list[Path]:
    """Return the files of one copy of the weights, having downloaded no other."""
    try:
        return _find_weights(source, load_format)
    except _MissingWeightsError:
        if expand_home(source.name).is_dir():
            raise
    # While the Hub fails, its client answers from the cache, which may lack the weights.
    hubs.wait_until_available(source)
    return _find_weights(source, load_format)


def stamp_files(folder: Path, with_times: bool) -> dict[str, str]:
    """Describe the files that decide a model's results, so that a change to one shows without reading it."""
    stamps = {}
    for pattern in ("config.json", "*.safetensors", *_WEIGHTS["pt"]):
        for file in filter(Path.exists, folder.glob(pattern)):
            status = file.stat()
            # In a hub's cache, a file is a link to one that is named after its contents.
            stamps[file.name] = f"{file.resolve().name} {status.st_size} {status.st_mtime_ns if with_times else ''}"
    return stamps


def encoding_advice(folder: Path) -> str:
    """Name a JSON file that transformers cannot read because of its byte order mark, if there is one."""
    for path in sorted(folder.glob("*.json"), reverse=True):
        if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
            return f"{path.name} starts with a byte order mark. Save it as plain UTF-8."
    return ""


def read_json_value(path: Path) -> Any:
    """Read JSON in any Unicode encoding, with or without a byte order mark."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has no {path.name}. Name a model in Hugging Face format.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not readable JSON ({error}). Repair it or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


class _MissingWeightsError(ConfigError):
    pass


def _find_weights(source: ModelSource, load_format: LoadFormat) -> list[Path]:
    patterns = _WEIGHTS.get(load_format) or _WEIGHTS["safetensors"] + _WEIGHTS["pt"]
    for pattern in patterns:
        folder = fetch(source, (pattern, f"{pattern}.index.json"))
        # In transformers' order: the single file, then the index. Folders often hold stale shards too.
        whole = folder / pattern.replace("*", "")
        index = whole.with_name(f"{whole.name}.index.json")
        if whole.exists():
            return [whole]
        if index.exists():
            return _shards_in(index)
        if files := sorted(folder.glob(pattern)):
            return files
    raise _MissingWeightsError(f"{source.name} has no weights: no file matches {' or '.join(patterns)}.")


def _shards_in(index: Path) -> list[Path]:
    names = set(read_json(index).get("weight_map", {}).values())
    files = [index.parent / name for name in sorted(names)]
    for file in files:
        if not file.exists():
            raise _MissingWeightsError(f"{index} lists {file.name}, which is missing. Download the model again.")
    return files
