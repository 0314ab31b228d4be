"""The model and the engine's flags, which most commands take."""

import argparse
import dataclasses

from tokenmill.api.llm import LLM
from tokenmill.core.errors import ConfigError
from tokenmill.settings.args import EngineArgs


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, configured_model=None)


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
