"""Talk with a model in the terminal."""

import argparse
import contextlib
import sys

from tokenmill.cli import replies
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat_messages import Message

USAGE = "tokenmill chat MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replies.add_arguments(parser)
    parser.add_argument("--system-prompt", "--system_prompt", metavar="TEXT", help="opens the conversation")


def run(args: argparse.Namespace) -> None:
    model = replies.Replies(args)
    opening: list[Message] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    model.render([*opening, {"role": "user", "content": "Hello"}])  # fail before the first turn
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print("Ctrl+C stops a reply, /clear starts over, and Ctrl+D leaves.", file=sys.stderr)

    messages = opening
    while True:
        try:
            line = input("> " if is_terminal else "").strip().removeprefix("\N{BYTE ORDER MARK}")
        except EOFError:
            return
        if line == "/clear":
            messages = opening
        elif line:
            with_question = [*messages, {"role": "user", "content": line}]
            try:
                reply = model.show(with_question)
                messages = [*with_question, {"role": "assistant", "content": reply}]
            except InvalidRequestError as error:
                print(f"{error} /clear starts over.", file=sys.stderr)
            except KeyboardInterrupt:
                print()
