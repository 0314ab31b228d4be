"""What `generate` and `chat` share: the sampling flags, and replies that are printed as they come."""

import argparse
import dataclasses
import uuid

from tokenmill.cli import shared
from tokenmill.core.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.settings import flags
from tokenmill.text.chat import Rendering, read_chat_template
from tokenmill.text.chat_messages import Message

_SAMPLING_FLAGS = {
    "max_tokens": "the most tokens to generate",
    "temperature": "0 is greedy; like the other settings, the model's own by default",
    "top_p": "keep the likeliest tokens that make up this probability",
    "top_k": "keep this many of the likeliest tokens",
    "min_p": "drop tokens less likely than this share of the likeliest",
    "repetition_penalty": "above 1, discourages tokens that have appeared",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    types = {field.name: field.type for field in dataclasses.fields(SamplingParams)}
    for name, description in _SAMPLING_FLAGS.items():
        flags.add_flag(group, name, types[name], None, description)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    group.add_argument("--chat-template", "--chat_template", metavar="FILE", help="instead of the model's")
    shared.add_model_arguments(parser)


class Replies:
    def __init__(self, args: argparse.Namespace) -> None:
        given = {name: getattr(args, name) for name in (*_SAMPLING_FLAGS, "stop") if getattr(args, name) is not None}
        SamplingParams(**given)  # checked before a model takes its time to load
        self._template = read_chat_template(args.chat_template)
        self._llm = shared.start_llm(args)
        self._tokenizer = self._llm.frontend.require_tokenizer()
        self.can_chat = bool(self._template or self._tokenizer.hf.chat_template)
        settings = {"max_tokens": 512, **self._llm.frontend.sampling_defaults, **given}
        self._params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)

    def render(self, messages: list[Message]) -> str:
        rendering = Rendering(self._template, {"add_generation_prompt": True})
        return self._llm.frontend.chat_prompt(messages, rendering)["prompt"]

    def show(self, prompt: str | list[Message]) -> str:
        """Continue a text or answer a conversation. Print the reply as it comes, and return it."""
        engine = self._llm.llm_engine
        request_id = uuid.uuid4().hex
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        tokenization = {"add_special_tokens": isinstance(prompt, str)}  # a template has written them
        engine.add_request(request_id, text, self._params, tokenization_kwargs=tokenization)

        reply = []
        try:
            while engine.has_unfinished_requests():
                for output in engine.step():
                    new_text = output.outputs[0].text
                    reply.append(new_text)
                    print(new_text, end="", flush=True)
                    if output.error:
                        raise output.error
        finally:
            engine.abort_request(request_id)
        print()
        return "".join(reply)
