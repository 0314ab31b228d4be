"""Serve a model over HTTP, with vLLM's routes and flags."""

import argparse

from tokenmill.cli import shared
from tokenmill.cli.headless import serve_headless
from tokenmill.settings import flags
from tokenmill.settings.args import EngineArgs
from tokenmill.settings.server import ServerArgs

USAGE = "tokenmill serve MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser.add_argument_group("server"), ServerArgs)
    shared.add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    serve(shared.engine_args(args), flags.read_flags(ServerArgs, args))


def serve(engine_args: EngineArgs, server_args: ServerArgs) -> None:
    if server_args.headless:
        serve_headless(engine_args, server_args)
        return
    from tokenmill.server import launch  # this imports FastAPI

    launch.serve(engine_args, server_args)
