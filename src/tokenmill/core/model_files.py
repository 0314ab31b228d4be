"""Finds a model's files, on disk or on the Hugging Face Hub."""

import json
import time
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from tokenmill.core.config import ModelSource
from tokenmill.core.errors import ConfigError

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")


class _SlowDownloadBar(tqdm):  # type: ignore[type-arg]
    """Stays out of sight when the files are in the cache already."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
        self._shows_at = time.monotonic() + 1
        options.update(leave=False)
        super().__init__(*args, **options)

    def display(self, *args: Any, **options: Any) -> None:
        if time.monotonic() > self._shows_at:
            super().display(*args, **options)


def fetch(source: ModelSource, patterns: tuple[str, ...] = SMALL_FILES) -> Path:
    """Return the model's folder, having downloaded the top-level files that match `patterns`."""
    path = Path(source.name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{source.name!r} is a file. Name the folder that holds config.json and the weights.")
    if path.is_absolute() or source.name.startswith("."):
        raise ConfigError(f"There is no folder {source.name!r}. Name a model's folder, or its id on the Hub.")

    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            source.name,
            revision=source.revision,
            cache_dir=source.download_dir,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"],
            tqdm_class=_SlowDownloadBar,
        )
    except Exception as error:
        raise ConfigError(
            f"{source.name!r} is not a folder, and could not be fetched from the Hugging Face Hub. Check the name "
            f"and the network, and set HF_TOKEN if the model is gated. The Hub client said: {error}"
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in any Unicode encoding, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has no {path.name}. Name a model in Hugging Face format.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not readable JSON ({error}). Repair it or download it again.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
