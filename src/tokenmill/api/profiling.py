"""Starts and stops the workers' profiler, for the offline and the asyncio engine alike."""

import re

from tokenmill.core import checks
from tokenmill.core.calls import StartProfile, StopProfile
from tokenmill.core.config import Profiling
from tokenmill.core.errors import InvalidRequestError
from tokenmill.frontend.frontend import Frontend

_PREFIX = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")  # it becomes part of a file's name
_MAX_STEPS = 1 << 31


def start_profile(
    frontend: Frontend, prefix: str | None, delay_iterations: int | None, max_iterations: int | None
) -> None:
    """What is None comes from profiler_config."""
    settings = _settings(frontend)
    if prefix is not None and not (isinstance(prefix, str) and _PREFIX.fullmatch(prefix)):
        raise checks.refuse("profile_prefix", "a letter or digit, and up to 127 of those or of . _ -", prefix)
    delay = settings.delay_iterations if delay_iterations is None else delay_iterations
    limit = settings.max_iterations if max_iterations is None else max_iterations
    order = StartProfile(
        prefix=prefix or "",
        num_skipped_steps=checks.integer("delay_iterations", delay, 0, _MAX_STEPS),
        max_steps=checks.integer("max_iterations", limit, 0, _MAX_STEPS),
    )
    frontend.call(order)


def stop_profile(frontend: Frontend) -> None:
    _settings(frontend)
    frontend.call(StopProfile())


def _settings(frontend: Frontend) -> Profiling:
    settings = frontend.config.engine.profiling
    if settings is None:
        raise InvalidRequestError(
            'To profile, start with profiler_config={"profiler": "torch", "torch_profiler_dir": FOLDER}.'
        )
    return settings
