"""Progress bars, which are for terminals and notebooks."""

import io
import sys
from typing import Any

from tqdm.auto import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """Obeys TQDM_DISABLE, and stays out of files and pipes, where its redrawing would garble a log."""

    def __init__(self, *args: Any, disable: bool | None = False, **options: Any) -> None:
        # A notebook's stream is no terminal either, but it is not a file.
        is_redirected = isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty()
        if disable or is_redirected:  # otherwise leave it to tqdm, which reads TQDM_DISABLE
            options["disable"] = True
        super().__init__(*args, **options)


def progress_bar(**options: Any) -> ProgressBar:
    return ProgressBar(**options)
