"""Reads the arguments that say where a model's files are, and how they are read."""

import os
import typing
from typing import Any

from tokenmill.core import checks
from tokenmill.core.config import EngineConfig, LoadFormat, ModelSource
from tokenmill.core.log import logger
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.values import read_choice, read_json_object, unchanged

# Most of vLLM's loaders read the usual files in ways of their own. Mistral publishes those beside its own.
_LOAD_FORMATS = {
    **unchanged(*typing.get_args(LoadFormat)),
    **dict.fromkeys(("hf", "mistral", "ipc_cache"), "auto"),
    **dict.fromkeys(("fastsafetensors", "instanttensor", "runai_streamer"), "safetensors"),
    "npcache": "pt",
}
_TOKENIZER_MODES = unchanged("auto", "hf", "slow", "mistral")
_CONFIG_FORMATS = unchanged("auto", "hf", "mistral")


def read_source(name: str, value: Any, revision: str | None, args: EngineArgs) -> ModelSource:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise checks.refuse(name, "a folder, or an id on the Hugging Face Hub", value)
    if not isinstance(revision, str | None):
        raise checks.refuse("revision", "a branch, tag or commit, as text", revision)
    download_dir = os.fspath(args.download_dir) if args.download_dir else None
    return ModelSource(name=str(os.fspath(value)), revision=revision, download_dir=download_dir, token=args.hf_token)


def read_tokenizer_source(args: EngineArgs) -> ModelSource | None:
    if args.skip_tokenizer_init:
        return None
    name = args.tokenizer or args.model
    default_revision = args.revision if name == args.model else None
    return read_source("tokenizer", name, args.tokenizer_revision or default_revision, args)


def read_generation_config_source(args: EngineArgs, engine: EngineConfig) -> ModelSource | None:
    name = args.generation_config or "auto"
    if not isinstance(name, str | os.PathLike):
        raise checks.refuse("generation_config", "auto, vllm or a folder", name)
    if name == "auto":
        return engine.source
    if name == "vllm":
        return None
    return ModelSource(str(name))


def read_load_format(args: EngineArgs) -> LoadFormat:
    tokenizer_mode = read_choice("tokenizer_mode", args.tokenizer_mode, _TOKENIZER_MODES)
    config_format = read_choice("config_format", args.config_format, _CONFIG_FORMATS)
    if "mistral" in (tokenizer_mode, config_format, str(args.load_format).lower()):
        logger.info("The model's files in Hugging Face's formats are read, and not those in Mistral's.")
    return read_choice("load_format", args.load_format, _LOAD_FORMATS)


def read_hf_overrides(args: EngineArgs) -> dict[str, Any]:
    overrides = read_json_object("hf_overrides", args.hf_overrides)
    if args.rope_scaling:
        overrides["rope_scaling"] = read_json_object("rope_scaling", args.rope_scaling)
    if args.rope_theta is not None:
        overrides["rope_theta"] = checks.number("rope_theta", args.rope_theta, 0, above=True)
    return overrides
