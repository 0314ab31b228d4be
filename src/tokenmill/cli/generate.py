"""Answer or continue prompts, and print the text."""

import argparse
import json
import sys

from tokenmill.cli import replies
from tokenmill.core.errors import InvalidRequestError

USAGE = "tokenmill generate MODEL [PROMPT ...] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replies.add_arguments(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="without one, standard input is the prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, even if the model has a chat template")


def run(args: argparse.Namespace) -> None:
    if args.model and args.model_name:  # with --model, all positional arguments are prompts
        args.prompts = [args.model_name, *args.prompts]
        args.model_name = None
    prompts = args.prompts or [_read_standard_input()]
    model = replies.Replies(args)
    for prompt in prompts:
        if model.can_chat and not args.raw:
            model.show([{"role": "user", "content": prompt}])
        else:
            model.show(prompt)


def _read_standard_input() -> str:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"Standard input is not UTF-8 text ({error}). Save it as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    if not text:
        raise InvalidRequestError("Give a prompt, after the model or on standard input.")
    return text
