"""The flags and the streaming that the commands share."""

import argparse
import dataclasses
import uuid
from typing import Any

from tokenmill.api import flags
from tokenmill.api.args import EngineArgs
from tokenmill.api.llm import LLM
from tokenmill.core.errors import ConfigError
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams

_SAMPLING_FLAGS = {
    "max_tokens": "the most tokens to generate",
    "temperature": "0 is greedy; like the other settings, the model's own by default",
    "top_p": "keep the likeliest tokens that make up this probability",
    "top_k": "keep this many of the likeliest tokens",
    "min_p": "drop tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that have appeared",
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, configured_model=None)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    kinds = {field.name: field.type for field in dataclasses.fields(SamplingParams)}
    for name, description in _SAMPLING_FLAGS.items():
        flags.add_flag(group, name, kinds[name], None, description)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    group.add_argument("--chat-template", "--chat_template", metavar="FILE", help="instead of the model's")


def engine_args(args: argparse.Namespace) -> EngineArgs:
    models = {args.model, args.model_name} - {None} or {args.configured_model} - {None}
    if len(models) != 1:
        raise ConfigError("Name one model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return dataclasses.replace(EngineArgs.from_cli_args(args), model=models.pop())


def start_llm(args: argparse.Namespace) -> LLM:
    return LLM(chat_template=getattr(args, "chat_template", None), **dataclasses.asdict(engine_args(args)))


def sampling_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the sampling flags that were given, checked before a model takes its time to load."""
    given = {name: getattr(args, name) for name in (*_SAMPLING_FLAGS, "stop") if getattr(args, name) is not None}
    SamplingParams(**given)
    return given


def stream(llm: LLM, prompt: str, settings: dict[str, Any], is_rendered_chat: bool) -> str:
    """Print the reply as it comes, and return it."""
    settings = {"max_tokens": 512, **llm.frontend.sampling_defaults, **settings}
    params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)
    engine, request_id, reply = llm.llm_engine, uuid.uuid4().hex, []
    tokenization = {"add_special_tokens": not is_rendered_chat}
    engine.add_request(request_id, prompt, params, tokenization_kwargs=tokenization)
    try:
        while engine.has_unfinished_requests():
            for output in engine.step():
                reply.append(output.outputs[0].text)
                print(reply[-1], end="", flush=True)
                if output.error:
                    raise output.error
    finally:
        engine.abort_request(request_id)
    print()
    return "".join(reply)
