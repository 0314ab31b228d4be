"""The tokenmill command: parses flags, runs a subcommand, and turns errors into one line."""

import argparse
import os
import sys
from importlib import metadata

from tokenmill.cli import bench, chat, generate
from tokenmill.core.errors import ConfigError, EngineDeadError, InvalidRequestError, RequestFailedError, suggestion

_COMMANDS = {"generate": generate, "chat": chat, "bench": bench}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "tokenmill",
        description="A fast, readable LLM inference engine with vLLM's interface.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{module.__doc__}" for name, module in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    parser.add_argument("command", choices=_COMMANDS, help="each has a --help of its own")
    name = parser.parse_args(argv[:1]).command

    command = _COMMANDS[name]
    parser = argparse.ArgumentParser(f"tokenmill {name}", command.USAGE, command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        known = [flag for flag in parser._option_string_actions if "_" not in flag]
        parser.error(f"{unknown[0]} is not an argument.{suggestion(unknown[0].partition('=')[0], known)}")
    try:
        command.run(args)
    except (ConfigError, InvalidRequestError, RequestFailedError, EngineDeadError) as error:
        print(f"tokenmill: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(metadata.version("tokenmill"))
        parser.exit()
