"""`vllm serve` in pieces, for programs that parse its flags, start the engine and run the web server themselves."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from tokenmill.api.async_engine import AsyncLLMEngine
from tokenmill.cli import serve
from tokenmill.cli.headless import serve_headless
from tokenmill.core.errors import ConfigError
from tokenmill.settings import flags
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs, check_values
from tokenmill.settings.values import check_unused

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.datastructures import State


class ServeSubcommand:
    name = "serve"

    def subparser_init(self, subparsers: Any) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(self.name, description=serve.__doc__)
        parser.add_argument("model_tag", nargs="?", help="a folder, or an id on the Hugging Face Hub")
        flags.add_flags(parser.add_argument_group("server"), ServerArgs)
        return EngineArgs.add_cli_args(parser)

    def validate(self, args: argparse.Namespace) -> None:
        server_args = flags.read_flags(ServerArgs, args)
        check_unused(server_args)
        check_values(server_args)
        # Later would be too late: verl's trainer waits for ever for a worker that has refused its adapter.
        if args.enable_lora and args.worker_extension_cls.startswith("verl."):
            raise ConfigError(
                "verl sends LoRA adapters by patching vLLM's internals, which tokenmill does not have. "
                "Set actor_rollout_ref.model.lora.merge=True, so that it sends merged weights."
            )

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        serve.serve(_engine_args(args), flags.read_flags(ServerArgs, args))


def cmd_init() -> list[ServeSubcommand]:
    return [ServeSubcommand()]


def run_headless(args: argparse.Namespace) -> None:
    serve_headless(_engine_args(args), flags.read_flags(ServerArgs, args))


def _engine_args(args: argparse.Namespace) -> EngineArgs:
    return dataclasses.replace(EngineArgs.from_cli_args(args), model=args.model_tag or args.model)


def build_app(args: argparse.Namespace, supported_tasks: object = None, model_config: object = None) -> "FastAPI":
    """The arguments take effect in `init_app_state`. Every task has its routes, whatever the model."""
    from tokenmill.server.embedded import make_outer_app  # this imports FastAPI

    return make_outer_app()


async def init_app_state(
    engine_client: AsyncLLMEngine, state: "State", args: argparse.Namespace, supported_tasks: object = None
) -> None:
    from tokenmill.server.embedded import attach_engine

    engine_args = dataclasses.replace(EngineArgs.from_cli_args(args), model=engine_client.model_config.model)
    attach_engine(state, engine_client, engine_args, flags.read_flags(ServerArgs, args))
