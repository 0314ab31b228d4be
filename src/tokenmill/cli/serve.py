"""Serve a model over HTTP, with vLLM's routes and flags."""

import argparse

from tokenmill.cli import shared
from tokenmill.settings import flags
from tokenmill.settings.server import ServerArgs

USAGE = "tokenmill serve MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser.add_argument_group("server"), ServerArgs)
    shared.add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.server.launch import serve

    serve(shared.engine_args(args), flags.read_flags(ServerArgs, args))
