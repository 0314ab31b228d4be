"""The tokenmill command: parses flags, runs a subcommand, and turns errors into one line."""

import argparse
import atexit
import gc
import os
import sys

from tokenmill.cli import bench, chat, doctor, generate, parsing, proxy, run, run_batch, serve
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError, RequestFailedError
from tokenmill.core.version import VERSION

_COMMANDS = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "run-batch": run_batch,
    "bench": bench,
    "proxy": proxy,
    "run": run,
    "doctor": doctor,
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    name = _command_parser().parse_args(argv[:1]).command
    command = _COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"tokenmill {name}", usage=command.USAGE, description=command.__doc__, allow_abbrev=False
    )
    if command is run:  # the flags are the program's, and must reach it as they are
        run.become_program(parser, argv[1:])
    atexit.register(gc.freeze)  # or Python would take a second to collect the imported modules as it exits
    command.add_arguments(parser)
    try:
        args = parsing.parse(parser, argv[1:])
        command.run(args)
    except (ConfigError, InvalidRequestError, RequestFailedError, EngineDeadError) as error:
        print(f"tokenmill: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has seen enough
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, sys.stdout.fileno())  # or the flush at exit would fail too
        return 141
    return 0


def _command_parser() -> argparse.ArgumentParser:
    summaries = [f"  {name:11}{module.__doc__}" for name, module in _COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="tokenmill",
        description="A fast, readable LLM inference engine with vLLM's interface.",
        epilog="\n".join(["commands:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("command", choices=_COMMANDS, help="each has a --help of its own")
    return parser
