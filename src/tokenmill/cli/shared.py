"""The model and the engine's flags, which most commands take."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

from tokenmill.api.llm import LLM
from tokenmill.core.errors import ConfigError
from tokenmill.settings.args import EngineArgs


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, configured_model=None)


def named_model(args: argparse.Namespace) -> str | None:
    return args.model or args.model_name or args.configured_model


def engine_args(args: argparse.Namespace) -> EngineArgs:
    models = {name for name in (args.model, args.model_name) if name is not None}
    if not models and args.configured_model is not None:
        models = {args.configured_model}
    if len(models) != 1:
        raise ConfigError("Name one model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    [model] = models
    return dataclasses.replace(EngineArgs.from_cli_args(args), model=model)


def start_llm(args: argparse.Namespace) -> LLM:
    return LLM(**dataclasses.asdict(engine_args(args)))


def engine_defaults(*excepted: str) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(EngineArgs) if field.name not in excepted}


def refuse_flags(args: argparse.Namespace, defaults: Mapping[str, Any], context: str) -> None:
    """Refuse the flags that are not at their defaults, since they would have no effect in this context."""
    for name, default in defaults.items():
        if getattr(args, name) != default:
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to {context}.")
