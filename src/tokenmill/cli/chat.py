"""Talk with a model in the terminal."""

import argparse
import contextlib
import sys

from tokenmill.cli import shared
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat import Message, read_chat_template, render_chat

USAGE = "tokenmill chat MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_sampling_arguments(parser)
    shared.add_model_arguments(parser)
    parser.add_argument("--system-prompt", "--system_prompt", metavar="TEXT", help="opens the conversation")


def run(args: argparse.Namespace) -> None:
    settings, template = shared.sampling_flags(args), read_chat_template(args.chat_template)
    llm = shared.start_llm(args)
    tokenizer = llm.frontend.require_tokenizer()
    opening: list[Message] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    render_chat(tokenizer, [*opening, {"role": "user", "content": "Hello"}], template)  # fail before the first turn
    if is_terminal := sys.stdin.isatty():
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
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = render_chat(tokenizer, asked, template, add_generation_prompt=True)
                messages = [*asked, {"role": "assistant", "content": shared.stream(llm, prompt, settings, True)}]
            except InvalidRequestError as error:
                print(f"{error} /clear starts over.", file=sys.stderr)
            except KeyboardInterrupt:
                print()
