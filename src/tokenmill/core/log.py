"""The one logger, set up alike in the caller's process and the engine's."""

import functools
import logging
import os

logger = logging.getLogger("tokenmill")


def configure_logging() -> None:
    """Log to stderr at VLLM_LOGGING_LEVEL, unless the program has set up logging itself."""
    if logger.level == logging.NOTSET:
        name = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").strip().upper()
        logger.setLevel(logging.getLevelNamesMapping().get(name, logging.INFO))
    add_default_handler(logger)


def add_default_handler(target: logging.Logger) -> None:
    """Send a logger's lines to stderr in tokenmill's format, unless they already have somewhere to go."""
    if not target.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s tokenmill: %(message)s", "%m-%d %H:%M:%S"))
        target.addHandler(handler)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
