"""Finds a model's files, on disk or on the Hugging Face Hub."""

import contextlib
import importlib
import json
import os
import time
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from tokenmill.core.config import LoadFormat, ModelSource, is_set
from tokenmill.core.errors import ConfigError

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")
_WEIGHTS = {"safetensors": ["model*.safetensors", "*.safetensors"], "pt": ["pytorch_model*.bin"]}


class _SlowDownloadBar(tqdm):  # type: ignore[type-arg]
    """Stays out of sight when the files are in the cache already."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
        self._shows_at = time.monotonic() + 1
        options.update(leave=False)
        super().__init__(*args, **options)

    def display(self, *args: Any, **options: Any) -> None:
        if time.monotonic() > self._shows_at:
            super().display(*args, **options)

    def close(self) -> None:
        if self.disable or time.monotonic() > self._shows_at:  # a disabled bar was never set up
            super().close()
        else:  # closing would move the cursor over lines that were never drawn
            self._decr_instances(self)  # type: ignore[attr-defined]
            self.disable = True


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

    if is_set("VLLM_USE_MODELSCOPE"):
        return _fetch_from_modelscope(source, patterns)

    import huggingface_hub

    where: dict[str, Any] = {"revision": source.revision, "cache_dir": source.download_dir}
    try:
        folder = huggingface_hub.snapshot_download(
            source.name,
            allow_patterns=list(patterns),
            ignore_patterns=None if any("/" in pattern for pattern in patterns) else ["*/*"],
            token=source.token,
            tqdm_class=_SlowDownloadBar,
            **where,
        )
    except Exception as error:
        # Offline, what another program has cached may be enough. If it is not, the reader names the missing file.
        if isinstance(error, FileNotFoundError):
            with contextlib.suppress(Exception):
                return Path(
                    huggingface_hub.hf_hub_download(source.name, "config.json", local_files_only=True, **where)
                ).parent
        raise ConfigError(
            f"{source.name!r} is not a folder, and could not be fetched from the Hugging Face Hub. Check the name "
            f"and the network, and set HF_TOKEN if the model is gated. The Hub client said: {error}"
        ) from error
    return Path(folder)


def _fetch_from_modelscope(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    try:
        download = importlib.import_module("modelscope").snapshot_download
    except ImportError:
        raise ConfigError(
            "VLLM_USE_MODELSCOPE is set, but modelscope is missing. Run `pip install modelscope`."
        ) from None
    try:
        return Path(
            download(
                source.name, revision=source.revision, cache_dir=source.download_dir, allow_patterns=list(patterns)
            )
        )
    except Exception as error:
        raise ConfigError(
            f"{source.name!r} is not a folder, and could not be fetched from ModelScope: {error}"
        ) from error


def fetch_weights(source: ModelSource, load_format: LoadFormat) -> list[Path]:
    """Return the files of one copy of the weights, having downloaded no other."""
    wanted = _WEIGHTS.get(load_format) or _WEIGHTS["safetensors"] + _WEIGHTS["pt"]
    for pattern in wanted:
        folder = fetch(source, (pattern, f"{pattern}.index.json"))
        # In transformers' order: the single file, then the index. Folders often hold stale shards too.
        whole = folder / pattern.replace("*", "")
        index = whole.with_name(f"{whole.name}.index.json")
        if whole.exists():
            return [whole]
        if index.exists():
            files = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
            if missing := [file.name for file in files if not file.exists()]:
                raise ConfigError(f"{index} lists {missing[0]}, which is missing. Download the model again.")
            return files
        if files := sorted(folder.glob(pattern)):
            return files
    raise ConfigError(f"{source.name} has no weights: no file matches {' or '.join(wanted)}.")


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
