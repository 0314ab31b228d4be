"""vLLM's functions for programs that tokenize and render chats themselves, as lm-eval does."""

import os
from typing import Any

from tokenmill.core.config import ModelSource
from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import fetch
from tokenmill.text.tokens.tokenizer import Tokenizer

_MODES = ("auto", "hf", "slow", "mistral")  # transformers picks the class from the files, under any of them


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | bool | None = None,
    truncation_side: str = "left",
    **options: Any,
) -> Any:
    """Return the transformers tokenizer that an engine would use. `options` are those of `from_pretrained`."""
    if tokenizer_mode not in _MODES:
        raise ConfigError(f"tokenizer_mode must be one of {', '.join(_MODES)}, got {tokenizer_mode!r}.")
    source = ModelSource(name=os.fspath(tokenizer_name), revision=revision, download_dir=download_dir, token=token)
    folder = fetch(source)
    tokenizer = Tokenizer.load(folder, trust_remote_code).hf
    if options:  # the first load has found the class that reads these files correctly
        tokenizer = type(tokenizer).from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    if "add_bos_token" in options:  # from_pretrained drops this one if there is a tokenizer.json
        tokenizer.add_bos_token = options["add_bos_token"]
    tokenizer.truncation_side = truncation_side
    tokenizer.name_or_path = source.name  # programs name their caches and results after it
    return tokenizer


def resolve_chat_template(
    tokenizer: Any,
    chat_template: str | None = None,
    tools: list[dict[str, Any]] | None = None,
    *,
    model_config: object = None,
) -> str | None:
    """Return the Jinja text of the given template, or else of the tokenizer's own, or None if there is neither."""
    try:
        return tokenizer.get_chat_template(chat_template, tools=tools)
    except ValueError:
        return None
