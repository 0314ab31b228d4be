"""Talk with a model in the terminal, loaded here or on a running server."""

import argparse
import contextlib
import sys
from typing import Protocol

from tokenmill.cli import replies, shared
from tokenmill.core.errors import InvalidRequestError, RequestFailedError
from tokenmill.text.chat.messages import Message

USAGE = "tokenmill chat MODEL [options]\n       tokenmill chat --url URL [MODEL] [options]"

_HELP = """\
/clear  starts over
/help   shows this
Ctrl+C  stops a reply
Ctrl+D  leaves"""


class _Model(Protocol):
    finish_reason: str | None  # of the last reply

    def show(self, prompt: list[Message]) -> str:
        """Print the reply as it comes, and return it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", "--system_prompt", metavar="TEXT", help="opens the conversation")
    parser.add_argument("--quick", metavar="TEXT", help="answer this one message, and leave")
    server = parser.add_argument_group("server", "With neither --url nor MODEL, the server is localhost:8000.")
    add = server.add_argument
    add("--url", metavar="URL", help="talk to this server, instead of loading the model; with or without /v1")
    add("--model-name", dest="remote_model", metavar="NAME", help="like MODEL (default: the server's first)")
    add("--api-key", metavar="KEY", help="(default: OPENAI_API_KEY)")
    replies.add_arguments(parser)
    parser.set_defaults(seed=None)  # a server gets a seed only if one is given


def run(args: argparse.Namespace) -> None:
    opening: list[Message] = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    model = _open_model(args, opening)
    if args.quick is None:
        _converse(model, opening)
    else:
        _answer(model, opening, args.quick)


def _open_model(args: argparse.Namespace, opening: list[Message]) -> _Model:
    if args.url is not None or not shared.named_model(args):
        from tokenmill.cli.remote_chat import RemoteModel

        return RemoteModel(args)
    if args.remote_model is not None or args.api_key is not None:
        raise InvalidRequestError("--model-name and --api-key are for a running server. Name it with --url.")
    args.seed = args.seed or 0
    model = replies.Replies(args)
    model.render([*opening, {"role": "user", "content": "Hello"}])  # fail before the first turn
    return model


def _converse(model: _Model, opening: list[Message]) -> None:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print("/help lists the commands, and Ctrl+D leaves.", file=sys.stderr)

    messages = opening
    while True:
        try:
            line = input("> " if is_terminal else "").strip().removeprefix("\N{BYTE ORDER MARK}")
        except EOFError:
            return
        if line == "/help":
            print(_HELP, file=sys.stderr)
        elif line == "/clear":
            messages = opening
        elif line:
            try:
                messages = _answer(model, messages, line)
            except InvalidRequestError as error:
                print(f"{error} /clear starts over.", file=sys.stderr)
            except RequestFailedError as error:
                if not is_terminal:  # a script cannot try again, and its later lines may depend on this one
                    raise
                print(f"\n[Failed. {error}]", file=sys.stderr)
            except KeyboardInterrupt:
                print()
                print("[Stopped. This turn is left out of the conversation.]", file=sys.stderr)


def _answer(model: _Model, messages: list[Message], question: str) -> list[Message]:
    """Return the conversation with one more turn."""
    with_question: list[Message] = [*messages, {"role": "user", "content": question}]
    reply = model.show(with_question)
    if model.finish_reason == "length":
        sys.stdout.flush()
        print("[Cut off by --max-tokens, or by the end of the model's context.]", file=sys.stderr)
    return [*with_question, {"role": "assistant", "content": reply}]
