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


class PromptTooLongError(InvalidRequestError):
    """A prompt does not fit the context, by itself or with the `max_tokens` that its request asks for."""

    def __init__(
        self, detail: str, context_length: int, num_tokens: int | None = None, max_tokens: int | None = None
    ) -> None:
        # LiteLLM and LangChain look for the first words before they shorten a history.
        message = f"This model's maximum context length is {context_length} tokens, {detail}"
        super().__init__(message, "prompt" if max_tokens is None else "max_tokens")
        self.context_length = context_length
        self.num_tokens = num_tokens  # None for a text that was refused before it was tokenized
        self.max_tokens = max_tokens

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle, such as a pool of processes makes, holds the error as its base class."""
        return InvalidRequestError, (str(self), self.param)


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
