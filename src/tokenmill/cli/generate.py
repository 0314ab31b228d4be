"""Answer or continue prompts, and print the text."""

import argparse
import codecs
import sys

from tokenmill.cli import shared
from tokenmill.core.errors import InvalidRequestError
from tokenmill.text.chat import read_chat_template, render_chat

USAGE = "tokenmill generate MODEL [PROMPT ...] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_sampling_arguments(parser)
    shared.add_model_arguments(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="without one, standard input is the prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, even if the model has a chat template")


def run(args: argparse.Namespace) -> None:
    if args.model and args.model_name:  # with --model, every other word is a prompt
        args.prompts, args.model_name = [args.model_name, *args.prompts], None
    settings, template = shared.sampling_flags(args), read_chat_template(args.chat_template)
    prompts = args.prompts or [_read_standard_input()]
    llm = shared.start_llm(args)
    tokenizer = llm.frontend.require_tokenizer()
    is_chat = not args.raw and bool(template or tokenizer.hf.chat_template)
    for prompt in prompts:
        if is_chat:
            prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}], template, add_generation_prompt=True)
        shared.stream(llm, prompt, settings, is_chat)


def _read_standard_input() -> str:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"Standard input is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if not text:
        raise InvalidRequestError("Give a prompt, after the model or on standard input.")
    return text
