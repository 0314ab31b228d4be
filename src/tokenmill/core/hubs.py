"""Downloads from the Hugging Face Hub, or from ModelScope."""

import contextlib
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tokenmill.core.config import ModelSource, is_set
from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.core.progress import ProgressBar

Result = TypeVar("Result")

_RETRY_PAUSES_S = (1, 2, 4, 8)
_USE_MODELSCOPE = "VLLM_USE_MODELSCOPE"


class _SlowDownloadBar(ProgressBar):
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


def download(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    if is_set(_USE_MODELSCOPE):
        return _download_from_modelscope(source, patterns)

    import huggingface_hub

    where: dict[str, Any] = {"revision": source.revision, "cache_dir": source.download_dir}

    def download_once() -> str:
        return huggingface_hub.snapshot_download(
            source.name,
            allow_patterns=list(patterns),
            ignore_patterns=None if any("/" in pattern for pattern in patterns) else ["*/*"],
            token=source.token,
            tqdm_class=_SlowDownloadBar,
            **where,
        )

    try:
        return Path(_retrying(download_once))
    except Exception as error:
        # Offline, what another program has cached may be enough. If it is not, the reader names the missing file.
        if isinstance(error, FileNotFoundError) and not _passing_status(error):
            with contextlib.suppress(Exception):
                config = huggingface_hub.hf_hub_download(source.name, "config.json", local_files_only=True, **where)
                return Path(config).parent
        raise _refusal(source, error) from error


def wait_until_available(source: ModelSource) -> None:
    """Return once the Hub answers for this model, or raise why it does not."""
    if is_set(_USE_MODELSCOPE):
        return

    import huggingface_hub

    try:
        _retrying(lambda: huggingface_hub.model_info(source.name, revision=source.revision, token=source.token))
    except Exception as error:
        raise _refusal(source, error) from error


def _retrying(request: Callable[[], Result]) -> Result:
    for pause_s in _RETRY_PAUSES_S:
        try:
            return request()
        except Exception as error:
            status = _passing_status(error)
            if status is None:
                raise
            logger.warning("The Hugging Face Hub answered with status %d. Trying again in %g s.", status, pause_s)
            time.sleep(pause_s)
    return request()


def _passing_status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error, if it is one that passes with time."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            return status
        error = error.__cause__
    return None


def _refusal(source: ModelSource, error: Exception) -> ConfigError:
    if status := _passing_status(error):
        return ConfigError(
            f"The Hugging Face Hub keeps answering with status {status}, and {source.name!r} is not wholly in the "
            "cache. Try again later. If all that is needed is cached, set HF_HUB_OFFLINE=1."
        )
    return ConfigError(
        f"{source.name!r} is not a folder, and could not be fetched from the Hugging Face Hub. Check the name "
        f"and the network, and set HF_TOKEN if the model is gated. The Hub client said: {error}"
    )


def _download_from_modelscope(source: ModelSource, patterns: tuple[str, ...]) -> Path:
    try:
        modelscope = importlib.import_module("modelscope")
    except ImportError:
        raise ConfigError(
            f"{_USE_MODELSCOPE} is set, but modelscope is missing. Run `pip install modelscope`."
        ) from None
    try:
        folder = modelscope.snapshot_download(
            source.name, revision=source.revision, cache_dir=source.download_dir, allow_patterns=list(patterns)
        )
    except Exception as error:
        message = f"{source.name!r} is not a folder, and could not be fetched from ModelScope: {error}"
        raise ConfigError(message) from error
    return Path(folder)
