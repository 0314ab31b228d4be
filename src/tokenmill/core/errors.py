"""The errors that tokenmill raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Literal

# Why an engine was lost. A process is killed or frozen from outside; the rest may be a request's doing.
Cause = Literal["killed", "frozen", "crashed", "hung", "out_of_memory", "error"]


class ConfigError(ValueError):
    """The engine cannot start with these arguments or this checkpoint."""


class InvalidRequestError(ValueError):
    """A request was refused before it was queued. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class RequestFailedError(RuntimeError):
    """One request failed while it ran. The engine goes on."""

    def __init__(self, message: str, is_callers_fault: bool = False) -> None:
        super().__init__(message)
        self.is_callers_fault = is_callers_fault  # its grammar or its masks, not the model


class EngineDeadError(RuntimeError):
    """The engine has stopped, and takes no more requests."""


class WorkerLostError(Exception):
    """Only a new engine can go on."""

    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause = cause


def is_out_of_memory(error: BaseException) -> bool:
    """Torch has a type for this only on a GPU, and not every layer may import it."""
    message = str(error)
    return isinstance(error, MemoryError) or "CUDA out of memory" in message or "can't allocate memory" in message


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name closest to `name`, or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
